"""What the MLA prologue computes.

`latentops.mla_prolog` reads weights with their input axis last, and has no int8 with a scale for
each column. So the products here are torch's, and the steps between them ours.
"""

import torch
from torch import Tensor

import latentops as lo
from latentops.torch_npu._batch import from_totals
from latentops.torch_npu._checks import INDICES, absent, below, one_of, tensor
from latentops.torch_npu._matmul import product, quantised, to_int8
from latentops.torch_npu._pages import Pages
from latentops.torch_npu._prolog_call import TILE, CacheQuant, PrologCall, WeightQuant
from latentops.torch_npu._writes import check_writable

Results = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]

_PAGED_MODES = ("PA_BSND", "PA_NZ", "PA_BLK_BSND", "PA_BLK_NZ")


def _as_paged(call: PrologCall, name: str, width: int) -> Tensor:
    """Return a cache as [pages, P, 1, width]. An unpaged one has a row for each token."""
    cache: Tensor = getattr(call, name)
    if call.cache_mode not in _PAGED_MODES:
        tensor(name, cache, (*call.token_x.shape[:-1], 1, width))
        return cache if cache.ndim == 4 else cache[:, None]
    pages = ("pages", "P") if name == "kv_cache" else call.kv_cache.shape[:2]
    return tensor(name, cache, (*pages, 1, width))


def _slots(call: PrologCall, pages: int, page_size: int) -> Tensor:
    tokens, device = call.token_x.shape[:-1], call.token_x.device
    why = f"in cache_mode {call.cache_mode}"
    is_by_page = "BLK" in call.cache_mode
    if not is_by_page or len(tokens) == 2:
        absent(f"{why} with this token_x", actual_seq_len=call.actual_seq_len)
    if call.cache_mode not in _PAGED_MODES:
        absent(why, cache_index=call.cache_index)
        return torch.arange(tokens.numel(), device=device)
    if not is_by_page:
        slots = tensor("cache_index", call.cache_index, tokens, INDICES).flatten()
        below("cache_index", slots, pages * page_size, "slots")
        return slots

    # Each sequence begins a page, and the index lists the pages that they fill, in order.
    if len(tokens) == 2:
        lengths, shape = [tokens[1]] * tokens[0], [tokens[0], -(-tokens[1] // page_size)]
    else:
        lengths = from_totals("actual_seq_len", call.actual_seq_len, tokens[0]).tolist()
        shape = [sum(-(-length // page_size) for length in lengths)]
    listed = tensor("cache_index", call.cache_index, shape, INDICES).flatten().long()
    below("cache_index", listed, pages, "pages")
    rows = listed.new_tensor([s % page_size for length in lengths for s in range(length)])
    return listed[(rows == 0).cumsum(0) - 1] * page_size + rows


def _tiled_rows(latent: Tensor, rope: Tensor, clip: Tensor) -> Tensor:
    tiles = latent.unflatten(1, (latent.shape[1] // TILE, TILE))
    limits = tiles.abs().amax(-1, keepdim=True).clamp(min=1e-8) * clip.view(())
    steps = limits / 127
    parts = to_int8(tiles.clamp(-limits, limits) / steps), rope.bfloat16(), steps
    return torch.cat([part.flatten(1).view(torch.int8) for part in parts], 1)


def _write(call: PrologCall, kv: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Normalise, rotate and store `kv`, fp32 [T, Hckv + Dr]."""
    unpaged = "TND" if call.token_x.ndim == 2 else "BSND"
    one_of("cache_mode", call.cache_mode, (*_PAGED_MODES, unpaged))
    latent, rotary = call.weight_uk.shape[2], cos.shape[1]
    gamma, epsilon = call.rmsnorm_gamma_ckv.float() * call.kc_scale, call.rmsnorm_epsilon_ckv
    sources = {"token_x": kv, "rmsnorm_gamma_ckv": gamma, "rope_cos": cos, "rope_sin": sin}
    if call.k_nope_clip_alpha is not None:
        one_of("cache_mode", call.cache_mode, ("PA_BSND", "PA_BLK_BSND", unpaged), "for tiles")
        pages = Pages.nd(_as_paged(call, "kv_cache", latent + 2 * rotary + 4 * latent // TILE))
        normed = lo.rms_norm(kv[:, :latent], gamma, epsilon=epsilon)
        rows = _tiled_rows(normed, lo.rope(kv[:, latent:], cos, sin), call.k_nope_clip_alpha)
        check_writable({"kv_cache": call.kv_cache}, sources)
        pages.write(_slots(call, pages.count, pages.page_size), rows)
        return
    latents, ropes = _as_paged(call, "kv_cache", latent), _as_paged(call, "kr_cache", rotary)
    slots = _slots(call, latents.shape[0], latents.shape[1])
    check_writable({"kv_cache": call.kv_cache, "kr_cache": call.kr_cache}, sources)
    if len(slots):
        cache = lo.LatentCache(
            latents,
            ropes,
            layout="nz" if "NZ" in call.cache_mode else "nd",
            latent_scale=_latent_scale(call),
            rope_scale=None if call.quant_scale_ckr is None else call.quant_scale_ckr.flatten(),
        )
        lo.cache_write(cache, kv, gamma, cos, sin, slots, epsilon=epsilon)


def _latent_scale(call: PrologCall) -> Tensor | None:
    """v2 takes the one scale of a tensor as a whole row, of which the vendor reads the first."""
    if call.quant_scale_ckv is None:
        return None
    values = call.quant_scale_ckv.flatten()
    return values[:1] if call.kv_cache_quant_mode == CacheQuant.PER_TENSOR else values


def run(call: PrologCall) -> Results:
    """Return what `npu_mla_prolog_v3` does. The caches are written last, after every check."""
    call.check()
    tokens, dtype = call.token_x.shape[:-1], call.weight_uk.dtype
    heads, width, _ = call.weight_uk.shape
    x = call.token_x.flatten(0, -2)
    cos, sin = (angles.flatten(0, -2).float() for angles in (call.rope_cos, call.rope_sin))

    compressed = lo.rms_norm(
        product(x, call.weight_dq, call.dequant_scale_x, call.dequant_scale_w_dq),
        call.rmsnorm_gamma_cq.float() * call.qc_qr_scale,
        epsilon=call.rmsnorm_epsilon_cq,
    )
    if call.weight_quant_mode == WeightQuant.NONE:
        norm, norm_scales = compressed.to(dtype), cos.new_empty(0)
    else:
        norm, norm_scales = quantised(compressed, call.smooth_scales_cq)
    q = product(norm, call.weight_uq_qr, norm_scales, call.dequant_scale_w_uq_qr)
    q = q.view(len(x), heads, width + cos.shape[1])
    query = torch.bmm(q[..., :width].to(dtype).transpose(0, 1), call.weight_uk).transpose(0, 1)
    query_rope = lo.rope(q[..., width:], cos[:, None], sin[:, None])

    query_scales = cos.new_empty(0)
    if call.query_quant_mode and (latent_scale := _latent_scale(call)) is not None:
        # Attention adds the rotary score to the int8 one before it applies either's scale. A head
        # of zeros gets a scale of 1, so that its rotary part survives.
        query, query_scales = quantised(query)
        query_scales = query_scales.masked_fill(query_scales == 0, 1).contiguous()
        query_rope = query_rope.to(dtype).float() * latent_scale / query_scales

    kv = product(x, call.weight_dkv_kr, call.dequant_scale_x, call.dequant_scale_w_dkv_kr)
    _write(call, kv, cos, sin)
    query, query_rope, norm = (
        each.contiguous().unflatten(0, tokens) for each in (query, query_rope.to(dtype), norm)
    )
    if not call.query_norm_flag:
        norm, norm_scales = norm.new_empty(0), cos.new_empty(0)
    return query, query_rope, query_scales, norm, norm_scales
