"""The MLA prologue in its four spellings. Each passes on all its arguments, by name."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from latentops.torch_npu._checks import FLOATS, one_of, tensor
from latentops.torch_npu._operator import operator
from latentops.torch_npu._prolog_call import CacheQuant, PrologCall, WeightQuant
from latentops.torch_npu._prolog_steps import Results, run

_NAMES = {
    **dict.fromkeys(("latent", "cache_latent"), "kv_cache"),
    **dict.fromkeys(("rope", "cache_rope"), "kr_cache"),
    "slots": "cache_index",
}
_UNSUPPORTED_IN_V3 = (
    *("tile_size", "token_x_dtype", "kv_cache_dtype"),
    *("weight_dq_dtype", "weight_uq_qr_dtype", "weight_dkv_kr_dtype"),
)


def _before_v3(arguments: dict[str, Any]) -> Results:
    """These versions have no modes of quantisation: the tensors' types tell them."""
    one_of("cache_mode", arguments["cache_mode"], ("PA_BSND", "PA_NZ"))
    x, weight, cache = (
        tensor(name, arguments[name]).dtype == torch.int8
        for name in ("token_x", "weight_uq_qr", "kv_cache")
    )
    weights = WeightQuant.ALL if x else WeightQuant.UP if weight else WeightQuant.NONE
    caches = CacheQuant.NONE
    if cache and weights != WeightQuant.NONE:
        caches = CacheQuant.PER_TENSOR if x else CacheQuant.PER_CHANNEL
    return run(
        PrologCall(
            **arguments,
            weight_quant_mode=weights,
            kv_cache_quant_mode=caches,
            query_quant_mode=int(caches == CacheQuant.PER_TENSOR),
        )
    )


def _v3(arguments: dict[str, Any]) -> Results:
    return run(PrologCall(**{k: v for k, v in arguments.items() if k not in _UNSUPPORTED_IN_V3}))


@operator(names=_NAMES)
def npu_mla_prolog(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    cache_index: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    *,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Tensor | None = None,
    quant_scale_ckr: Tensor | None = None,
    smooth_scales_cq: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Write each token's row to the caches, and return (query, query_rope, kv_cache, kr_cache).

    The sine comes before the cosine. Weights have their input axis first.
    """
    tensor("token_x", token_x, dtypes=FLOATS)
    query, query_rope, *_ = _before_v3(locals())
    return query, query_rope, kv_cache, kr_cache


@operator(names=_NAMES)
def npu_mla_prolog_v2(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    cache_index: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    *,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Tensor | None = None,
    quant_scale_ckr: Tensor | None = None,
    smooth_scales_cq: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """As `npu_mla_prolog`, but `token_x` may be int8, and the query's scales are returned too."""
    query, query_rope, scales, *_ = _before_v3(locals())
    return query, query_rope, kv_cache, kr_cache, scales if scales.ndim > 1 else scales.new_zeros(1)


@operator(names=_NAMES, unsupported=_UNSUPPORTED_IN_V3)
def npu_mla_prolog_v3(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    *,
    cache_index: Tensor | None = None,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Tensor | None = None,
    quant_scale_ckr: Tensor | None = None,
    smooth_scales_cq: Tensor | None = None,
    actual_seq_len: Tensor | None = None,
    k_nope_clip_alpha: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
    query_norm_flag: bool = False,
    weight_quant_mode: int = 0,
    kv_cache_quant_mode: int = 0,
    query_quant_mode: int = 0,
    ckvkr_repo_mode: int = 0,
    quant_scale_repo_mode: int = 0,
    tile_size: int = 128,
    qc_qr_scale: float = 1.0,
    kc_scale: float = 1.0,
    token_x_dtype: int | None = None,
    weight_dq_dtype: int | None = None,
    weight_uq_qr_dtype: int | None = None,
    weight_dkv_kr_dtype: int | None = None,
    kv_cache_dtype: int | None = None,
) -> Results:
    """As `npu_mla_prolog_v2`, with more modes.

    Return (query, query_rope, dequant_scale_q_nope, query_norm, dequant_scale_q_norm). Those that
    the modes do not call for are empty.
    """
    return _v3(locals())


_V3_SIGNATURE = inspect.signature(npu_mla_prolog_v3)


def _with_v3s_signature(function: Callable[..., Any]) -> Callable[..., Any]:
    vars(function)["__signature__"] = _V3_SIGNATURE.replace(return_annotation=tuple[Tensor, ...])
    return function


@operator(names=_NAMES, unsupported=_UNSUPPORTED_IN_V3)
@_with_v3s_signature
def npu_mla_prolog_v3_functional(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """As `npu_mla_prolog_v3`, but write to copies of the two caches, and return them last."""
    arguments = _V3_SIGNATURE.bind(*args, **kwargs).arguments
    copies = {
        name: tensor(name, arguments[name]).clone(memory_format=torch.contiguous_format)
        for name in ("kv_cache", "kr_cache")
    }
    return *_v3(arguments | copies), *copies.values()
