"""Chooses tokens from logits [T, vocabulary]."""

import hashlib

import numpy as np

from latentops.vllm._kernels.batches import Array

_BLOCK = 256


def most_likely(logits: Array) -> Array:
    tokens: Array = logits.argmax(axis=-1)
    return tokens


def keep_top(logits: Array, top_k: Array | None, top_p: Array | None = None) -> None:
    """Keep each row's k largest logits, and of those the fewest whose probabilities reach p.

    The others become -inf. A logit that equals the last one kept is kept too.
    """
    for number, own in enumerate(logits):
        k = len(own) if top_k is None else min(int(top_k[number]), len(own))
        p = 1 if top_p is None else top_p[number]
        if k == len(own) and p >= 1:
            continue
        kept = np.sort(own if k == len(own) else np.partition(own, -k)[-k:])[::-1]
        if p < 1 and np.isfinite(kept[0]):
            sums = np.exp(kept - kept[0]).cumsum(dtype=np.float64)
            kept = kept[: sums.searchsorted(p * sums[-1]) + 1]
        np.putmask(own, own < kept[-1], -np.inf)


def _choose(weights: Array, random_bytes: bytes) -> int:
    """Choose in proportion to the weights, by inverting their running sum."""
    uniform = (int.from_bytes(random_bytes, "little") >> 11) / 2**53
    sums = weights.cumsum(dtype=np.float64)
    # `uniform` is below 1, and the right side of equal sums is past every weight of 0.
    return int(sums.searchsorted(uniform * sums[-1], side="right"))


def _draw(logits: Array, *key: int) -> int:
    """Draw from softmax(logits). One key always draws alike.

    vLLM's kernels add Gumbel noise to each logit, which has the same distribution but takes a
    random number and two logarithms for every token.
    """
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        return best
    weights = np.exp(logits - logits[best], dtype=np.float32)
    # A hash, since seeding one of NumPy's generators would take as long as all the rest.
    bits = hashlib.blake2b(repr(key).encode(), digest_size=16).digest()
    # A running sum is slow, as each term waits for the last. So choose a block of tokens first.
    block = _choose(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), bits[:8])
    return block * _BLOCK + _choose(weights[block * _BLOCK :][:_BLOCK], bits[8:])


def draw_with_seeds(logits: Array, seeds: Array) -> Array:
    return np.array([_draw(*each) for each in zip(logits, seeds.tolist(), strict=True)], np.int64)


def sample(
    logits: Array,
    requests: Array,
    temperatures: Array,
    seeds: Array,
    positions: Array,
    apply_temperature: bool,  # Otherwise the logits are divided by the temperature already.
    is_draft: bool,
    wants_fp64: bool,
) -> Array:
    """A request's seed and its token's position make the draw, whatever else is in the batch."""
    tokens = np.empty(len(logits), np.int64)
    for number, (row, own) in enumerate(zip(requests.tolist(), logits, strict=True)):
        if row < 0 or temperatures[row] == 0:
            tokens[number] = own.argmax()
        else:
            scaled = own / temperatures[row] if apply_temperature else own
            tokens[number] = _draw(scaled, int(seeds[row]), int(positions[number]), is_draft)
    return tokens


def apply_logit_bias(
    logits: Array,
    requests: Array,
    positions: Array,
    allowed_counts: Array,
    allowed: Array,
    bias_counts: Array,
    biased: Array,
    biases: Array,
    least_lengths: Array,
    stop_counts: Array,
    may_stop_if_stuck: Array,
    stops: Array,
    any_may_stop: bool,
) -> None:
    """Apply each request's `allowed_token_ids`, `logit_bias` and `min_tokens`, in that order."""
    for row, position, own in zip(requests.tolist(), positions.tolist(), logits, strict=True):
        if count := allowed_counts[row]:
            is_barred = np.ones(len(own), bool)
            is_barred[allowed[row, :count]] = False
            own[is_barred] = -np.inf
        np.add.at(own, biased[row, : bias_counts[row]], biases[row, : bias_counts[row]])
        if position + 1 < least_lengths[row]:
            early = stops[row, : stop_counts[row]]
            before, own[early] = own[early], -np.inf
            # A grammar may have left nothing but to stop.
            if any_may_stop and may_stop_if_stuck[row] and own.max() == -np.inf:
                own[early] = before
