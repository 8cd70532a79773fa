"""DeepSeek's sparse attention: the indexer that selects tokens, and attention over them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import latentops as lo
from latentops._sequences import SPARSE_BLOCK_SIZES, check_value_is_key, selected_slots
from latentops.torch_npu._attend import check_beside, latent_cache
from latentops.torch_npu._batch import Batch, Storage, as_pages
from latentops.torch_npu._checks import FLOATS, INDICES, one_of, refuse, tensor
from latentops.torch_npu._layouts import to_bsnd
from latentops.torch_npu._masks import CAUSAL, DEFAULT_MASK
from latentops.torch_npu._operator import operator
from latentops.torch_npu._pages import Pages

_NO_LIMIT = 2**63 - 1
_ABSORBED = 2  # the attention_mode of MLA, where the values are the keys
_STORAGE: dict[str, Storage] = {"BSND": "padded", "TND": "packed", "PA_BSND": "paged"}


def _queries(query: Tensor, layout_query: str, layout_key: str, sparse_mode: int) -> Tensor:
    """Check what both operators share, and return the query as [B, S, N, D]."""
    one_of("layout_query", layout_query, ("BSND", "TND"))
    one_of("layout_key", layout_key, (layout_query, "PA_BSND"))
    one_of("sparse_mode", sparse_mode, (DEFAULT_MASK, CAUSAL))
    return to_bsnd("query", query, layout_query, None, FLOATS)


def _cache(name: str, given: Any, layout: str, dtype: torch.dtype) -> Pages:
    return as_pages(to_bsnd(name, given, layout.removeprefix("PA_"), 1, [dtype]), _STORAGE[layout])


def _index_scores(q: Tensor, weights: Tensor, keys: Pages, batch: Batch, best: Tensor) -> Tensor:
    """The kernel keeps no scores, so those of the chosen keys are computed again."""
    scores = torch.full_like(best, -torch.inf, dtype=q.dtype)
    for b, queries in enumerate(batch.queries):
        for t in range(queries.start, queries.stop):
            positions = best[t][best[t] >= 0].numpy(force=True)
            chosen = keys.read(batch.table.slots_of(b, positions))[:, 0].float()
            scores[t, : len(chosen)] = weights[t].float() @ (q[t].float() @ chosen.T).relu()
    return scores


@operator(
    names={
        "query_lens": "actual_seq_lengths_query",
        "seq_lens": "actual_seq_lengths_key",
        "q": "query",
        "key_cache": "key",
        "top_k": "sparse_count",
    },
    unsupported=("pre_tokens", "next_tokens"),
)
def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT,
    return_value: bool = False,
) -> tuple[Tensor, Tensor]:
    """Select each token's best keys, as `latentops.lightning_indexer` does.

    Return their positions, int32 [T, 1, sparse_count] or [B, S, 1, sparse_count] padded with -1,
    and their scores, which are empty without `return_value`.
    """
    q = _queries(query, layout_query, layout_key, sparse_mode)
    keys = _cache("key", key, layout_key, q.dtype)
    if keys.width != q.shape[3]:
        refuse("key", f"rows as wide as the query's heads, {q.shape[3]}", keys.width)
    if sparse_count < 1:
        refuse("sparse_count", "1 or more", sparse_count)
    weights = tensor("weights", weights, query.shape[:-1], FLOATS).flatten(0, -2)
    batch = Batch(
        q,
        layout_query == "TND",
        actual_seq_lengths_query,
        keys,
        _STORAGE[layout_key],
        actual_seq_lengths_key,
        block_table,
        may_pad=True,
    )
    q, causal = q.flatten(0, 1), sparse_mode == CAUSAL
    best = lo.lightning_indexer(
        q, weights, keys.for_kernels(), **batch.for_kernels(), top_k=sparse_count, causal=causal
    )
    shape = (*query.shape[:-2], 1, sparse_count)
    if not return_value:
        return best.view(shape), q.new_empty(0)
    return best.view(shape), _index_scores(q, weights, keys, batch, best).view(shape)


def _largest_scores(q: Tensor, cache: lo.LatentCache, slots: Tensor, scale: float) -> Tensor:
    """The kernel keeps only lse, so the scores are computed again. Return [T, N]."""
    largest = q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
    for t, listed in enumerate(slots):
        if len(seen := listed[listed >= 0]):
            rows = torch.cat(lo.cache_read(cache, seen), -1)
            largest[t] = (scale * q[t].float() @ rows.T).amax(-1)
    return largest


def _bits(cache: Pages) -> np.ndarray:
    """NumPy has no bf16, so view the values as integers."""
    chunks = cache.chunks.detach()
    return chunks.view(torch.int16 if chunks.itemsize == 2 else torch.int32).numpy(force=True)


@operator(
    names={
        "query_lens": "actual_seq_lengths_query",
        "seq_lens": "actual_seq_lengths_kv",
        "layout_key": "layout_kv",
        "q_latent": "query",
        "latent": "key",
        "rope": "key_rope",
        "scale": "scale_value",
    },
    unsupported=("pre_tokens", "next_tokens"),
)
def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT,
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attend to the positions that each token lists, as `latentops.sparse_mla_attention` does.

    Return (out, softmax_max, softmax_sum). The last two are [1, T, N] or [B, 1, S, N], with
    lse = softmax_max + log(softmax_sum), and are empty without `return_softmax_lse`.
    """
    one_of("attention_mode", attention_mode, [_ABSORBED], "(MLA, the only mode)")
    q = _queries(query, layout_query, layout_kv, sparse_mode)
    keys, values = (
        _cache("key", key, layout_kv, q.dtype),
        _cache("value", value, layout_kv, q.dtype),
    )
    tensor("key", key, (*key.shape[:-1], q.shape[3]))
    tensor("value", value, key.shape)
    q_rope, ropes = None, None
    if query_rope is not None or key_rope is not None:
        ropes = _cache("key_rope", key_rope, layout_kv, q.dtype)
        check_beside("key_rope", ropes, keys)
        shape = (*query.shape[:-1], ropes.width)
        q_rope = tensor("query_rope", query_rope, shape, [q.dtype]).flatten(0, -3)
    tensor("sparse_indices", sparse_indices, (*query.shape[:-2], 1, "K"), INDICES)
    if sparse_block_size not in SPARSE_BLOCK_SIZES:
        refuse("sparse_block_size", f"1 to {SPARSE_BLOCK_SIZES[-1]}", sparse_block_size)
    batch = Batch(
        q,
        layout_query == "TND",
        actual_seq_lengths_query,
        keys,
        _STORAGE[layout_kv],
        actual_seq_lengths_kv,
        block_table,
        may_pad=True,
    )
    q, cache = q.flatten(0, 1), latent_cache(keys, ropes)
    blocks, causal = sparse_indices.flatten(0, -2).numpy(force=True), sparse_mode == CAUSAL
    both = None if keys.is_same(values) else (_bits(keys), _bits(values))
    out = q.new_empty(q.shape)
    lse, largest = (q.new_empty(q.shape[:2], dtype=torch.float32) for _ in range(2))
    for rows, listed in selected_slots(
        blocks, sparse_block_size, batch.queries, batch.seq_lens, batch.table, causal
    ):
        if both:
            check_value_is_key(refuse, *both, listed)
        slots = torch.as_tensor(listed, device=q.device)
        rope = None if q_rope is None else q_rope[rows]
        out[rows], lse[rows] = lo.sparse_mla_attention(
            q[rows], rope, cache, slots, scale=scale_value, sinks=sinks
        )
        if return_softmax_lse:
            whole = q[rows] if rope is None else torch.cat([q[rows], rope], -1)
            largest[rows] = _largest_scores(whole, cache, slots, scale_value)
    if not return_softmax_lse:
        return out.view(query.shape), lse.new_empty(0), lse.new_empty(0)

    if sinks is not None:
        largest, lse = torch.maximum(largest, sinks), torch.logaddexp(lse, sinks)
    total = (lse - largest).exp().masked_fill(largest.isneginf(), 0)
    shape = (*query.shape[:-3], 1, *query.shape[-3:-1])
    return out.view(query.shape), largest.view(shape), total.view(shape)
