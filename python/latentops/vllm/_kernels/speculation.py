"""Verifies draft tokens, and keeps the books of a drafting layer between its steps.

All requests' drafts lie end to end, and `ends` has where each one's end. The rule is that of
speculative sampling (Leviathan et al., 2023): with p the model's probabilities and q the drafter's,
accept a draft d with probability min(1, p[d] / q[d]), or else replace it by a draw from
max(0, p - q). A drafter that gives no q, as n-grams do, has q[d] = 1.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from latentops.vllm._kernels.batches import Array

_NO_TOKEN = -1


def _drafts_of_each(ends: Array) -> Iterator[tuple[int, slice]]:
    return enumerate(slice(*each) for each in pairwise([0, *ends.tolist()]))


def _write_verdict(out: Array, drafts: Array, accepted: Array, others: Array, bonus: Any) -> None:
    """Keep the drafts before the first rejection. Then comes its replacement, or else the bonus."""
    kept = len(drafts) if accepted.all() else int(accepted.argmin())
    out[:kept] = drafts[:kept]
    out[kept] = bonus.item() if kept == len(drafts) else others[kept]


def repeat_for_drafts(
    out: Array, values: Array, ends: Array, old: int, new: int, *unused: Any
) -> None:
    """Give each draft its request's value, with `new` in place of `old`."""
    out[:] = np.where(values == old, new, values).repeat(np.diff(ends, prepend=0))


def verify_greedily(
    out: Array,
    ends: Array,
    drafts: Array,
    best: Array,
    bonus: Array,
    is_greedy: Array | None,  # None if all are
    *unused: Any,
) -> None:
    for request, own in _drafts_of_each(ends):
        if is_greedy is None or is_greedy[request]:
            accepted = drafts[own] == best[own]
            _write_verdict(out[request], drafts[own], accepted, best[own], bonus[request])


def verify_at_random(
    out: Array,
    ends: Array,
    drafts: Array,
    q: Array | None,
    p: Array,
    bonus: Array,
    replacements: Array,
    uniform: Array,
    is_greedy: Array,
    *unused: Any,
) -> None:
    at_drafts = np.arange(len(drafts)), drafts
    q_of_drafts = 1 if q is None else q[at_drafts]
    accepted = (drafts != _NO_TOKEN) & (uniform * q_of_drafts < p[at_drafts])
    for request, own in _drafts_of_each(ends):
        if not is_greedy[request]:
            _write_verdict(
                out[request], drafts[own], accepted[own], replacements[own], bonus[request]
            )


def draw_replacements(
    out: Array,
    ends: Array,
    drafts: Array,
    q: Array | None,
    p: Array,
    inverse_noise: Array,
    *unused: Any,
) -> None:
    """The largest of weights over exponential noise is a draw in proportion to the weights."""
    for request, own in _drafts_of_each(ends):
        for token in range(own.start, own.stop):
            excess = p[token].copy() if q is None else np.maximum(p[token] - q[token], 0)
            if q is None and drafts[token] != _NO_TOKEN:
                excess[drafts[token]] = 0
            out[token] = (excess * inverse_noise[request]).argmax()


def find_next_tokens(
    sampled: Array,  # [requests, drafts + 1], padded with _NO_TOKEN
    is_mid_prompt: Array,
    prompt_tokens: Array,
    next_tokens: Array,
    counts: Array,
    vocabulary: int,
    width: int,
    request_count: int,
    *unused: Any,
) -> None:
    """Write the token from which each request's drafting starts, and how many it has gained."""
    for request, row in enumerate(sampled[:request_count]):
        gained = row[(row != _NO_TOKEN) & (row < vocabulary) & ~is_mid_prompt[request]]
        counts[request] = len(gained)
        next_tokens[request] = gained[-1] if len(gained) else prompt_tokens[request]


def find_last_accepted(
    ends: Array, gained: Array, starts: Array, last: Array, rejected: Array, request_count: int
) -> None:
    """Write where each request's last accepted token lies in the step, and how many follow it."""
    drafted = np.diff(ends[:request_count], prepend=0)
    rejected[:] = np.where(drafted > 0, drafted + 1 - gained[:request_count], 0)
    last[:] = starts[1 : request_count + 1] - 1 - rejected


def advance_drafter(
    positions: Array,
    table: Array,
    table_stride: int,
    seq_lens: Array,
    next_positions: Array,
    slots: Array,
    page_size: int,
    max_model_len: int,
    table_width: int,
    no_slot: int,
    count: int,
) -> None:
    """Step each request on by one. One with no room left gets position 0, and writes nothing."""
    fits = positions + 1 < max_model_len
    next_positions[:count] = following = np.where(fits, positions + 1, 0)
    page, offset = np.divmod(following, page_size)
    own = table[np.arange(count), page].astype(np.int64) * page_size + offset
    slots[:count], slots[count:] = np.where(fits, own, no_slot), no_slot
    seq_lens[:count] = np.where(fits, np.minimum(seq_lens[:count] + 1, max_model_len), 1)
