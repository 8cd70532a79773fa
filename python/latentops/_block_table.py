"""Block tables, and the rule by which they grow. Every allocator of pages goes through it."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Integers = NDArray[np.integer[Any]]


class BlockTable:
    """Each sequence's pages, as [B, pages of a sequence]. An entry with no page is -1."""

    def __init__(self, table: Integers, page_size: int) -> None:
        self.table, self.page_size = table, page_size

    def slots_of(self, sequence: int | Integers, rows: Integers) -> Integers:
        page, offset = np.divmod(rows, self.page_size)
        slots: Integers = self.table[sequence, page] * self.page_size + offset
        return slots

    def grow(
        self,
        before: Integers,
        after: Integers,
        users: Integers,
        provide: Callable[[Integers], Integers],
    ) -> None:
        """Give each sequence pages of its own for its rows from `before` to `after`.

        One that would write to a page that others use gets a copy, and the last user keeps the
        page itself. `users` is each page's reference count.

        `provide` is called at most once, with the entries that need a page: the shared page that
        is to be copied, or -1. It returns a page for each. If it raises, no entry has changed.
        """
        missing = -(-int(after.max(initial=0)) // self.page_size) - self.table.shape[1]
        if missing > 0:
            self.table = np.pad(self.table, ((0, 0), (0, missing)), constant_values=-1)
        wanted = self._to_write(after) & (self.table < 0)
        copies: Counter[int] = Counter()
        for sequence in np.flatnonzero(after > before):
            last = sequence, before[sequence] // self.page_size
            page = self.table[last]
            if page >= 0 and users[page] - copies[page] > 1:
                copies[page] += 1
                wanted[last] = True
        if wanted.any():
            self.table[wanted] = provide(self.table[wanted])

    def _covered(self, lengths: Integers) -> Mask:
        """Say which entries of the table those lengths reach."""
        return np.arange(self.table.shape[1]) * self.page_size < lengths[:, None]

    def _to_write(self, lengths: Integers) -> Mask:
        """Say which entries need a page, when the sequences grow to those lengths."""
        return self._covered(lengths)
