"""The fused cache writes. Each is one of our operators, argument for argument."""

import itertools
from typing import Any

from mindspore import Tensor, ops

from latentops import _ascend
from latentops.mindspore import _context, _eager, _graph
from latentops.mindspore._context import device, is_compiling, is_on_ascend

_WRITE = "kv_rmsnorm_rope_cache"


@ops.constexpr(reuse_result=False, check=False)  # type: ignore[untyped-decorator]
def _prepare_vendor(
    mode: int, is_output_kv: bool, present: list[bool], in_graph: bool, *shapes: Any
) -> Any:
    given = list(itertools.compress(_ascend.SCALES, present))
    named = dict(zip(("kv", "cos", "sin"), shapes, strict=True))
    mode_name = _ascend.mode_name(_WRITE, mode)
    _ascend.check_write(_WRITE, _context.chip(), mode_name, is_output_kv, given, named, in_graph)
    return _context.vendor(_WRITE)


@ops.constexpr(reuse_result=False)  # type: ignore[untyped-decorator]
def _check_one_cache(has_first_name: bool, has_second_name: bool) -> None:
    if has_first_name == has_second_name:
        got = "both" if has_first_name else "neither"
        raise TypeError(f"[{_WRITE}] c_kv_cache or ckv_cache: expected one of them, got {got}")


def kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    c_kv_cache: Tensor | None = None,
    k_rope_scale: Tensor | None = None,
    c_kv_scale: Tensor | None = None,
    k_rope_offset: Tensor | None = None,
    c_kv_offset: Tensor | None = None,
    epsilon: float = 1e-5,
    cache_mode: int = 0,
    is_output_kv: bool = False,
    *,
    ckv_cache: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Write both caches as `latentops.kv_rmsnorm_rope_cache` does, and return (k_rope, c_kv).

    On the CPU the results are always filled; on Ascend, only with `is_output_kv`. The vendor calls
    the second cache both `c_kv_cache` and `ckv_cache`: give one of them.
    """
    _check_one_cache(c_kv_cache is not None, ckv_cache is not None)
    if c_kv_cache is None:
        c_kv_cache = ckv_cache
    inputs = (kv, gamma, cos, sin, index)
    scales = (k_rope_scale, c_kv_scale, k_rope_offset, c_kv_offset)
    if is_on_ascend(_WRITE):
        present = [scale is not None for scale in scales]
        shapes = (kv.shape, cos.shape, sin.shape)
        vendor = _prepare_vendor(cache_mode, is_output_kv, present, is_compiling(), *shapes)
        write = vendor.module.kv_rmsnorm_rope_cache
        k_rope, c_kv = write(
            *inputs, k_cache, c_kv_cache, *scales, epsilon, cache_mode, is_output_kv
        )
        return k_rope, c_kv
    options = (epsilon, cache_mode, True, None, "pairs_to_halves")
    values = (*inputs, k_cache, c_kv_cache, *scales, *options)
    if is_compiling():
        node, recipe = _graph.node_for(_WRITE, values)
        k_rope, c_kv, _ = _graph.write(node, recipe, k_cache, c_kv_cache, inputs + scales)
    else:
        k_rope, c_kv = _eager.run(_WRITE, values)
    return k_rope, c_kv


def norm_rope_reshape(
    x: Tensor,
    gamma: Tensor,
    key_rope: Tensor,
    cos: Tensor,
    sin: Tensor,
    slot_mapping: Tensor,
    key_cache: Tensor,
    *,
    epsilon: float = 1e-5,
    rotary_coeff: int = 2,
    precision_mode: int = 0,
) -> Tensor:
    """Write `key_cache` as `latentops.norm_rope_reshape` does, and return it. CPU only."""
    device("norm_rope_reshape", ("CPU",))
    inputs = (x, gamma, key_rope, cos, sin, slot_mapping)
    values = (*inputs, key_cache, epsilon, rotary_coeff, precision_mode)
    if is_compiling():
        node, recipe = _graph.node_for("norm_rope_reshape", values)
        _graph.write(node, recipe, key_cache, None, inputs)
    else:
        _eager.run("norm_rope_reshape", values)
    return key_cache
