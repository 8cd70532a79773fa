"""The typed functions. Each hands its arguments, in the schema's order, to the native checks."""

from typing import Any, Literal, Protocol, TypeVar

from latentops import _dispatch


class Tensor(Protocol):
    """A NumPy array, a torch tensor or any other DLPack producer."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


T = TypeVar("T", bound=Tensor)
RopeStyle = Literal["pairs_to_halves", "halves", "pairs"]

_kv_rmsnorm_rope_cache = _dispatch.operator("kv_rmsnorm_rope_cache")
_norm_rope_reshape = _dispatch.operator("norm_rope_reshape")
_rms_norm = _dispatch.operator("rms_norm")
_rope = _dispatch.operator("rope")
_sigmoid = _dispatch.operator("sigmoid")
_sigmoid_backward = _dispatch.operator("sigmoid_backward")


def pair(op: str, out: Any, names: str) -> tuple[Any, Any]:
    """Return the two entries of an `out` argument."""
    if out is None:
        return None, None
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        got = f"{len(out)} entries" if isinstance(out, (tuple, list)) else type(out).__name__
        raise TypeError(f"[{op}] out: expected a pair ({names}), got {got}")
    return out[0], out[1]


def kv_rmsnorm_rope_cache(
    kv: T,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    c_kv_cache: Tensor,
    k_rope_scale: Tensor | None = None,
    c_kv_scale: Tensor | None = None,
    k_rope_offset: Tensor | None = None,
    c_kv_offset: Tensor | None = None,
    epsilon: float = 1e-5,
    cache_mode: str | int = "Norm",
    is_output_kv: bool = False,
    *,
    v: Tensor | None = None,
    rope: RopeStyle = "pairs_to_halves",
    out: tuple[T | None, T | None] | None = None,
) -> tuple[T, T] | tuple[None, None]:
    """Normalise each token's latent, rotate its key, and store both in their caches.

    Args:
        kv: [B, N, S, Dv + Dk] in fp16, bf16 or fp32: the latent, then the key.
        gamma: [Dv], the norm's weights.
        cos: [B or 1, N or 1, S or 1, Dk], indexed by output position.
        sin: As `cos`.
        index: Where each token goes; see `cache_mode`. A negative entry skips the write, and
            on a CPU the last of several tokens with one slot wins.
        k_cache: Takes the rotated keys, in place. Of kv's type, or int8 or fp8 with a scale.
        c_kv_cache: Takes the normalised latents, likewise.
        k_rope_scale: An 8-bit `k_cache` stores value * scale + offset. 1, D or N * D in fp32.
        c_kv_scale: The same for `c_kv_cache`.
        k_rope_offset: The offset for `k_cache`; 0 if left out.
        c_kv_offset: The offset for `c_kv_cache`.
        epsilon: Added to the mean square.
        cache_mode: "Norm" (0) has caches [B, N, L, D], and a row for each token. The others have
            caches [pages, P, N, D]: "PA" (1), "PA_BNSD" (2) and "PA_NZ" (3) take a slot for each
            token; "PA_BLK_BNSD" (4) and "PA_BLK_NZ" (5), one for each P tokens of a sequence.
        is_output_kv: Also return every token's two rows, unquantised.
        v: [B, N, S, Dvalue]. With it, all of `kv` is normalised, its first Dk values are then
            rotated, and that row goes to `k_cache`; `v` goes to `c_kv_cache`.
        rope: Where the rotary pairs are read and written; see `latentops.rope`.
        out: Tensors to hold the results, with `is_output_kv`.

    Returns:
        (k_rope, c_kv), or (None, None) without `is_output_kv`.

    Raises:
        TypeError, ValueError, IndexError: For bad arguments, before anything is written.
    """
    k_rope, c_kv = (
        (None, None) if out is None else pair("kv_rmsnorm_rope_cache", out, "k_rope, c_kv")
    )
    results: tuple[T, T] | tuple[None, None] = _kv_rmsnorm_rope_cache(
        kv,
        gamma,
        cos,
        sin,
        index,
        k_cache,
        c_kv_cache,
        k_rope_scale,
        c_kv_scale,
        k_rope_offset,
        c_kv_offset,
        epsilon,
        cache_mode,
        is_output_kv,
        v,
        rope,
        k_rope,
        c_kv,
    )
    return results


def norm_rope_reshape(
    x: Tensor,
    gamma: Tensor,
    key_rope: Tensor,
    cos: Tensor,
    sin: Tensor,
    slot_mapping: Tensor,
    key_cache: T,
    *,
    epsilon: float = 1e-5,
    rotary_coeff: int = 2,
    precision_mode: int = 0,
) -> T:
    """Store each token's normalised `x`, then its rotated `key_rope`, as one row of `key_cache`.

    Args:
        x: [T, 1, Dv] in fp16, bf16 or fp32.
        gamma: [Dv], the norm's weights.
        key_rope: [T, Dk].
        cos: [T, Dk].
        sin: [T, Dk].
        slot_mapping: [T]. A negative entry skips the write.
        key_cache: [pages, P, 1, Dv + Dk], written in place.
        epsilon: Added to the mean square.
        rotary_coeff: The key is cut into rotary_coeff / 2 groups, each rotated as "halves".
        precision_mode: Must be 0.

    Returns:
        `key_cache` itself.
    """
    _norm_rope_reshape(
        x, gamma, key_rope, cos, sin, slot_mapping, key_cache, epsilon, rotary_coeff, precision_mode
    )
    return key_cache


def rms_norm(x: T, gamma: Tensor, *, epsilon: float = 1e-5, out: T | None = None) -> T:
    """Return x / sqrt(mean(x * x) + epsilon) * gamma, along the last axis."""
    result: T = _rms_norm(x, gamma, epsilon, out)
    return result


def rope(
    x: T,
    cos: Tensor,
    sin: Tensor,
    *,
    rope: RopeStyle = "pairs_to_halves",
    inverse: bool = False,
    positions: Tensor | None = None,
    out: T | None = None,
) -> T:
    """Return `x` rotated along its last axis. `cos` and `sin` broadcast against it.

    With h half of the width, pair i is read and written at:

        "pairs_to_halves"    (2i, 2i + 1) to (i, h + i)
        "halves"             (i, h + i)
        "pairs"              (2i, 2i + 1)

    A pair (a, b) written to (p, q) gives a * cos[p] - b * sin[p] and b * cos[q] + a * sin[q].
    `inverse` applies the transpose of that, which undoes a rotation by the same angles.

    With `positions`, `cos` and `sin` are whole tables [rows, D], as `Rotary.tables` makes them.
    Its axes are x's first ones, and any may be 1: [T] for x [T, H, D], or [B, 1, S] for
    [B, H, S, D]. A position outside the tables is an IndexError.
    """
    result: T = _rope(x, cos, sin, rope, inverse, positions, out)
    return result


def sigmoid(x: T, *, out: T | None = None) -> T:
    """Return 1 / (1 + exp(-x))."""
    result: T = _sigmoid(x, out)
    return result


def sigmoid_backward(grad: T, y: Tensor, *, out: T | None = None) -> T:
    """Return grad * y * (1 - y), which is the gradient of x if y is its sigmoid."""
    result: T = _sigmoid_backward(grad, y, out)
    return result
