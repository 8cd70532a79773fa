"""The vendor's names for the order of axes.

B is the batch, S a sequence, T the packed tokens of all sequences, N the heads, D a head's width,
and H all heads side by side.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from latentops.torch_npu._checks import refuse, tensor
from latentops.torch_npu._pages import Pages


def _axes(layout: str) -> str:
    """A layout with no B is taken as a batch of one."""
    axes = layout.replace("T", "S").replace("H", "ND")
    return axes if "B" in axes else "B" + axes


def to_bsnd(
    name: str, value: Any, layout: str, heads: int | None, dtypes: Collection[torch.dtype]
) -> Tensor:
    """Return a view [B, S, N, D]. `heads` is N, if that is known."""
    x = tensor(name, value, [heads if heads and a == "N" else a for a in layout], dtypes)
    if "H" in layout:
        if not heads or x.shape[-1] % heads:
            refuse(name, f"a last axis that {heads} heads divide", x.shape[-1])
        x = x.unflatten(-1, (heads, x.shape[-1] // heads))
    return (x if "B" in layout else x[None]).permute([_axes(layout).index(a) for a in "BSND"])


def from_bsnd(x: Tensor, layout: str) -> Tensor:
    """The result is contiguous, as the vendor's are: callers `view` them."""
    x = x.permute(["BSND".index(a) for a in _axes(layout)]).contiguous()
    x = x if "B" in layout else x[0]
    return x.flatten(-2) if "H" in layout else x


def paged(name: str, value: Any, heads: int, dtypes: Collection[torch.dtype]) -> Pages:
    """View a cache of the fused attention operators, whose rank tells its layout."""
    cache = tensor(name, value, dtypes=dtypes)
    if cache.ndim == 3:
        return Pages.nd(to_bsnd(name, cache, "BSH", heads, dtypes))
    if cache.ndim == 5:
        return Pages.nz(name, tensor(name, cache, ("pages", heads, "D / C", "P", "C")))
    return Pages.nd(tensor(name, cache, ("pages", heads, "P", "D")).transpose(1, 2))
