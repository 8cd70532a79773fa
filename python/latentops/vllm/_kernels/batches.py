"""Lays out a step's tokens, positions and slots, from the state that vLLM keeps of each request.

That state lies in tables with a row for each running request. `requests` has the rows of those in
the step, and request number i has the step's tokens from `starts[i]` up to `starts[i + 1]`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def _spans(requests: Array, starts: Array) -> Iterator[tuple[int, int, int]]:
    """Yield each request's row, its first token in the step and the one after its last."""
    edges = starts[: len(requests) + 1].tolist()
    return zip(requests.tolist(), edges, edges[1:], strict=False)


def write_prompt_tokens(
    input_ids: Array,
    upcoming: Array,  # [look-ahead, rows]: the prompt's tokens after this step's, then 0
    requests: Array,
    starts: Array,
    tokens: Array,
    prompt_lens: Array,
    computed: Array,
) -> None:
    for row, start, stop in _spans(requests, starts):
        if computed[row] < prompt_lens[row]:
            end = computed[row] + stop - start
            input_ids[start:stop] = tokens[row, computed[row] : end]
            rest = tokens[row, end : prompt_lens[row]][: len(upcoming)]
            upcoming[:, row] = np.pad(rest, (0, len(upcoming) - len(rest)))


def write_decode_tokens(
    input_ids: Array,
    requests: Array,
    last_sampled: Array,
    starts: Array,
    seq_lens: Array,
    prompt_lens: Array,
    drafts: Array,
    logit_starts: Array,
    logit_count: int,
    sampled_count: int,
) -> Array:
    """Return the tokens whose logits are wanted. This runner has no drafts, so that is the last."""
    if logit_count != len(requests) * sampled_count:
        raise NotImplementedError("[latentops] this runner of vLLM's has brought draft tokens")
    last_tokens = []
    for number, (row, _, stop) in enumerate(_spans(requests, starts) if sampled_count else ()):
        last_tokens.append(stop - 1)
        if seq_lens[number] > prompt_lens[row]:
            input_ids[stop - 1] = last_sampled[row].item()
    return np.array(last_tokens, np.int64)


def write_positions(
    requests: Array, starts: Array, computed: Array, positions: Array, seq_lens: Array
) -> None:
    seq_lens[len(requests) :] = 0
    for number, (row, start, stop) in enumerate(_spans(requests, starts)):
        seq_lens[number] = end = computed[row] + stop - start
        positions[start:stop] = np.arange(computed[row], end)


def gather_block_table(
    table: Array, out: Array, requests: Array, page_counts: Array, padded_count: int
) -> None:
    for number, row in enumerate(requests.tolist()):
        out[number, : page_counts[row]] = table[row, : page_counts[row]]
    out[len(requests) : padded_count] = 0


def write_slots(
    table: Array,
    slots: Array,
    requests: Array,
    starts: Array,
    positions: Array,
    page_size: int,
    is_cached: bool,
    no_slot: int,
) -> None:
    slots[:] = no_slot
    for row, start, stop in _spans(requests, starts):
        if is_cached and row >= 0:
            page, offset = np.divmod(positions[start:stop], page_size)
            slots[start:stop] = table[row, page].astype(np.int64) * page_size + offset


def write_slots_in_order(
    token_count: int,
    most_tokens: int,
    starts: Array,
    positions: Array,
    table: Array,
    table_stride: int,
    slots: Array,
    page_size: int,
    context_ranks: int,
    context_rank: int,
    context_stride: int,
    no_slot: int,
    *unused: Any,
) -> None:
    """In 0.33 the table's rows are in the order of the step's requests."""
    write_slots(
        table, slots, np.arange(len(starts) - 1), starts, positions, page_size, True, no_slot
    )


def next_prompt_tokens(
    token_count: int, starts: Array, requests: Array, computed: Array, tokens: Array
) -> Array:
    """Return what follows each of the step's tokens, for a prompt's log-probabilities."""
    following = np.zeros(token_count, np.int64)
    for row, start, stop in _spans(requests, starts):
        own = tokens[row, computed[row] + 1 :][: stop - start]  # Short at the greatest length.
        following[start : start + len(own)] = own
    return following


def record_sampled_tokens(
    requests: Array,  # A negative row is a request that has ended.
    computed: Array,
    last_sampled: Array,
    token_counts: Array | None,  # [rows, vocabulary], for the penalties
    sampled: Array,
    sampled_counts: Array,
    rejected_counts: Array,
    starts: Array | None,  # None if `computed` has been advanced already
    tokens: Array,
    lengths: Array,
) -> None:
    for number, row in enumerate(requests.tolist()):
        if row < 0:
            continue
        for token in sampled[number, : sampled_counts[number]].tolist():
            last_sampled[row] = token
            if lengths[row] < tokens.shape[1]:
                tokens[row, lengths[row]] = token
            lengths[row] += 1
            if token_counts is not None:
                token_counts[row, token] += 1
        done = 0 if starts is None else starts[number + 1] - starts[number]
        computed[row] += done - rejected_counts[number]
