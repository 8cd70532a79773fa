"""The indexers of DeepSeek V3.2 and its like, which select the tokens for sparse attention.

A model's two positive scales of the scores are left out: they change no ranking.
"""

from typing import Any

import torch
from torch.nn import functional

import latentops as lo
from latentops._models.forms import rotate_end, rotate_start
from latentops.transformers._families import Family
from latentops.transformers._step import Step


def _rotated(
    x: torch.Tensor, tokens: slice, indexer: Any, family: Family, step: Step
) -> torch.Tensor:
    """`x` is [those tokens, heads, D]."""
    if family.indexer_rope is None or not getattr(indexer, "use_rope", True):
        return x
    assert step.angles is not None
    cos, sin = (each[tokens] for each in step.angles)
    if not family.indexer_rotates_end:
        return rotate_start(x, cos, sin, family.indexer_rope)
    rotate_end(x := x.clone(), cos, sin, family.indexer_rope)
    return x


def _stored_keys(indexer: Any, family: Family, hidden: torch.Tensor, step: Step) -> torch.Tensor:
    """Store this call's keys, and return the cache of them all."""
    k = indexer.wk(hidden)
    k = indexer.k_norm(k.to(indexer.k_norm.weight.dtype)).to(k.dtype)
    if (groups := step.groups) is None:
        assert step.index_keys is not None
        keys = step.index_keys(indexer.layer_idx, k.dtype)
        k = _rotated(k[:, None], slice(None), indexer, family, step)[:, 0]
        lo.indexer_cache_write(keys, k, step.slots)
    else:
        name = "index", indexer.layer_idx
        keys = groups.entries.buffer(name, k.shape[-1], k.dtype)
        gates = functional.linear(hidden, indexer.index_kpool_compress_gate)
        pooled = groups.pooled(name, k, gates, indexer.index_kpool_compress_ape)
        lo.indexer_cache_write(keys, pooled, groups.slots)
    return keys


def select(
    indexer: Any, family: Family, hidden: torch.Tensor, q_low_rank: Any, positions: Any, step: Step
) -> None:
    """Store the indexer's keys, and leave the sparse queries' slots in `step`."""
    shape, hidden = hidden.shape[:2], hidden.flatten(0, 1)
    keys = _stored_keys(indexer, family, hidden, step)
    for number, span in enumerate(step.absorbed if step.is_sparse else ()):
        tokens = span.queries
        if family.scales_each_head:  # That family has no low-rank queries.
            q = indexer.wq_b(indexer.q_input_norm(hidden[tokens])).unflatten(
                1, (indexer.n_heads, -1)
            )
            own = positions.expand(shape).flatten()[None, tokens]
            q = indexer.softmax_scaling(q[None], own, head_dim_first=False)[0]
        else:
            q = indexer.wq_b(q_low_rank.flatten(0, 1)[tokens]).unflatten(1, (indexer.n_heads, -1))
        q = _rotated(q, tokens, indexer, family, step)
        weights = indexer.weights_proj(hidden[tokens].to(indexer.weights_proj.weight.dtype))
        if (groups := step.groups) is None:
            step.selected[number] = lo.lightning_indexer(
                q, weights, keys, top_k=indexer.index_topk, return_slots=True, **span.sequences
            )
            continue
        top_k = indexer.index_topk // indexer.index_kpool
        best = lo.lightning_indexer(q, weights, keys, top_k=top_k, **groups.for_indexer(tokens))
        with_open_group = indexer.index_kpool_always_select_tail
        step.selected[number] = groups.token_slots(tokens, best.numpy(), with_open_group)
