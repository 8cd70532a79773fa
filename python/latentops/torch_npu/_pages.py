"""One view of a paged cache, whichever way its pages are ordered."""

import torch
from torch import Tensor

from latentops._block_table import Integers
from latentops._sequences import NZ_BYTES
from latentops.torch_npu._checks import refuse


def last_writes(targets: Tensor) -> Tensor:
    """Return which writes count: none with a negative target, and of equal targets the last."""
    ordered, order = targets.sort(stable=True)
    is_last = torch.ones_like(ordered, dtype=torch.bool)
    is_last[:-1] = ordered[:-1] != ordered[1:]
    return order[is_last & (ordered >= 0)]


class Pages:
    """`chunks` is a view [pages, P, N, D / C, C] of the cache. In ND, C is D."""

    def __init__(self, chunks: Tensor, is_nz: bool) -> None:
        self.chunks, self.is_nz = chunks, is_nz
        self.count, self.page_size, self.heads = chunks.shape[:3]
        self.width = chunks.shape[3] * chunks.shape[4]

    @classmethod
    def nd(cls, cache: Tensor) -> "Pages":
        """From [pages, P, N, D]."""
        return cls(cache.unsqueeze(3), is_nz=False)

    @classmethod
    def nz(cls, name: str, cache: Tensor) -> "Pages":
        """From [pages, N, D / C, P, C]."""
        if cache.shape[-1] * cache.itemsize != NZ_BYTES:
            refuse(name, f"a last axis of {NZ_BYTES // cache.itemsize} in NZ", cache.shape[-1])
        return cls(cache.permute(0, 3, 1, 2, 4), is_nz=True)

    def is_same(self, other: "Pages") -> bool:
        """Whether both are views of the same values."""
        a, b = self.chunks, other.chunks
        return (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())

    def for_kernels(self) -> Tensor:
        """Return a cache of one head as [pages, P, D], the shape that our kernels give NZ too."""
        chunks = self.chunks[:, :, 0]
        in_memory = chunks.transpose(1, 2) if self.is_nz else chunks
        rows = in_memory.reshape(self.count, self.page_size, self.width)
        return rows if rows.stride(-1) == 1 else rows.contiguous()

    def read(self, slots: Integers) -> Tensor:
        """Return a copy of those rows, [slots, N, D]."""
        pages, rows = map(torch.from_numpy, divmod(slots, self.page_size))
        return self.chunks[pages, rows].flatten(-2)

    def write(self, slots: Tensor, rows: Tensor) -> None:
        kept = last_writes(slots)
        slots, rows = slots[kept], rows[kept].reshape(len(kept), *self.chunks.shape[2:])
        self.chunks[slots // self.page_size, slots % self.page_size] = rows
