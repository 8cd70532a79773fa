"""The absorbed and the expanded form of attention, from a layer's cache and kv_b_proj."""

from typing import NamedTuple

import torch

import latentops as lo
from latentops._layer import query_type
from latentops._models.floats import FLOAT_FORMATS, FLOAT_TYPES
from latentops._models.kv_b import KvB
from latentops._models.plan import Block, Plan
from latentops._ops import RopeStyle
from latentops._runs import Span

# fp16 rounds values below 2^-14 to multiples of 2^-24. Larger weights than this in the value
# projection would magnify that error in the mean of the latents beyond fp16's usual one.
_MOST_WEIGHT_FOR_FP16 = 16


class Operands(NamedTuple):
    q_nope: torch.Tensor  # [T, H, nope]
    q_rope: torch.Tensor  # [T, H, Dk]
    cache: lo.LatentCache
    kv_b: KvB
    scale: float
    window: int | None = None


def rotate_start(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, style: RopeStyle
) -> torch.Tensor:
    """Rotate as the indexer does: a head's first values, where attention rotates its last."""
    width = cos.shape[-1]
    return torch.cat([lo.rope(x[..., :width], cos, sin, rope=style), x[..., width:]], dim=-1)


def rotate_end(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, style: RopeStyle, inverse: bool = False
) -> None:
    """Rotate each head's last values, in place."""
    end = x[..., x.shape[-1] - cos.shape[-1] :]
    end.copy_(lo.rope(end, cos, sin, rope=style, inverse=inverse))


def _fits_fp16(queries: tuple[torch.Tensor, ...], kv_b: KvB) -> bool:
    """Whether fp16 can hold the absorbed queries, and the mean of the latents that they attend to.

    A stock model forms neither, so it may be right where these overflow or underflow.
    """
    if any((q.abs() > torch.finfo(torch.float16).max).any() for q in queries):
        return False
    # A channel of small latents has a large column of weights, which shows in any one row.
    return bool(kv_b.last_value_rows().abs().max() <= _MOST_WEIGHT_FOR_FP16)


def absorbed(
    operands: Operands, span: Span, selected: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the span's (out [T, H, value], lse) in fp32, over the `selected` slots if any."""
    q_nope, q_rope, cache, kv_b, scale, window = operands
    queries = kv_b.absorb(q_nope[span.queries].float()), q_rope[span.queries]
    if cache.format == "fp16" and not _fits_fp16(queries, kv_b):
        cache = lo.LatentCache.from_rows(cache.tensors[0].float(), cache.latent_dim)
    dtype = FLOAT_TYPES[query_type(cache, FLOAT_FORMATS[q_nope.dtype])]
    q_latent, q_rope = (q.to(dtype) for q in queries)
    if selected is not None:
        out, lse = lo.sparse_mla_attention(q_latent, q_rope, cache, selected, scale=scale)
    else:
        out, lse = lo.mla_attention(
            q_latent, q_rope, cache, scale=scale, window=window, **span.sequences
        )
    return kv_b.values_of(out.float()), lse


def expanded(operands: Operands, blocks: list[Block], out: torch.Tensor, lse: torch.Tensor) -> None:
    """Fill in `out` and `lse` for the queries that visit the blocks."""
    q_nope, q_rope, cache, kv_b, scale, window = operands
    for slots, visits in blocks:
        latent, k_rope = lo.cache_read(cache, slots, dtype=FLOAT_FORMATS[q_nope.dtype])
        k_nope, v = kv_b.expand(latent)
        k = torch.cat([k_nope, k_rope[:, None].expand(-1, kv_b.heads, -1)], dim=-1)
        for queries, rows, causal, is_first in visits:
            q = torch.cat([q_nope[queries], q_rope[queries]], dim=-1)
            part, part_lse = lo.attention(
                q[None],
                k[None, rows],
                v[None, rows],
                scale=scale,
                causal=causal,
                window=window,
                return_lse=True,
            )
            if is_first:
                out[queries], lse[queries] = part[0], part_lse[0]
            else:
                outs = torch.cat([out[None, queries], part])
                lses = torch.cat([lse[None, queries], part_lse])
                lo.merge_attention(outs, lses, out=(out[queries], lse[queries]))


def attend(operands: Operands, plan: Plan) -> tuple[torch.Tensor, torch.Tensor]:
    """Return every query's (out [T, H, value], lse) in fp32, each in the form that is planned."""

    def absorb(number: int) -> tuple[torch.Tensor, torch.Tensor]:
        selected = plan.selected[number] if plan.is_sparse else None
        return absorbed(operands, plan.absorbed[number], selected)

    shape, kv_b = operands.q_nope.shape[:2], operands.kv_b
    if plan.absorbed and plan.absorbed[0].queries == slice(0, shape[0]):
        return absorb(0)
    value_dim = kv_b.weight.shape[0] // kv_b.heads - kv_b.nope
    out = operands.q_nope.new_zeros(*shape, value_dim, dtype=torch.float32)
    lse = out.new_full(shape, -torch.inf)
    if plan.expanded:
        expanded(operands, plan.expanded, out, lse)
    for number, span in enumerate(plan.absorbed):
        out[span.queries], lse[span.queries] = absorb(number)
    return out, lse
