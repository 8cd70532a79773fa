"""Pages for what a model keeps beside, or in place of, a row for every token.

Each kind of row has a *track*: a PagedBatch with its own table, which follows the same columns.
Pickles name this module's classes and their attributes; see docs/compatibility.md.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from latentops._block_table import Integers, Mask
from latentops._pages import PagedBatch


class Entries(PagedBatch):
    """A row for each group of `size` tokens. Its `real` is true for a group's last token alone."""

    def __init__(self, page_size: int, size: int) -> None:
        super().__init__(page_size)
        self.size = size


class Recent(PagedBatch):
    """A row for each token, until `release` finds that no later token will read it."""

    def needed_from(self, real: Mask, lengths: Integers) -> Integers:
        """Return each sequence's first row that a token after these columns may read."""
        raise NotImplementedError

    def restart(self, batch: int) -> None:
        super().restart(batch)
        self.first_rows: Integers = np.zeros(batch, np.int64)  # Those before are gone.

    def can_go_back_to(self, real: Mask) -> bool:
        lengths = real.sum(1)
        needed = self.needed_from(real, lengths)
        # Either the earlier rows that it needs are still here, or it needs none.
        return bool(((needed >= self.first_rows) | (needed == lengths)).all())

    def go_back_to(self, real: Mask) -> None:
        super().go_back_to(real)
        self.first_rows = np.minimum(self.first_rows, self.lengths)

    def select(self, sequences: Integers) -> None:
        super().select(sequences)
        self.first_rows = self.first_rows[sequences]

    def release(self) -> None:
        needed = self.needed_from(self.real, self.lengths)
        first_rows = np.maximum(self.first_rows, needed - needed % self.page_size)
        if (first_rows == self.first_rows).all():
            return
        self.first_rows = first_rows
        self.table[~self._from_row(first_rows)] = -1
        # After a long prompt most pages are free, so shrink the buffers. Two spare pages for each
        # sequence keep decoding from doing this at every page.
        if self.capacity > 2 * (np.count_nonzero(self.table >= 0) + 2 * self.batch):
            vars(self).update(vars(self._compacted()))

    def _from_row(self, rows: Integers) -> Mask:
        return np.arange(self.table.shape[1]) >= rows[:, None] // self.page_size

    def _to_write(self, lengths: Integers) -> Mask:
        return self._covered(lengths) & self._from_row(self.first_rows)


class Window(Recent):
    """The rows of the last `size` columns. As in transformers, padding counts towards those."""

    def __init__(self, page_size: int, size: int) -> None:
        super().__init__(page_size)
        self.size = size

    def needed_from(self, real: Mask, lengths: Integers) -> Integers:
        first: Integers = lengths - real[:, max(0, real.shape[1] - self.size + 1) :].sum(1)
        return first

    def seen_slots(self, first: int) -> Integers:
        """Return [B, columns from `first` on, window]: the slots that each token sees, or -1."""
        size = min(self.size, self.columns)
        start = first - size + 1
        slots = np.pad(self.slots(max(0, start)), ((0, 0), (max(0, -start), 0)), constant_values=-1)
        return np.lib.stride_tricks.sliding_window_view(slots, size, axis=1, writeable=True)

    def has_gaps(self, first: int) -> bool:
        """Whether, from column `first` on, some window has padding between two tokens."""
        real = self.real[:, max(0, first - self.size + 1) :]
        later = real[:, ::-1].cumsum(1)[:, ::-1]
        return bool((~real & (later > 0) & (later < self.lengths[:, None])).any())


class OpenGroup(Recent):
    """The inputs of `compress` for an unfinished group, and if groups overlap, the one before.

    Unless it records the past, a token that `release` would free at once gets no page.
    """

    def __init__(self, page_size: int, size: int, overlaps: bool) -> None:
        super().__init__(page_size)
        self.size, self.overlaps = size, overlaps

    def needed_from(self, real: Mask, lengths: Integers) -> Integers:
        first: Integers = np.maximum(0, lengths // self.size - self.overlaps) * self.size
        return first

    def _to_write(self, lengths: Integers) -> Mask:
        wanted = super()._to_write(lengths)
        return (
            wanted
            if self.records_past
            else wanted & self._from_row(self.needed_from(self.real, lengths))
        )


class TrackedBatch(PagedBatch):
    """A PagedBatch that takes its tracks along."""

    def __init__(self, page_size: int, tracks: dict[Hashable, PagedBatch]) -> None:
        self.tracks = tracks
        super().__init__(page_size)

    def clear(self) -> None:
        super().clear()
        for track in self.tracks.values():
            track.clear()

    def restart(self, batch: int) -> None:
        super().restart(batch)
        for track in self.tracks.values():
            track.restart(batch)

    @property
    def used_bytes(self) -> int:
        return super().used_bytes + sum(track.used_bytes for track in self.tracks.values())

    def append(self, real: Mask, reserved: Integers | None = None) -> None:
        counts = self.lengths[:, None] + real.cumsum(1)
        super().append(real, reserved)
        for track in self.tracks.values():
            track.records_past = self.records_past
            track.append(real & (counts % track.size == 0) if isinstance(track, Entries) else real)

    def can_go_back_to(self, real: Mask) -> bool:
        return all(track.can_go_back_to(real) for track in self.tracks.values())

    def go_back_to(self, real: Mask) -> None:
        super().go_back_to(real)
        for track in self.tracks.values():
            # One that a failed `append` did not reach has fewer columns.
            columns = min(track.columns, real.shape[1])
            track.go_back_to(track.real[:, :columns] & real[:, :columns])

    def release(self) -> None:
        for track in self.tracks.values():
            track.release()

    def select(self, sequences: Integers) -> None:
        super().select(sequences)
        for track in self.tracks.values():
            track.select(sequences)

    def forget(self, tokens: Mask) -> None:
        """Only a sequence's last tokens can go: the others have been pooled with those after."""
        kept = self.real & ~tokens
        are_last = not (kept & (tokens.cumsum(1) > 0)).any()
        if not (are_last and self.can_go_back_to(kept)):
            raise ValueError(
                "[patch] attention_mask: expected 1 for the tokens that an earlier call took, as"
                " this model has pooled them or slid past them, got 0. To hide the padding after a"
                " sequence that ended early, call activate_past_recording on the cache before that"
                " turn. Otherwise leave them unmasked, or start a new cache."
            )
        self.go_back_to(kept)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TrackedBatch":
        copy = self._compacted()
        copy.tracks = {name: track._compacted() for name, track in self.tracks.items()}
        return copy
