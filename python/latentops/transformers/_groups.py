"""One call's view of the groups of tokens that a model pools into entries."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

import latentops as lo
from latentops._pages import Integers, PagedBatch
from latentops._tracks import Entries, OpenGroup
from latentops.torch._eager import aligned


class Groups:
    """Padding belongs to no group. A query sees the groups that are complete, its own included.

    Queries are numbered through the batch, padding too.
    """

    def __init__(
        self, pages: PagedBatch, entries: Entries, open_group: OpenGroup, past: int
    ) -> None:
        self.entries, self._pages, self._open = entries, pages, open_group
        real, ends = pages.real[:, past:], entries.real[:, past:]
        new = real.sum(1)
        counts = (pages.lengths - new)[:, None] + real.cumsum(1)
        # For each query, its sequence, and that sequence's tokens up to its own.
        self._sequences, self._counts = np.arange(pages.batch).repeat(real.shape[1]), counts.ravel()
        self._real = slice(None) if real.all() else torch.from_numpy(np.flatnonzero(real))
        self._ends = torch.from_numpy(np.flatnonzero(ends[real]))
        self._lengths = {
            "seq_lens": torch.from_numpy(pages.lengths),
            "query_lens": torch.from_numpy(new),
        }
        # For each entry that this call completes, its slot, and the position of its first token.
        self.slots = torch.from_numpy(entries.slots(past)[ends])
        self.positions = torch.from_numpy(counts[ends] - entries.size)

    def pooled(
        self, name: Hashable, values: torch.Tensor, gates: torch.Tensor, bias: torch.Tensor
    ) -> torch.Tensor:
        """Take in every query's `values` and `gates`. Return the entries for `slots`, in fp32."""
        state = self._open.buffer(name, 2 * values.shape[-1], torch.float32)
        inputs = values[self._real].float(), gates[self._real].float(), aligned(bias.float())
        table = torch.from_numpy(self._open.table)
        return lo.compress(*inputs, state, table, overlap=self._open.overlaps, **self._lengths)[
            self._ends
        ]

    def most_seen(self, queries: slice) -> int:
        return int(self._counts[queries].max()) // self.entries.size

    def seen_slots(self, queries: slice) -> torch.Tensor:
        """Return the slots of all the entries that each query sees, padded with -1."""
        numbers = np.arange(self.most_seen(queries))
        is_seen = numbers < self._counts[queries, None] // self.entries.size
        slots = self.entries.slots_of(self._sequences[queries, None], numbers)
        return torch.from_numpy(np.where(is_seen, slots, -1))

    def for_indexer(self, queries: slice) -> dict[str, Any]:
        """Return `lightning_indexer`'s keywords for the entries, with a sequence for each query."""
        table = self.entries.table[self._sequences[queries]]
        lengths = self._counts[queries] // self.entries.size
        return {"block_table": torch.from_numpy(table), "seq_lens": torch.from_numpy(lengths)}

    def token_slots(self, queries: slice, chosen: Integers, with_open_group: bool) -> torch.Tensor:
        """Return the slots of the tokens in each query's `chosen` groups, of which -1 is none."""
        size, counts = self.entries.size, self._counts[queries, None]
        if with_open_group:
            chosen = np.concatenate([chosen, counts // size], axis=1)
        rows = (chosen[..., None] * size + np.arange(size)).reshape(len(chosen), -1)
        is_seen = (rows >= 0) & (rows < counts)
        slots = self._pages.slots_of(self._sequences[queries, None], rows * is_seen)
        return torch.from_numpy(np.where(is_seen, slots, -1))
