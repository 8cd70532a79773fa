"""A fixed number of pages: who uses each, which are free, and which prefixes they hold."""

from collections import OrderedDict

import numpy as np


class PagePool:
    """A free page that holds a prefix can be found and used again, until it is taken for another.

    A page's key is a digest of all its sequence's tokens, up to the page's last.
    """

    def __init__(self, pages: int) -> None:
        self.users = np.zeros(pages, np.int64)
        # The free pages, in the order of taking: those with no key, then the least recently used.
        self.free: OrderedDict[int, None] = OrderedDict.fromkeys(range(pages))
        self._key_of: dict[int, bytes] = {}
        # Sequences that compute one prefix at the same time each have a page for it.
        self._pages_of: dict[bytes, list[int]] = {}

    def take(self) -> int:
        page = next(iter(self.free))
        self.drop_key(page)
        self.share(page)
        return page

    def share(self, page: int) -> None:
        self.users[page] += 1
        self.free.pop(page, None)

    def release(self, page: int) -> None:
        self.users[page] -= 1
        if self.users[page] == 0:
            self.free[page] = None
            self.free.move_to_end(page, last=page in self._key_of)

    def find(self, key: bytes) -> int | None:
        """Return a page with that key. One that is in use comes first, as it costs no free one."""
        return max(self._pages_of.get(key, ()), key=self.users.item, default=None)

    def set_key(self, page: int, key: bytes) -> None:
        self._key_of[page] = key
        self._pages_of.setdefault(key, []).append(page)

    def drop_key(self, page: int) -> None:
        if (key := self._key_of.pop(page, None)) is not None:
            self._pages_of[key].remove(page)
            if not self._pages_of[key]:
                del self._pages_of[key]

    def drop_all_keys(self) -> None:
        self._key_of.clear()
        self._pages_of.clear()
