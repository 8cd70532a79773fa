"""The typed functions of attention, and of the indexer and the compressor that supply its keys."""

from typing import Any, Literal, overload

from latentops import _dispatch
from latentops._cache import Fields, LatentCache, fields_of
from latentops._ops import T, Tensor, pair

_mla_attention = _dispatch.operator("mla_attention")
_sparse_mla_attention = _dispatch.operator("sparse_mla_attention")
_attention = _dispatch.operator("attention")
_merge_attention = _dispatch.operator("merge_attention")
_indexer_cache_write = _dispatch.operator("indexer_cache_write")
_lightning_indexer = _dispatch.operator("lightning_indexer")
_compress = _dispatch.operator("compress")

_NO_WINDOW = -1  # as the schemas spell it
_NO_CACHE = Fields(None)


def _out_and_lse(op: str, out: Any) -> tuple[Any, Any]:
    return pair(op, out, "out, lse") if isinstance(out, (tuple, list)) else (out, None)


def mla_attention(
    q_latent: T,
    q_rope: Tensor | None,
    cache: LatentCache,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float,
    query_lens: Tensor | None = None,
    causal: bool = True,
    sinks: Tensor | None = None,
    window: int | None = None,
    out: T | tuple[T | None, T | None] | None = None,
) -> tuple[T, T]:
    """Attend straight from a paged cache, with the key projection absorbed into the queries.

    score = scale * (q_latent . latent + q_rope . rope), and out = softmax(score) . latent.

    Args:
        q_latent: [T, H, Dv], packed by sequence. Of the cache's type, or any float type if the
            cache is quantised.
        q_rope: [T, H, Dk]. It may be None if Dk is 0.
        cache: Already holds the queries' own tokens.
        block_table: [B, pages of a sequence]. Entries past a sequence's end may hold anything.
        seq_lens: [B], the queries' own tokens included.
        scale: Multiplies the scores.
        query_lens: [B], how many queries each sequence has; one each if left out.
        causal: Query i of q sees the first seq_len - q + i + 1 tokens.
        sinks: fp32 [H], a further score for each head, with no value. `lse` leaves it out.
        window: With `causal`, a query sees only the last so many of those tokens. Table entries of
            pages wholly before every window may hold anything.
        out: A tensor to hold `out`, or a pair for both results.

    Returns:
        out [T, H, Dv] in the queries' type, and lse [T, H] in fp32: log(sum(exp(score))). A query
        with nothing to attend to gets zeros and -inf.
    """
    results: tuple[T, T] = _mla_attention(
        q_latent,
        q_rope,
        *fields_of("mla_attention", "cache", cache),
        block_table,
        seq_lens,
        scale,
        query_lens,
        causal,
        sinks,
        _NO_WINDOW if window is None else window,
        *_out_and_lse("mla_attention", out),
    )
    return results


def sparse_mla_attention(
    q_latent: T,
    q_rope: Tensor | None,
    cache: LatentCache,
    slots: Tensor,
    *,
    scale: float,
    sinks: Tensor | None = None,
    extra_cache: LatentCache | None = None,
    extra_slots: Tensor | None = None,
    out: T | tuple[T | None, T | None] | None = None,
) -> tuple[T, T]:
    """Return `mla_attention` over the physical `slots` [T, K] that each token lists.

    A negative entry is masked wherever it stands, and a repeated one counts twice. The rows
    of `extra_cache` at `extra_slots` [T, K2] join the same softmax. That cache has the same widths,
    and any format.
    """
    op = "sparse_mla_attention"
    fields = fields_of(op, "cache", cache)
    extra = _NO_CACHE if extra_cache is None else fields_of(op, "extra_cache", extra_cache)
    results: tuple[T, T] = _sparse_mla_attention(
        q_latent, q_rope, *fields, slots, scale, sinks, *extra, extra_slots, *_out_and_lse(op, out)
    )
    return results


@overload
def attention(
    q: T,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    mask: Tensor | None = None,
    return_lse: Literal[False] = False,
    sinks: Tensor | None = None,
    window: int | None = None,
    out: T | None = None,
) -> T: ...


@overload
def attention(
    q: T,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    mask: Tensor | None = None,
    return_lse: Literal[True],
    sinks: Tensor | None = None,
    window: int | None = None,
    out: T | tuple[T | None, T | None] | None = None,
) -> tuple[T, T]: ...


def attention(
    q: T,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    mask: Tensor | None = None,
    return_lse: bool = False,
    sinks: Tensor | None = None,
    window: int | None = None,
    out: T | tuple[T | None, T | None] | None = None,
) -> T | tuple[T, T]:
    """Return softmax(scale * q . k + mask) . v, a tile at a time, with no score matrix in memory.

    Args:
        q: [B, Nq, H, D] in fp16, bf16 or fp32.
        k: [B, Nk, Hk, D]. Each key head serves H / Hk neighbouring query heads.
        v: [B, Nk, Hk, Dv].
        scale: 1 / sqrt(D) if left out.
        causal: Aligned to the end: query i sees the first Nk - Nq + i + 1 keys.
        mask: Boolean (true attends) or additive. It broadcasts to [B, H, Nq, Nk].
        return_lse: Also return log(sum(exp(score))), [B, Nq, H] in fp32.
        sinks: fp32 [H], a further score for each head, with no value. `lse` leaves it out.
        window: With `causal`, a query sees only the last so many of its keys.
        out: A tensor to hold the result, or a pair with `return_lse`.

    Returns:
        out [B, Nq, H, Dv], or (out, lse). A query with nothing to attend to gets zeros and -inf.
    """
    window = _NO_WINDOW if window is None else window
    results: tuple[T, T] = _attention(
        q, k, v, scale, causal, mask, return_lse, sinks, window, *_out_and_lse("attention", out)
    )
    return results if return_lse else results[0]


def merge_attention(
    outs: T,
    lses: Tensor,
    *,
    sinks: Tensor | None = None,
    out: T | tuple[T | None, T | None] | None = None,
) -> tuple[T, T]:
    """Return (out, lse) over all keys, from `outs` [parts, T, H, D] and `lses` [parts, T, H].

    Any size of lse is safe. A part whose lse is -inf is left out, whatever its values are.
    `sinks` is as in `attention`. Give it here, and not to the calls that make the parts.
    """
    results: tuple[T, T] = _merge_attention(
        outs, lses, sinks, *_out_and_lse("merge_attention", out)
    )
    return results


def indexer_cache_write(key_cache: Tensor, k: Tensor, slots: Tensor) -> None:
    """Store the keys that `lightning_indexer` reads.

    Args:
        key_cache: [pages, P, D] in a float type. Or vLLM's uint8 [pages, P, D + 4], where a page
            is P * D fp8 values and then P fp32 scales.
        k: [T, D] in a float type.
        slots: [T]. A negative entry skips the write. On a CPU the last token with a slot wins.
    """
    _indexer_cache_write(key_cache, k, slots)


def lightning_indexer(
    q: T,
    weights: Tensor,
    key_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    top_k: int = 2048,
    query_lens: Tensor | None = None,
    causal: bool = True,
    return_slots: bool = False,
    out: T | None = None,
) -> T:
    """Select each token's best keys, by score = sum over heads of weights * max(0, q . key).

    Args:
        q: [T, H, D] in a float type, packed by sequence.
        weights: [T, H] in a float type.
        key_cache: As `indexer_cache_write` fills it.
        block_table: As in `mla_attention`, like `seq_lens`, `query_lens` and `causal`.
        seq_lens: [B].
        top_k: How many keys to select.
        query_lens: [B].
        causal: Whether a query sees only the tokens up to its own.
        return_slots: Return physical slots, for `sparse_mla_attention`, in place of positions.
        out: A tensor to hold the result.

    Returns:
        int32 [T, top_k]: exactly the best, best first, and the lower position first among equals.
        It is padded with -1.
    """
    result: T = _lightning_indexer(
        q, weights, key_cache, block_table, seq_lens, top_k, query_lens, causal, return_slots, out
    )
    return result


def compress(
    values: T,
    gates: Tensor,
    bias: Tensor,
    state: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    query_lens: Tensor | None = None,
    overlap: bool = False,
    out: T | None = None,
) -> T:
    """Pool each group of m tokens into one entry, as DeepSeek V4's compressor does.

    In each channel, entry = sum over the group's tokens t of softmax(gates + bias[t % m]) * values.

    Args:
        values: [T, W] in a float type, packed by sequence.
        gates: As `values`.
        bias: [m, W].
        state: fp32 [pages, P, 2 * W], written in place. It keeps each token's values and gates, so
            that a later call can complete its group.
        block_table: [B, pages of a sequence], into `state`. The tokens of a negative entry are not
            kept, so only those of an unfinished group (and with `overlap`, the one before) need
            pages.
        seq_lens: [B], this call's tokens included.
        query_lens: [B], how many tokens each sequence has in this call; one each if left out.
        overlap: W is 2 * D, and the softmax has 2 * m terms: the first halves of the previous
            group's tokens, and the second halves of the group's own. Otherwise W is D.
        out: A tensor to hold the result.

    Returns:
        [T, D]: for the last token of a group its entry, and for any other token zeros.
    """
    result: T = _compress(
        values, gates, bias, state, block_table, seq_lens, query_lens, overlap, out
    )
    return result
