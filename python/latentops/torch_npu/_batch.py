"""The vendor's ways to say where sequences lie, turned into a block table and lengths."""

import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from latentops.torch_npu._checks import INDICES, absent, refuse, tensor
from latentops.torch_npu._pages import Pages

Lengths = Sequence[int] | Tensor | None
# Sequences are one after another (TND), each in a row of the same length (BSND), or in pages.
Storage = Literal["packed", "padded", "paged"]


def integers(name: str, given: Any) -> list[int]:
    try:
        listed = given.tolist() if isinstance(given, Tensor) else given
        values = [operator.index(each) for each in listed]
    except TypeError:
        refuse(name, "a list or vector of integers", given, TypeError)
    if any(value < 0 for value in values):
        refuse(name, "no negative value", min(values))
    return values


def from_totals(name: str, totals: Lengths, tokens: int) -> list[range]:
    """Return each sequence's rows, from the running totals of their lengths."""
    ends = [0, *integers(name, totals)]
    if ends != sorted(ends) or ends[-1] > tokens:
        refuse(name, f"running totals of the lengths, up to {tokens}", ends[1:])
    return [range(start, end) for start, end in pairwise(ends)]


def _lengths(name: str, given: Lengths, batch: int, most: int) -> list[int]:
    """One length serves every sequence, and those past the batch are not used."""
    lengths = integers(name, given)
    if len(lengths) != 1 and len(lengths) < batch:
        refuse(name, f"a length for each of {batch} sequences", lengths)
    lengths = lengths * batch if len(lengths) == 1 else lengths[:batch]
    if max(lengths, default=0) > most:
        refuse(name, f"lengths of at most {most}", max(lengths), IndexError)
    return lengths


def _from_lengths(name: str, given: Lengths, batch: int, size: int) -> list[range]:
    lengths = [size] * batch if given is None else _lengths(name, given, batch, size)
    return [range(b * size, b * size + length) for b, length in enumerate(lengths)]


def as_pages(keys: Tensor, storage: Storage) -> Pages:
    """View keys [B, S, N, D] as a cache: with a page for each row, or if packed for each token."""
    return Pages.nd(keys.transpose(0, 1) if storage == "packed" else keys)


def check_pages(name: str, used: Tensor, cache: Pages) -> None:
    if len(outside := used[(used < 0) | (used >= cache.count)]):
        refuse(name, f"pages from 0 to {cache.count - 1}", int(outside[0]), IndexError)


class Batch:
    """Which queries attend to which keys. Errors name `query_lens` and `seq_lens`.

    Attributes:
        queries: Each sequence's rows among the B * S queries. Other rows are padding.
        seq_lens: How many keys each sequence has.
        table: [sequences, pages of a sequence], into `keys`.
    """

    def __init__(
        self,
        query: Tensor,
        is_packed: bool,
        query_lens: Lengths,
        keys: Pages,
        storage: Storage,
        seq_lens: Lengths,
        block_table: Tensor | None,
    ) -> None:
        """`query` is [B, S, N, D], where B is 1 if it is packed."""
        rows, size = query.shape[:2]
        self.tokens, self.storage, self.page_size = rows * size, storage, keys.page_size
        if is_packed:
            self.queries = from_totals("query_lens", query_lens, size)
        else:
            self.queries = _from_lengths("query_lens", query_lens, rows, size)
        batch = len(self.queries)
        if storage == "paged":
            table = tensor("block_table", block_table, ("B", "pages"), INDICES)
            if len(table) < batch:
                refuse("block_table", f"a row for each of {batch} sequences", len(table))
            self.table = table[:batch]
            lengths = _lengths("seq_lens", seq_lens, batch, table.shape[1] * keys.page_size)
            # The pages of a sequence with no queries may be anything.
            self.seq_lens = [n * bool(q) for n, q in zip(lengths, self.queries, strict=True)]
            firsts = torch.arange(table.shape[1], device=query.device) * keys.page_size
            is_used = firsts < self._vector(self.seq_lens)[:, None]
            check_pages("block_table", self.table[is_used], keys)
            return
        absent("unless the keys are paged", block_table=block_table)
        if storage == "packed":
            self._keys = from_totals("seq_lens", seq_lens, keys.count)
        else:
            self._keys = _from_lengths("seq_lens", seq_lens, keys.count, keys.page_size)
        if len(self._keys) != batch:
            name = "seq_lens" if storage == "packed" else "key"
            refuse(name, f"{batch} sequences, as the queries have", len(self._keys))
        self.seq_lens = [len(each) for each in self._keys]
        if storage == "packed":
            starts = torch.tensor([each.start for each in self._keys], dtype=torch.int64)
            table = starts[:, None] + torch.arange(max([1, *self.seq_lens]))
        else:
            table = torch.arange(batch)[:, None]
        self.table = table.to(query.device)

    def _vector(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.table.device)

    def for_kernels(self) -> dict[str, Any]:
        """Return our kernels' arguments. A run of padding is a sequence that has no keys."""
        runs, end = [], 0  # of (row of the table, queries, keys)
        for b, rows in enumerate(self.queries):
            runs += [(b, rows.start - end, 0), (b, len(rows), self.seq_lens[b])]
            end = rows.stop
        runs = [run for run in (*runs, (0, self.tokens - end, 0)) if run[1]]
        which, query_lens, seq_lens = (self._vector([run[i] for run in runs]) for i in range(3))
        table = self.table[which] if self.queries else which[:, None]
        return {"block_table": table, "seq_lens": seq_lens, "query_lens": query_lens}

    def slots(self, b: int, positions: Tensor) -> Tensor:
        """Return where those tokens of sequence b lie."""
        pages = self.table[b][positions // self.page_size].long()
        return pages * self.page_size + positions % self.page_size

    def rows(self, b: int, cache: Pages) -> Tensor:
        """Return all of sequence b, [length, N, D]. It is a view, unless the cache is paged."""
        length = self.seq_lens[b]
        if self.storage == "paged":
            return cache.read(self.slots(b, torch.arange(length, device=self.table.device)))
        if self.storage == "padded":
            return cache.chunks[b, :length, :, 0]
        return cache.chunks[self._keys[b].start : self._keys[b].stop, 0, :, 0]
