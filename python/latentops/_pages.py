"""Hands out pages to a batch of growing sequences."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from latentops import _results
from latentops._block_table import BlockTable, Integers, Mask
from latentops._cache import Format, LatentCache, is_planar, value_bytes

__all__ = ["BlockTable", "Integers", "Mask", "PagedBatch"]

Batch = TypeVar("Batch", bound="PagedBatch")

_ONE_TOKEN = np.ones((1, 1), bool)


class PagedBatch(BlockTable):
    """One block table, and any number of buffers [pages, P, width] that follow it.

    Tokens arrive as columns, one for each sequence. A token has a row here unless it is padding or
    belongs to another rank; the ranks take P columns each in turn. Sequences may share pages, and
    one that writes to a shared page gets a copy first. A page is free if the table lacks it.

    Pickles name this class and its attributes; see docs/compatibility.md.
    """

    records_past = False  # If so, only a crop may call `release`, as it may go back to any row.
    _has_loaded_buffers = False
    # For each buffer of a planar format, the bytes of a row that come before a page's scales.
    _planar: Mapping[Hashable, int] = {}

    def __init__(self, page_size: int, rank: int = 0, ranks: int = 1) -> None:
        self.page_size, self.rank, self.ranks = page_size, rank, ranks
        self.clear()

    def clear(self) -> None:
        """Drop every sequence, and free the buffers."""
        self.capacity = 0
        self.buffers: dict[Hashable, torch.Tensor] = {}
        self._wrapped: dict[Hashable, LatentCache] = {}
        self.restart(batch=0)

    def restart(self, batch: int) -> None:
        self.real: Mask = np.zeros((batch, 0), bool)  # False for padding
        self.lengths: Integers = np.zeros(batch, np.int64)  # each sequence's rows
        self.table: Integers = np.full((batch, 1), -1)

    @property
    def batch(self) -> int:
        return len(self.real)

    @property
    def columns(self) -> int:
        return int(self.real.shape[1])

    @property
    def used_bytes(self) -> int:
        pages = np.count_nonzero(self._users(self.table))
        return sum(rows[:pages].nbytes for rows in self.buffers.values())

    def buffer(self, name: Hashable, width: int, dtype: torch.dtype) -> torch.Tensor:
        if name not in self.buffers:
            self.buffers[name] = self._allocate(self.capacity, width, dtype)
        return self.buffers[name]

    def cache(self, name: Hashable, latent_dim: int, rope_dim: int, format: Format) -> LatentCache:
        """Return a buffer as a cache, which is valid until the next `append`."""
        if name not in self._wrapped:
            like = torch.empty(0, device="cpu")
            (row,) = LatentCache.allocate(
                0, 1, latent_dim, rope_dim, format=format, like=like
            ).tensors
            rows = self.buffer(name, row.shape[-1], row.dtype)
            if is_planar(format):
                self._planar = {**self._planar, name: value_bytes(format, latent_dim)}
            self._wrapped[name] = LatentCache.from_rows(
                rows, latent_dim, format=format, rope_dim=rope_dim
            )
        return self._wrapped[name]

    def has_row(self, first: int = 0) -> Mask:
        """Say which tokens have a row here, from column `first` on."""
        return self._among_ours(self.real[:, first:], first)

    def slots(self, first: int = 0) -> Integers:
        """Return each token's slot, or -1, from column `first` on."""
        has_row = self.has_row(first)
        rows = (self.lengths - has_row.sum(1) - 1)[:, None] + has_row.cumsum(1)
        return np.where(has_row, self.slots_of(np.arange(self.batch)[:, None], rows), -1)

    def flat_slots(self, first: int = 0) -> torch.Tensor:
        """Return the same as the operators take them: sequence after sequence."""
        return torch.from_numpy(self.slots(first).ravel())

    def append(self, real: Mask, reserved: Integers | None = None) -> None:
        """Make room for more columns, in none of the pages that the table `reserved` has."""
        if self._has_loaded_buffers:
            self._move_buffers(self.capacity)
        lengths = self.lengths + self._among_ours(real, self.columns).sum(1)
        users = self._users(self.table)
        if reserved is not None:
            users += self._users(reserved)
        self.grow(self.lengths, lengths, users, lambda old: self._provide_pages(old, users))
        self.real, self.lengths = np.concatenate([self.real, real], axis=1), lengths

    def append_to_last_page(self) -> int | None:
        """Add a token to a lone sequence and return its slot, unless that needs a new page."""
        if self.batch != 1 or self.ranks != 1 or self._has_loaded_buffers:
            return None
        length = self.lengths.item()
        page, offset = divmod(length, self.page_size)
        if offset == 0:
            return None
        self.real, self.lengths = np.concatenate((self.real, _ONE_TOKEN), 1), np.array([length + 1])
        return int(self.table.item(page)) * self.page_size + offset

    def truncate(self, columns: int) -> None:
        self.go_back_to(self.real[:, :columns])

    def can_go_back_to(self, real: Mask) -> bool:
        """Whether all that later tokens would then read is still here. See `release`."""
        return True

    def go_back_to(self, real: Mask) -> None:
        """Drop each sequence's last rows. `real` lacks their columns, or calls them padding."""
        self.real, self.lengths = real, self._among_ours(real, 0).sum(1)
        self.table[~self._covered(self.lengths)] = -1

    def release(self) -> None:
        """Free the rows that no later token will read. Here that is none; _tracks.py has others."""

    def select(self, sequences: Integers) -> None:
        """Keep those sequences, in that order. No row is copied."""
        self.real, self.lengths = self.real[sequences], self.lengths[sequences]
        self.table = self.table[sequences]

    def forget(self, tokens: Mask) -> None:
        """Turn tokens into padding, and close the gaps that their rows leave."""
        first = int(tokens.any(0).argmax())
        kept = (self.real & ~tokens)[:, first:]
        sources = self._places(self.slots(first)[self._among_ours(kept, first)])
        before = self.real, self.lengths, self.table.copy()
        try:  # The rows move to other pages, so the old table stays valid throughout.
            self.truncate(first)
            self.append(kept, reserved=before[2])
            targets = self._places(self.slots(first)[self.has_row(first)])
            for plane in self._planes():
                plane[targets] = plane[sources]
        except BaseException:
            self.real, self.lengths, self.table = before
            raise

    def __getstate__(self) -> dict[str, Any]:
        return vars(self._compacted())

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Loaded tensors may be inference tensors, or map a file, so `append` first copies them.
        # That cannot be done here: from a file in its old format, torch.load fills them later.
        vars(self).update(state, _wrapped={}, _has_loaded_buffers=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedBatch":
        return self._compacted()

    def _compacted(self: Batch) -> Batch:
        """Return a copy with only the pages in use, and with zeros in the rows that no token has.

        Here, such rows may still hold tokens that were cropped, or those of dropped sequences.
        """
        used = np.flatnonzero(self._users(self.table))
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), buffers={}, _wrapped={}, _has_loaded_buffers=False)
        copy.capacity, copy.real, copy.lengths = len(used), self.real.copy(), self.lengths.copy()
        copy.table = np.where(self.table < 0, -1, np.searchsorted(used, self.table))
        is_unused = np.ones(len(used) * self.page_size, bool)
        slots = copy.slots()
        is_unused[slots[slots >= 0]] = False
        for name, rows in self.buffers.items():
            kept = copy.buffer(name, rows.shape[-1], rows.dtype)
            torch.index_select(rows, 0, torch.from_numpy(used), out=kept)
        unused = self._places(np.flatnonzero(is_unused))
        for plane in copy._planes():
            plane[unused] = 0
        return copy

    def _planes(self) -> Iterator[torch.Tensor]:
        """Yield all the buffers' bytes, as views [pages, P, width] with a row for each slot."""
        for name, rows in self.buffers.items():
            if (values := self._planar.get(name)) is None:
                yield rows
                continue
            for plane in rows.flatten(1).tensor_split([self.page_size * values], dim=1):
                yield plane.unflatten(1, (self.page_size, -1))

    def _places(self, slots: Integers) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.from_numpy, np.divmod(slots, self.page_size)))

    def _among_ours(self, tokens: Mask, first: int) -> Mask:
        if self.ranks == 1:
            return tokens
        columns = np.arange(first, first + tokens.shape[1])
        ours: Mask = columns // self.page_size % self.ranks == self.rank
        return tokens & ours

    def _users(self, table: Integers) -> Integers:
        return np.bincount(table[table >= 0], minlength=self.capacity)

    def _provide_pages(self, old: Integers, users: Integers) -> Integers:
        """Return a free page for each of those entries, with a copy of its page if it has one."""
        count = len(old)
        free = np.flatnonzero(users == 0)
        if count > len(free):
            self._move_buffers((self.capacity + count - len(free)) * 3 // 2)
            free = np.concatenate([free, np.arange(len(users), self.capacity)])
        new = free[:count]
        if (shared := old >= 0).any():
            sources, targets = torch.from_numpy(old[shared]), torch.from_numpy(new[shared])
            for rows in self.buffers.values():
                rows[targets] = rows[sources]
        return new

    def _move_buffers(self, capacity: int) -> None:
        self._wrapped.clear()
        for name, rows in self.buffers.items():
            self.buffers[name] = self._allocate(capacity, rows.shape[-1], rows.dtype)
            self.buffers[name][: self.capacity] = rows[: self.capacity]
        self.capacity, self._has_loaded_buffers = capacity, False

    def _allocate(self, pages: int, width: int, dtype: torch.dtype) -> torch.Tensor:
        # Unlike torch's zeros, NumPy's take no memory until they are written.
        memory = _results.zeros(None, [pages * self.page_size * width * dtype.itemsize], "uint8")
        with torch.inference_mode(False):  # An inference tensor could be written only in that mode.
            return torch.from_numpy(memory).view(dtype).view(pages, self.page_size, width)
