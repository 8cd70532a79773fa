"""The fused cache write, with the calls that a chip would get wrong refused."""

from typing import Any

from torch import Tensor

import latentops as lo
from latentops import _ascend
from latentops.torch_npu._operator import on_npu, vendor

_POSITIONAL = ("kv", "gamma", "cos", "sin", "index", "k_cache", "ckv_cache")
_KEYWORDS = (*_ascend.SCALES, "v", "epsilon", "cache_mode", "is_output_kv")


def _forward(op: str, tensors: dict[str, Any], options: dict[str, Any]) -> Any:
    torch_npu = vendor()
    # Older versions of the vendor's function lack some of the keywords.
    keywords = {name: value for name, value in options.items() if value is not None}
    kv, mode = tensors["kv"], _ascend.mode_name(op, options["cache_mode"])
    chip = torch_npu.npu.get_device_name(kv.device)
    shapes = {name: getattr(value, "shape", None) for name, value in (tensors | keywords).items()}
    _ascend.check_write(op, chip, mode, options["is_output_kv"], keywords, shapes)
    return getattr(torch_npu, op)(*tensors.values(), **{**keywords, "cache_mode": mode})


def _write(op: str, positional: tuple[Any, ...], keywords: tuple[Any, ...]) -> Any:
    """Return the vendor's results on an NPU, and (k_rope, c_kv) elsewhere."""
    tensors = dict(zip(_POSITIONAL, positional, strict=True))
    options = dict(zip(_KEYWORDS, keywords, strict=True))
    if on_npu(op, {**tensors, **options}):
        return _forward(op, tensors, options)
    try:
        return lo.kv_rmsnorm_rope_cache(*tensors.values(), **{**options, "is_output_kv": True})
    except (TypeError, ValueError, IndexError) as error:
        message = (
            str(error).replace("kv_rmsnorm_rope_cache", op, 1).replace("c_kv_cache", "ckv_cache")
        )
        raise type(error)(message) from None


def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    k_rope_scale: Tensor | None = None,
    c_kv_scale: Tensor | None = None,
    k_rope_offset: Tensor | None = None,
    c_kv_offset: Tensor | None = None,
    v: Tensor | None = None,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Write both caches as `latentops.kv_rmsnorm_rope_cache` does.

    Return (k_cache, ckv_cache, k_rope, c_kv). On the CPU the last two are always filled; on an NPU,
    only with `is_output_kv`.
    """
    tensors = (kv, gamma, cos, sin, index, k_cache, ckv_cache)
    scales = (k_rope_scale, c_kv_scale, k_rope_offset, c_kv_offset)
    options = (*scales, v, epsilon, cache_mode, is_output_kv)
    *_, k_rope, c_kv = _write("npu_kv_rmsnorm_rope_cache", tensors, options)
    return k_cache, ckv_cache, k_rope, c_kv


def npu_kv_rmsnorm_rope_cache_v2(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    k_rope_scale: Tensor | None = None,
    c_kv_scale: Tensor | None = None,
    k_rope_offset: Tensor | None = None,
    c_kv_offset: Tensor | None = None,
    v: Tensor | None = None,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
    k_cache_dtype: None = None,
    ckv_cache_dtype: None = None,
) -> tuple[Tensor, Tensor]:
    """As `npu_kv_rmsnorm_rope_cache`, but return only (k_rope, c_kv)."""
    op = "npu_kv_rmsnorm_rope_cache_v2"
    for name, dtype in (("k_cache_dtype", k_cache_dtype), ("ckv_cache_dtype", ckv_cache_dtype)):
        if dtype is not None:
            raise ValueError(f"[{op}] {name}: expected None (the tensor's own type), got {dtype}")
    tensors = (kv, gamma, cos, sin, index, k_cache, ckv_cache)
    scales = (k_rope_scale, c_kv_scale, k_rope_offset, c_kv_offset)
    options = (*scales, v, epsilon, cache_mode, is_output_kv)
    k_rope, c_kv = _write(op, tensors, options)
    return k_rope, c_kv
