"""The vendor's ways to say where sequences lie, turned into a block table and lengths."""

import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from latentops._block_table import BlockTable, Integers
from latentops._sequences import Names, checked_lengths, checked_table, spans
from latentops.torch_npu._checks import INDICES, absent, refuse, tensor
from latentops.torch_npu._pages import Pages

Lengths = Sequence[int] | Tensor | None
# Sequences are one after another (TND), each in a row of the same length (BSND), or in pages.
Storage = Literal["packed", "padded", "paged"]


def integers(name: str, given: Any) -> Integers:
    try:
        listed = given.tolist() if isinstance(given, Tensor) else given
        return np.array([operator.index(each) for each in listed], np.int64)
    except (TypeError, OverflowError):
        refuse(name, "a list or vector of 64-bit integers", given, TypeError)


def from_totals(name: str, totals: Lengths, tokens: int, may_pad: bool = False) -> Integers:
    values = integers(name, totals)
    return checked_lengths(refuse, name, values, are_totals=True, tokens=tokens, may_pad=may_pad)


def _lengths(name: str, given: Lengths, batch: int) -> Integers:
    """One length serves every sequence, and those past the batch are not used."""
    lengths = checked_lengths(refuse, name, integers(name, given))
    if len(lengths) != 1 and len(lengths) < batch:
        refuse(name, f"a length for each of {batch} sequences", lengths)
    return lengths.repeat(batch) if len(lengths) == 1 else lengths[:batch]


def _padded_lengths(name: str, given: Lengths, batch: int, size: int) -> Integers:
    lengths = _lengths(name, [size] if given is None else given, batch)
    if (lengths > size).any():
        refuse(name, f"lengths of at most {size}", lengths.max(), IndexError)
    return lengths


def as_pages(keys: Tensor, storage: Storage) -> Pages:
    """View keys [B, S, N, D] as a cache: with a page for each row, or if packed for each token."""
    return Pages.nd(keys.transpose(0, 1) if storage == "packed" else keys)


class Batch:
    """Which queries attend to which keys. Errors name `query_lens` and `seq_lens`.

    Attributes:
        queries: Each sequence's rows among the B * S queries. Other rows are padding.
        query_lens: How many those are.
        seq_lens: How many keys each sequence has.
        table: Each sequence's pages of `keys`.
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
        may_pad: bool = False,
    ) -> None:
        """`query` is [B, S, N, D], where B is 1 if it is packed.

        With `may_pad`, packed queries may go on after the last sequence.
        """
        rows, size = query.shape[:2]
        self.tokens, self.storage, self.device = rows * size, storage, query.device
        if is_packed:
            self.query_lens = from_totals("query_lens", query_lens, size, may_pad)
        else:
            self.query_lens = _padded_lengths("query_lens", query_lens, rows, size)
        self.queries = spans(self.query_lens, None if is_packed else size)
        batch = len(self.queries)
        if storage == "paged":
            entries = tensor("block_table", block_table, ("B", "pages"), INDICES).numpy(force=True)
            # The pages of a sequence with no queries may be anything.
            self.seq_lens = _lengths("seq_lens", seq_lens, batch) * (self.query_lens > 0)
            names = Names("block_table", "seq_lens")
            self.table = checked_table(refuse, names, entries, keys.chunks.shape, self.seq_lens)
            return
        absent("unless the keys are paged", block_table=block_table)
        if storage == "packed":
            self.seq_lens = from_totals("seq_lens", seq_lens, keys.count, may_pad=True)
            starts = self.seq_lens.cumsum() - self.seq_lens
            entries = starts[:, None] + np.arange(self.seq_lens.max(initial=1))
        else:
            self.seq_lens = _padded_lengths("seq_lens", seq_lens, keys.count, keys.page_size)
            entries = np.arange(keys.count)[:, None]
        if len(self.seq_lens) != batch:
            name = "seq_lens" if storage == "packed" else "key"
            refuse(name, f"{batch} sequences, as the queries have", len(self.seq_lens))
        self.table = BlockTable(entries, keys.page_size)

    def for_kernels(self) -> dict[str, Any]:
        """Return our kernels' arguments. A run of padding is a sequence that has no keys."""
        runs, end = [], 0  # of (row of the table, queries, keys)
        for b, rows in enumerate(self.queries):
            runs += [(b, rows.start - end, 0), (b, self.query_lens[b], self.seq_lens[b])]
            end = rows.stop
        runs = [run for run in (*runs, (0, self.tokens - end, 0)) if run[1]]
        which, query_lens, seq_lens = np.array(runs, np.int64).reshape(-1, 3).T.copy()
        table = self.table.table[which] if self.queries else which[:, None]
        arrays = {"block_table": table, "seq_lens": seq_lens, "query_lens": query_lens}
        return {name: torch.as_tensor(each, device=self.device) for name, each in arrays.items()}

    def rows(self, b: int, cache: Pages) -> Tensor:
        """Return all of sequence b, [length, N, D]. It is a view, unless the cache is paged."""
        length = int(self.seq_lens[b])
        if self.storage == "paged":
            return cache.read(self.table.slots_of(b, np.arange(length)))
        if self.storage == "padded":
            return cache.chunks[b, :length, :, 0]
        return cache.chunks.narrow(0, int(self.table.table[b, 0]), length)[:, 0, :, 0]
