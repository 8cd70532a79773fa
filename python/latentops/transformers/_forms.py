"""The absorbed and the expanded form of attention, from a layer's cache and kv_b_proj."""

from typing import NamedTuple

import torch

import latentops as lo
from latentops._runs import Span
from latentops.transformers._cache import FLOAT_FORMATS
from latentops.transformers._step import Block

_FLOAT_TYPES: dict[str, torch.dtype] = {name: dtype for dtype, name in FLOAT_FORMATS.items()}
_WIDENED_VALUES = 1 << 20  # of weights at once, so that they stay in the CPU's cache

# fp16 rounds values below 2^-14 to multiples of 2^-24. Larger weights than this in the value
# projection would magnify that error in the mean of the latents beyond fp16's usual one.
_MOST_WEIGHT_FOR_FP16 = 16


class Operands(NamedTuple):
    q_nope: torch.Tensor  # [T, H, nope]
    q_rope: torch.Tensor  # [T, H, Dk]
    cache: lo.LatentCache
    weight: torch.Tensor  # [H, nope + value, Dv]: each head's key projection, then its value's
    scale: float


def _times_each_head(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Multiply [T, H, K] by [H, K, N] in fp32. torch's 16-bit form can be eight times as slow."""
    x = x.float().transpose(0, 1)
    out = x.new_empty(*x.shape[:2], weight.shape[2])
    count = max(1, _WIDENED_VALUES // max(1, weight.shape[1:].numel()))
    for first in range(0, len(weight), count):
        heads = slice(first, first + count)
        torch.bmm(x[heads], weight[heads].float(), out=out[heads])
    return out.transpose(0, 1)


def _fits_fp16(queries: tuple[torch.Tensor, ...], weight: torch.Tensor) -> bool:
    """Whether fp16 can hold the absorbed queries, and the mean of the latents that they attend to.

    A stock model forms neither, so it may be right where these overflow or underflow.
    """
    if any((q.abs() > torch.finfo(torch.float16).max).any() for q in queries):
        return False
    # A channel of small latents has a large column of weights, which shows in any one row.
    return bool(weight[:, -1].abs().max() <= _MOST_WEIGHT_FOR_FP16)


def absorbed(
    operands: Operands, span: Span, selected: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the span's (out [T, H, value], lse) in fp32, over the `selected` slots if any."""
    q_nope, q_rope, cache, weight, scale = operands
    nope = q_nope.shape[-1]
    queries = _times_each_head(q_nope[span.queries], weight[:, :nope]), q_rope[span.queries]
    if cache.format == "fp16" and not _fits_fp16(queries, weight):
        cache = lo.LatentCache.from_rows(cache.tensors[0].float(), cache.latent_dim)
    # A float cache takes queries of its own type. An 8-bit one takes any, so it never gets fp16.
    wide = torch.bfloat16 if q_nope.dtype == torch.bfloat16 else torch.float32
    q_latent, q_rope = (q.to(_FLOAT_TYPES.get(cache.format, wide)) for q in queries)
    with torch.autocast("cpu", enabled=False):  # It would cast those queries to fp16 again.
        if selected is not None:
            out, lse = lo.sparse_mla_attention(q_latent, q_rope, cache, selected, scale=scale)
        else:
            out, lse = lo.mla_attention(q_latent, q_rope, cache, scale=scale, **span.sequences)
    return _times_each_head(out, weight[:, nope:].mT), lse


def _product_type(dtype: torch.dtype) -> torch.dtype:
    """Without oneDNN's help, torch's 16-bit products take about nine times as long as fp32's."""
    is_helped = getattr(torch.ops.mkldnn, f"_is_mkldnn_{FLOAT_FORMATS[dtype]}_supported", None)
    return dtype if is_helped is not None and is_helped() else torch.float32


def expanded(operands: Operands, blocks: list[Block], out: torch.Tensor, lse: torch.Tensor) -> None:
    """Fill in `out` and `lse` for the queries that visit the blocks."""
    q_nope, q_rope, cache, weight, scale = operands
    heads, nope = q_nope.shape[1:]
    weight = weight.flatten(0, 1).to(_product_type(q_nope.dtype))
    for slots, visits in blocks:
        latent, k_rope = lo.cache_read(cache, slots, dtype=FLOAT_FORMATS[weight.dtype])
        both = torch.mm(latent, weight.T).to(q_nope.dtype).unflatten(1, (heads, -1))
        k_rope = k_rope.to(q_nope.dtype)[:, None].expand(-1, heads, -1)
        k, v = torch.cat([both[..., :nope], k_rope], dim=-1), both[..., nope:]
        for queries, rows, causal, is_first in visits:
            q = torch.cat([q_nope[queries], q_rope[queries]], dim=-1)
            part, part_lse = lo.attention(
                q[None], k[None, rows], v[None, rows], scale=scale, causal=causal, return_lse=True
            )
            if is_first:
                out[queries], lse[queries] = part[0], part_lse[0]
            else:
                outs = torch.cat([out[None, queries], part])
                lses = torch.cat([lse[None, queries], part_lse])
                lo.merge_attention(outs, lses, out=(out[queries], lse[queries]))
