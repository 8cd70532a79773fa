"""All of an MLA layer that lies before and after `mla_attention`. See docs/mla-layer.md."""

from typing import Any

from latentops import _dispatch
from latentops._cache import LatentCache, fields_of
from latentops._ops import RopeStyle, T, Tensor, pair
from latentops._results import short_name
from latentops._weights import Activations, FloatType, Weight, operands_of

_mla_prolog = _dispatch.operator("mla_prolog")
_mla_epilog = _dispatch.operator("mla_epilog")

_NO_WEIGHT = None, "fp32", 0, 0


def query_type(cache: LatentCache, x_type: str) -> Any:
    """A float cache takes queries of its own type. Any other takes all, so never gets fp16."""
    if cache.format in ("fp32", "fp16", "bf16"):
        return cache.format
    return "bf16" if x_type == "bf16" else "fp32"


def _type_of(x: Any) -> str:
    """The operator refuses an x that has no float type."""
    name = short_name(getattr(x, "dtype", None))
    return name if name in ("fp16", "bf16") else "fp32"


def mla_prolog(
    x: T,
    cache: LatentCache,
    slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    q_a: Weight | None = None,
    q_gamma: Tensor | None = None,
    q_b: Weight,
    kv_a: Weight,
    kv_gamma: Tensor,
    kv_b: Weight,
    heads: int,
    q_epsilon: float = 1e-5,
    kv_epsilon: float = 1e-5,
    rope: RopeStyle = "pairs_to_halves",
    activations: Activations = "auto",
    dtype: FloatType | None = None,
    out: tuple[T, T] | None = None,
) -> tuple[T, T]:
    """Store each token's row in the cache, and return its absorbed queries for `mla_attention`.

    Args:
        x: [T, D], the hidden states after the layer's first norm.
        cache: Written in place, as by `cache_write`.
        slots: [T]. A negative entry skips the write.
        cos: [T, Dk], in fp32 or in the type that x and the results share.
        sin: As `cos`.
        q_a: [Dq, D]. A model that has only `q_proj` leaves it out, and gives that as `q_b`.
        q_gamma: [Dq], the weights of the norm after `q_a`.
        q_b: [H * (Dn + Dk), Dq]. A head's last Dk values are rotated.
        kv_a: [Dv + Dk, D].
        kv_gamma: [Dv], the weights of the latent's norm.
        kv_b: [H * (Dn + Dh), Dv], as in a checkpoint; or [H, Dv, Dn], as GGUF's `attn_k_b`.
        heads: H.
        q_epsilon: Added to the mean square in the norm after `q_a`.
        kv_epsilon: The same in the latent's norm.
        rope: Where the rotary pairs are read and written; see `latentops.rope`.
        activations: As for `linear`. The product with a whole `kv_b` is always "exact".
        dtype: The results' type. By default, the one that `mla_attention` takes with this cache.
        out: Two tensors to fill.

    Returns:
        (q_latent [T, H, Dv], q_rope [T, H, Dk]).
    """
    fields = fields_of("mla_prolog", "cache", cache)
    results: tuple[T, T] = _mla_prolog(
        x,
        *fields,
        slots,
        cos,
        sin,
        *(_NO_WEIGHT if q_a is None else operands_of("mla_prolog", "q_a", q_a, x)),
        q_gamma,
        *operands_of("mla_prolog", "q_b", q_b, x),
        *operands_of("mla_prolog", "kv_a", kv_a, x),
        kv_gamma,
        *operands_of("mla_prolog", "kv_b", kv_b, x),
        heads,
        len(kv_b.shape) == 3,
        q_epsilon,
        kv_epsilon,
        rope,
        activations,
        query_type(cache, _type_of(x)) if dtype is None else dtype,
        *pair("mla_prolog", out, "q_latent, q_rope"),
    )
    return results


def mla_epilog(
    x: T,
    kv_b: Weight,
    o: Weight,
    *,
    activations: Activations = "auto",
    dtype: FloatType | None = None,
    out: T | None = None,
) -> T:
    """Return the layer's attention output [T, D], from what `mla_attention` returned.

    Args:
        x: [T, H, Dv].
        kv_b: [H * (Dn + Dh), Dv], as in a checkpoint; or [H, Dh, Dv], as GGUF's `attn_v_b`.
        o: [D, H * Dh].
        activations: As for `linear`, in both products.
        dtype: The result's type, by default x's.
        out: A tensor to fill.
    """
    values, output = (
        operands_of("mla_epilog", "kv_b", kv_b, x),
        operands_of("mla_epilog", "o", o, x),
    )
    result: T = _mla_epilog(
        x, *values, *output, activations, _type_of(x) if dtype is None else dtype, out
    )
    return result
