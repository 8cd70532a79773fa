"""Corrects how torch functionalises a write to a slice. Loaded with the module that it mends.

torch takes the slice's start from the storage, not from the tensor that was sliced. If that is
itself a view, as `pool[1]` is, any custom operator would write the wrong rows.
"""

import sys
from typing import Any

import torch

_module: Any = sys.modules["torch._higher_order_ops.auto_functionalize"]


def _slice_within(base: torch.Tensor, view: torch.Tensor) -> tuple[int, int, int] | None:
    if (found := _torchs_slice(base, view)) is None:
        return None
    axis = found[0]
    offset, stride = view.storage_offset() - base.storage_offset(), view.stride(axis)
    if offset % stride != 0:
        return None
    return axis, offset // stride, offset // stride + view.shape[axis]


_torchs_slice: Any = getattr(_module, "try_use_slice", None)
if _torchs_slice is not None:
    _module.try_use_slice = _slice_within
