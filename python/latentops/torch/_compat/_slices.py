"""Corrects how torch functionalises a write to a slice, if a probe shows the need.

torch takes the slice's start from the storage, not from the tensor that was sliced. If that is
itself a view, as `pool[1]` is, any custom operator would write the wrong rows.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

_module: Any = importlib.import_module("torch._higher_order_ops.auto_functionalize")
_torchs_slice = _module.try_use_slice


def _slice_within(base: torch.Tensor, view: torch.Tensor) -> tuple[int, int, int] | None:
    if (found := _torchs_slice(base, view)) is None:
        return None
    axis = found[0]
    offset, stride = view.storage_offset() - base.storage_offset(), view.stride(axis)
    if offset % stride != 0:
        return None
    return axis, offset // stride, offset // stride + view.shape[axis]


def _slice_found_by(find: Callable[..., Any]) -> Any:
    with _disable_current_modes():  # Dynamo may be imported in the middle of a trace.
        layer = torch.empty(2, 4, 3, device="meta")[1]
        return find(layer, layer[1:3])


# None is right too: torch then describes the view by its strides.
if _slice_found_by(_torchs_slice) not in ((0, 1, 3), None):
    if _slice_found_by(_slice_within) != (0, 1, 3):
        raise ImportError("torch misplaces slices in a way that latentops does not know")
    _module.try_use_slice = _slice_within
