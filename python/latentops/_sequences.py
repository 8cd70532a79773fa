"""Where the tokens of a batch lie, from the arguments that Ascend's operators take.

Both `latentops.torch_npu` and `latentops.mindspore` use these rules, on NumPy arrays.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from latentops._block_table import BlockTable, Integers

NZ_BYTES = 32  # NZ stores a page as columns that are this wide
SPARSE_BLOCK_SIZES = range(1, 129)  # The largest is that of torch_npu's manual.
_SLOTS_AT_ONCE = 1 << 20  # bounds the memory of a long prompt's selected slots
_ROWS_AT_ONCE = 1024

# It takes an argument's name, what was expected, what was given, and the type of error to raise.
Refuse = Callable[[str, str, object, type[Exception]], NoReturn]


class Names(NamedTuple):
    """What the caller knows these arguments as."""

    table: str
    lengths: str
    starts: str = ""


def checked_lengths(
    refuse: Refuse,
    name: str,
    given: ArrayLike,
    *,
    are_totals: bool = False,
    tokens: int | None = None,
    may_pad: bool = False,
) -> Integers:
    """Return each sequence's length, from lengths or from their running totals.

    They must add up to `tokens`, if that is given, or with `may_pad` to no more than that.
    """
    values = np.asarray(given, np.int64)
    lengths = np.diff(values, prepend=0) if are_totals else values
    if (np.minimum(values, lengths) < 0).any():
        expected = "running totals, which never fall" if are_totals else "no negative length"
        refuse(name, expected, values, ValueError)
    total = sum(lengths.tolist())
    if tokens is not None and (total > tokens if may_pad else total != tokens):
        expected = "running totals that end at" if are_totals else "lengths that add up to"
        refuse(name, f"{expected} {tokens}{' or less' * may_pad}", values, ValueError)
    return lengths


def spans(lengths: ArrayLike, padded_to: int | None = None) -> list[slice]:
    """Return each sequence's rows, where they are packed, or else all padded to one length."""
    counts = np.asarray(lengths, np.int64)
    starts = counts.cumsum() - counts if padded_to is None else np.arange(len(counts)) * padded_to
    return list(map(slice, starts.tolist(), (starts + counts).tolist()))


def checked_table(
    refuse: Refuse,
    names: Names,
    entries: Integers,
    cache_shape: Sequence[int],
    lengths: Integers,
    starts: Integers | int = 0,
) -> BlockTable:
    """Check that `lengths` tokens from `starts` lie in a cache of shape [pages, P, ...].

    Entries that hold none of those tokens may be anything.
    """
    (pages, page_size), entries = cache_shape[:2], entries[: len(lengths)].astype(np.int64)
    if len(entries) < len(lengths):
        expected = f"a row for each of {len(lengths)} sequences"
        refuse(names.table, expected, len(entries), ValueError)
    if (lengths > (most := entries.shape[1] * page_size) - starts).any():
        expected = f"sequences that end within the {most} tokens of {names.table}"
        refuse(names.lengths, expected, (starts + lengths).max(), IndexError)
    firsts = np.arange(entries.shape[1]) * page_size - np.reshape(starts, (-1, 1))
    used = entries[(firsts >= 0) & (firsts < lengths[:, None])]
    if (outside := used[(used < 0) | (used >= pages)]).size:
        refuse(names.table, f"pages from 0 to {pages - 1}", outside[0], IndexError)
    return BlockTable(entries, page_size)


def gathered_slots(
    refuse: Refuse,
    names: Names,
    entries: Integers,
    cache_shape: Sequence[int],
    given_lengths: ArrayLike,
    given_starts: ArrayLike | None,
    are_totals: bool,
) -> Integers:
    """Return the slots of every sequence's tokens, in order. Here running totals start with a 0."""
    lengths = checked_lengths(refuse, names.lengths, given_lengths, are_totals=are_totals)
    if are_totals:
        if lengths[:1].tolist() != [0]:
            refuse(names.lengths, "0 and then the running totals", given_lengths, ValueError)
        lengths = lengths[1:]
    starts = np.asarray(0 * lengths if given_starts is None else given_starts, np.int64)
    if len(starts) != len(lengths):
        expected = f"a value for each of {len(lengths)} sequences"
        refuse(names.starts, expected, len(starts), ValueError)
    starts = starts * (lengths > 0)
    if ((starts < 0) | (starts % cache_shape[1] > 0)).any():
        expected = f"multiples of the page size, {cache_shape[1]} (the vendor's rounds down)"
        refuse(names.starts, expected, given_starts, ValueError)
    table = checked_table(refuse, names, entries, cache_shape, lengths, starts)
    sequence = np.repeat(np.arange(len(lengths)), lengths)
    positions = np.arange(len(sequence)) + (starts + lengths - lengths.cumsum())[sequence]
    return table.slots_of(sequence, positions)


def selected_slots(
    blocks: Integers,
    block_size: int,
    queries: Sequence[slice],
    seq_lens: Integers,
    table: BlockTable,
    causal: bool,
) -> Iterator[tuple[slice, Integers]]:
    """Yield runs of rows of `blocks` [T, K], with their tokens' slots [rows, K * block_size].

    A row lists blocks of its sequence's positions, up to its first negative entry. A token that
    the query cannot see gets -1, as do all those of a row that is in none of `queries`.
    """
    sequence, visible = np.zeros((2, len(blocks), 1, 1), np.int64)
    for b, rows in enumerate(queries):
        later_queries = np.arange(rows.stop - rows.start)[::-1]
        sequence[rows], visible[rows, 0, 0] = b, seq_lens[b] - causal * later_queries
    step = max(1, _SLOTS_AT_ONCE // max(1, blocks.shape[1] * block_size))
    for start in range(0, len(blocks), step):
        rows = slice(start, start + step)
        listed = blocks[rows, :, None].astype(np.int64)
        # Leaving out the blocks past the end first keeps a product that overflowed from counting.
        is_listed = np.logical_and.accumulate(listed >= 0, axis=1) & (listed < visible[rows])
        positions = listed * block_size + np.arange(block_size)
        is_seen = is_listed & (positions < visible[rows])
        slots = np.full(positions.shape, -1)
        owners = np.broadcast_to(sequence[rows], positions.shape)
        slots[is_seen] = table.slots_of(owners[is_seen], positions[is_seen])
        yield rows, slots.reshape(len(slots), -1)


def check_value_is_key(
    refuse: Refuse, key: NDArray[Any], value: NDArray[Any], slots: Integers
) -> None:
    """Our kernel reads a row once, as both. So the caches [pages, P, ...] must agree on `slots`."""
    if key.__array_interface__ == value.__array_interface__:
        return
    used = np.unique(slots[slots >= 0])
    for start in range(0, len(used), _ROWS_AT_ONCE):
        rows = np.divmod(used[start : start + _ROWS_AT_ONCE], key.shape[1])
        if key[rows].tobytes() != value[rows].tobytes():
            refuse("value", "the rows of key, as in MLA", "other values", ValueError)
