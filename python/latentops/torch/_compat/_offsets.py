"""Supplies a lowering that Inductor lacks (pytorch/pytorch#198068). Loaded when Inductor is.

Without it, a view's symbolic offset becomes 0, so under dynamic shapes any custom operator that
writes `pool[layer]` would write `pool[0]`.
"""

from typing import Any

import torch
from torch._inductor import lowering
from torch._inductor.virtualized import V

_OFFSET = torch.ops.aten.sym_storage_offset.default


def _traced_offset(tensor: object) -> Any:
    offset = V.graph.current_node.meta["val"]
    return offset.node.expr if isinstance(offset, torch.SymInt) else offset


if _OFFSET not in lowering.lowerings or _OFFSET in lowering.fallbacks:
    lowering.register_lowering(_OFFSET, type_promotion_kind=None)(_traced_offset)
