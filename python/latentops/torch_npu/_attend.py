"""What both versions of the fused attention operator do. Errors use the first one's names."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import latentops as lo
from latentops.torch_npu import _layouts
from latentops.torch_npu._batch import Batch, Lengths, Storage, as_pages
from latentops.torch_npu._checks import FLOATS, one_of, refuse, scales, tensor
from latentops.torch_npu._masks import Mask, mask_of
from latentops.torch_npu._pages import Pages

# "A_B" takes its inputs in layout A, and gives its result in B.
LAYOUTS = (
    *("BSH", "BSND", "BNSD", "NSD", "TND", "NTD", "TND_NTD", "NTD_TND"),
    *("BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"),
)


class Int8Scales(NamedTuple):
    query: Tensor | None  # for each token and head
    key: Tensor | None
    value: Tensor | None


class _Operands(NamedTuple):
    query: Tensor  # [B * S, N, D]
    query_rope: Tensor | None
    key: Pages
    key_rope: Pages | None
    value: Pages


def latent_cache(key: Pages, key_rope: Pages | None) -> lo.LatentCache:
    """An int8 key is read as the whole numbers that it holds."""
    latent = key.for_kernels()
    return lo.LatentCache(
        latent,
        key_rope.for_kernels() if key_rope else None,
        layout="nz" if key.is_nz else "nd",
        latent_scale=torch.ones(1, device=latent.device) if latent.dtype == torch.int8 else None,
    )


def check_beside(name: str, part: Pages, key: Pages) -> None:
    """Another part of the cache has the key's tokens, in the key's layout."""
    if (part.chunks.shape[:3], part.is_nz) != (key.chunks.shape[:3], key.is_nz):
        shown = [f"{list(p.chunks.shape[:3])} in {'NZ' if p.is_nz else 'ND'}" for p in (key, part)]
        refuse(name, f"the tokens and heads of key, {shown[0]}", shown[1])


def _by_sequence(x: _Operands, batch: Batch, mask: Mask, **options: Any) -> tuple[Tensor, Tensor]:
    """Any keys and values. The most that is copied at a time is one sequence."""
    query = x.query if x.query_rope is None else torch.cat([x.query, x.query_rope], -1)
    out = query.new_zeros(*query.shape[:2], x.value.width)
    lse = query.new_full(query.shape[:2], -torch.inf, dtype=torch.float32)
    for b, (rows, count) in enumerate(zip(batch.queries, batch.query_lens, strict=True)):
        if not count or not batch.seq_lens[b]:
            continue
        key, value = (batch.rows(b, part).to(query.dtype) for part in (x.key, x.value))
        if x.key_rope:
            key = torch.cat([key, batch.rows(b, x.key_rope)], -1)
        seen = None if mask.hidden is None else mask.hidden[b, :count, : len(key)] == 0
        out[None, rows], lse[None, rows] = lo.attention(
            query[None, rows], key[None], value[None], mask=seen, return_lse=True, **options
        )
    return out, lse


def _attend(x: _Operands, batch: Batch, mask: Mask, **options: Any) -> tuple[Tensor, Tensor]:
    options |= {"causal": mask.causal, "window": mask.window}
    is_latent = x.key.heads == 1 and x.key.is_same(x.value) and x.key.chunks.numel()
    if not is_latent or mask.hidden is not None:
        return _by_sequence(x, batch, mask, **options)
    cache = latent_cache(x.key, x.key_rope)
    return lo.mla_attention(x.query, x.query_rope, cache, **batch.for_kernels(), **options)


def _query_scales(given: Tensor | None, query: Tensor, layout: str) -> Tensor:
    """They lie as the heads of `query` do. Return [B * S, N, 1]."""
    size = dict(zip("BSND", (*query.shape[:3], 1), strict=True))
    shape = [size[{"T": "S", "H": "N"}.get(axis, axis)] for axis in layout]
    values = scales("dequant_scale_query", given, query.shape[:3].numel()).view(shape)
    return _layouts.to_bsnd("", values, layout, size["N"], FLOATS).flatten(0, 1)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    atten_mask: Tensor | None,
    query_lens: Lengths,
    seq_lens: Lengths,
    block_table: Tensor | None,
    num_heads: int,
    num_key_value_heads: int,
    scale: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: str,
    sparse_mode: int,
    inner_precise: int,
    block_size: int,
    return_lse: bool,
    sinks: Tensor | None = None,
    int8: Int8Scales | None = None,
) -> tuple[Tensor, Tensor]:
    one_of("input_layout", input_layout, LAYOUTS)
    # It trades accuracy for speed, or mends wholly masked rows. Ours are always accurate.
    one_of("inner_precise", inner_precise, range(4))
    layout, _, out_layout = input_layout.partition("_")
    key_heads, is_packed = num_key_value_heads or num_heads, "T" in layout
    if num_heads < 1:
        refuse("num_heads", "1 or more", num_heads)
    if key_heads < 1 or num_heads % key_heads:
        refuse("num_key_value_heads", f"a divisor of num_heads, {num_heads}", key_heads)
    storage: Storage = "paged" if block_table is not None else "packed" if is_packed else "padded"

    def cache(name: str, given: Tensor | None, dtype: torch.dtype) -> Pages:
        if storage == "paged":
            return _layouts.paged(name, given, key_heads, [dtype])
        return as_pages(_layouts.to_bsnd(name, given, layout, key_heads, [dtype]), storage)

    q = _layouts.to_bsnd("query", query, layout, num_heads, [torch.int8] if int8 else FLOATS)
    keys, values = cache("key", key, q.dtype), cache("value", value, q.dtype)
    check_beside("value", values, keys)
    if keys.width != q.shape[3]:
        refuse("key", f"heads as wide as the query's, {q.shape[3]}", keys.width)
    if storage == "paged":
        one_of("block_size", block_size, [keys.page_size], "(the size of the key's pages)")
    dtype, q_rope, ropes = q.dtype, None, None
    if int8 or query_rope is not None or key_rope is not None:
        types = FLOATS if int8 else [dtype]
        q_rope = _layouts.to_bsnd("query_rope", query_rope, layout, num_heads, types)
        dtype, ropes = q_rope.dtype, cache("key_rope", key_rope, q_rope.dtype)
        check_beside("key_rope", ropes, keys)
        if q_rope.shape != (*q.shape[:3], ropes.width):
            refuse("query_rope", f"the query's heads, {ropes.width} wide as key_rope", query_rope)
        q_rope = q_rope.flatten(0, 1)
    if sinks is not None:
        sinks = tensor("sinks", sinks, [num_heads], FLOATS).float()
    if not is_packed and q.shape[1] == 1:
        query_lens = None  # The vendor's decoding kernels do not read them.
    batch = Batch(q, is_packed, query_lens, keys, storage, seq_lens, block_table)
    mask = mask_of(atten_mask, sparse_mode, pre_tokens, next_tokens, batch, is_packed)

    x = _Operands(q.flatten(0, 1), q_rope, keys, ropes, values)
    if int8 and q_rope is not None:
        # The prologue has divided query_rope by these scales, so they multiply the whole score.
        factor = _query_scales(int8.query, q, layout) * scales("dequant_scale_key", int8.key, 1)
        of_values = scales("dequant_scale_value", int8.value, 1)
        x = x._replace(query=factor * x.query, query_rope=factor * q_rope)
    out, lse = _attend(x, batch, mask, scale=scale, sinks=sinks)
    if int8:
        out = (out * of_values).to(dtype)

    out = _layouts.from_bsnd(out.unflatten(0, q.shape[:2]), out_layout or layout)
    if not return_lse:
        return out, lse.new_empty(0)
    lse = lse if sinks is None else torch.logaddexp(lse, sinks)
    return out, _layouts.from_bsnd(lse.view(*q.shape[:3], 1), "TND" if is_packed else "BNSD")
