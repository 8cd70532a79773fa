"""Hands out a cache's pages to the sequences of a serving loop. See docs/latent-cache.md."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from latentops._block_table import BlockTable, Integers
from latentops._host_values import integer, integer_list
from latentops._page_pool import PagePool

_OP = "PageAllocator"


class OutOfPagesError(MemoryError):
    """A step needs more pages than are free. The allocator is as it was before the call."""

    def __init__(self, message: str) -> None:  # so that `inspect.signature` can read it
        super().__init__(message)


class PagedStep(NamedTuple):
    """Where a step's T tokens go and what they see, packed by sequence as the operators take it."""

    slots: Integers  # [T]
    positions: Integers  # [T], each token's place in its sequence
    block_table: Integers  # [B, pages of the longest sequence], padded with -1
    seq_lens: Integers  # [B], the step's own tokens included
    query_lens: Integers  # [B]
    # Copy on write: give these to each layer's `copy_pages`, before the step writes to its cache.
    source_pages: Integers
    target_pages: Integers


@dataclass
class _Sequence:
    keys: list[bytes]  # The salt's, and then one for each whole page of `ids`.
    length: int = 0
    pages: list[int] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)  # of its first tokens, as far as they are known


def _next_key(key: bytes, ids: list[int]) -> bytes:
    return hashlib.sha256(key + np.array(ids, np.int64).tobytes()).digest()


class PageAllocator:
    """Keeps the block tables of sequences that share `pages` pages of `page_size` rows.

    It holds no rows, so one allocator serves the caches of all a model's layers. A sequence is
    named by any hashable value. A call that raises changes nothing. It is not thread-safe.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages = integer(_OP, "pages", pages)
        self.page_size = integer(_OP, "page_size", page_size, least=1)
        self._pool = PagePool(self.pages)
        self._sequences: dict[Hashable, _Sequence] = {}

    def add(self, sequence: Hashable, token_ids: ArrayLike = (), *, salt: str = "") -> int:
        """Start a sequence with the pages that already hold a prefix of `token_ids`.

        Return its length, from which on the tokens are still to be given to `extend`. Only whole
        pages match, and the last token is always left over, as its result is needed. Sequences
        with different salts share nothing: use one for each adapter, image or tenant.
        """
        self._check_new("sequence", sequence)
        ids = integer_list(_OP, "token_ids", token_ids)
        if not isinstance(salt, str):
            raise TypeError(f"[{_OP}] salt: expected a string, got {type(salt).__name__}")
        state = _Sequence([hashlib.sha256(ascii(salt).encode()).digest()])
        for end in range(self.page_size, len(ids), self.page_size):
            key = _next_key(state.keys[-1], ids[state.length : end])
            if (page := self._pool.find(key)) is None:
                break
            self._pool.share(page)
            state.pages.append(page)
            state.keys.append(key)
            state.length = end
        state.ids = ids[: state.length]
        self._sequences[sequence] = state
        return state.length

    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Start `child` with all the tokens of `parent`, in the same pages."""
        state = self._state_of("parent", parent)
        self._check_new("child", child)
        for page in state.pages:
            self._pool.share(page)
        self._sequences[child] = replace(
            state, keys=state.keys.copy(), pages=state.pages.copy(), ids=state.ids.copy()
        )

    def extend(self, token_ids: Mapping[Any, ArrayLike]) -> PagedStep:
        """Append a list of tokens to each of some sequences, and describe that step.

        Run each step, and in order: `add` offers the pages that it fills from now on.

        Raises:
            OutOfPagesError: If the tokens do not all fit.
        """
        states = self._states_of("token_ids", token_ids)
        new = [integer_list(_OP, f"token_ids[{name!r}]", ids) for name, ids in token_ids.items()]
        step = self._grow(states, [len(ids) for ids in new])
        for state, ids in zip(states, new, strict=True):
            if len(state.ids) + len(ids) == state.length:
                self._record(state, ids)
        return step

    def extend_by(self, counts: Mapping[Any, int]) -> PagedStep:
        """Do as `extend`, for so many tokens with no ids. No prefix matches from those on."""
        states = self._states_of("counts", counts)
        return self._grow(states, [integer(_OP, f"counts[{s!r}]", n) for s, n in counts.items()])

    def truncate(self, sequence: Hashable, length: int) -> None:
        """Keep a sequence's first `length` tokens, as after drafts that were rejected."""
        state = self._state_of("sequence", sequence)
        state.length = length = integer(_OP, "length", length, most=state.length)
        # The last page goes first, and so is taken first: it is of no use without those before it.
        while len(state.pages) > self._pages_for(length):
            self._pool.release(state.pages.pop())
        del state.ids[length:], state.keys[1 + length // self.page_size :]

    def free(self, sequence: Hashable) -> None:
        """End a sequence. `add` can still find its whole pages, until others need them."""
        self.truncate(sequence, 0)
        del self._sequences[sequence]

    def forget_prefixes(self) -> None:
        """Offer nothing that is in the cache now, as after new weights or a step that failed."""
        self._pool.drop_all_keys()
        for state in self._sequences.values():  # Their later rows depend on the present ones.
            del state.ids[:], state.keys[1:]

    @property
    def free_pages(self) -> int:
        """How many pages no sequence uses. Those that only keep a prefix for later count."""
        return len(self._pool.free)

    @property
    def ref_counts(self) -> Integers:
        """[pages]: how many sequences use each."""
        return self._pool.users.copy()

    def length(self, sequence: Hashable) -> int:
        return self._state_of("sequence", sequence).length

    def pages_of(self, sequence: Hashable) -> list[int]:
        return self._state_of("sequence", sequence).pages.copy()

    def __contains__(self, sequence: Hashable) -> bool:
        return sequence in self._sequences

    def __iter__(self) -> Iterator[Hashable]:
        return iter(list(self._sequences))

    def __repr__(self) -> str:
        return (
            f"<PageAllocator of {self.pages} pages of {self.page_size} rows,"
            f" {self.free_pages} free, {len(self._sequences)} sequences>"
        )

    def _grow(self, states: list[_Sequence], counts: list[int]) -> PagedStep:
        for state, count in zip(states, counts, strict=True):
            # Before any table is made for it.
            if (pages := self._pages_for(state.length + count)) > self.pages:
                raise OutOfPagesError(
                    f"[{_OP}] out of pages: a sequence needs {pages}, of {self.pages} in all"
                )
        width = max([1, *(len(state.pages) for state in states)])
        batch = BlockTable(np.full((len(states), width), -1), self.page_size)
        for row, state in zip(batch.table, states, strict=True):
            row[: len(state.pages)] = state.pages
        before = np.array([state.length for state in states], np.int64)
        query_lens = np.array(counts, np.int64)
        after = before + query_lens
        copies: list[tuple[int, int]] = []

        def provide(entries: Integers) -> Integers:
            if len(entries) > self.free_pages:
                raise OutOfPagesError(
                    f"[{_OP}] out of pages: the step needs {len(entries)} more,"
                    f" and {self.free_pages} of {self.pages} are free"
                )
            taken = [self._pool.take() for _ in entries]
            copies.extend(
                pair for pair in zip(entries.tolist(), taken, strict=True) if pair[0] >= 0
            )
            return np.array(taken)

        batch.grow(before, after, self._pool.users, provide)
        for shared, _ in copies:
            self._pool.release(shared)
        for row, state, count in zip(batch.table, states, counts, strict=True):
            first = state.length // self.page_size
            state.length += count
            state.pages[first:] = row[first : self._pages_for(state.length)].tolist()
            if count:  # After `truncate`, the first page to be written may have held a prefix.
                self._pool.drop_key(state.pages[first])

        owners = np.repeat(np.arange(len(states)), query_lens)
        positions = np.arange(len(owners)) + (after - query_lens.cumsum())[owners]
        slots = batch.slots_of(owners, positions)
        sources, targets = np.array(copies, np.int64).reshape(-1, 2).T.copy()
        return PagedStep(slots, positions, batch.table, after, query_lens, sources, targets)

    def _record(self, state: _Sequence, ids: list[int]) -> None:
        """Give a key to each page that these ids complete."""
        state.ids += ids
        for number in range(len(state.keys) - 1, len(state.ids) // self.page_size):
            own = state.ids[number * self.page_size : (number + 1) * self.page_size]
            state.keys.append(_next_key(state.keys[-1], own))
            self._pool.set_key(state.pages[number], state.keys[-1])

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def _check_new(self, name: str, sequence: Hashable) -> None:
        if sequence in self._sequences:
            raise ValueError(f"[{_OP}] {name}: expected a name not in use, got {sequence!r}")

    def _state_of(self, name: str, sequence: Hashable) -> _Sequence:
        if sequence not in self._sequences:
            raise KeyError(f"[{_OP}] {name}: expected a sequence that was added, got {sequence!r}")
        return self._sequences[sequence]

    def _states_of(self, name: str, batch: Mapping[Any, object]) -> list[_Sequence]:
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"[{_OP}] {name}: expected a mapping from sequences, got {type(batch).__name__}"
            )
        return [self._state_of(name, sequence) for sequence in batch]
