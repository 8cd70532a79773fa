"""The typed functions for diffusion models: activations, norms and convolution."""

from typing import Literal

from latentops import _dispatch
from latentops._ops import T, Tensor, pair

Approximation = Literal["none", "tanh"]
Nonlinearity = Literal["relu", "gelu", "gelu_tanh", "silu"]

_add_rms_norm = _dispatch.operator("add_rms_norm")
_conv2d_3x3 = _dispatch.operator("conv2d_3x3")
_gelu = _dispatch.operator("gelu")
_group_norm = _dispatch.operator("group_norm")
_group_norm_silu = _dispatch.operator("group_norm_silu")
_layer_norm = _dispatch.operator("layer_norm")
_layer_norm_gelu = _dispatch.operator("layer_norm_gelu")
_pack_conv2d_3x3 = _dispatch.operator("pack_conv2d_3x3")
_silu = _dispatch.operator("silu")


def gelu(x: T, *, approximate: Approximation = "none", out: T | None = None) -> T:
    """Return x * P(N < x) for a standard normal N, or the approximation of that by tanh."""
    result: T = _gelu(x, approximate, out)
    return result


def silu(x: T, *, out: T | None = None) -> T:
    """Return x * sigmoid(x)."""
    result: T = _silu(x, out)
    return result


def add_rms_norm(
    x: T, residual: Tensor, gamma: Tensor, *, epsilon: float = 1e-5, out: tuple[T, T] | None = None
) -> tuple[T, T]:
    """Return the rms_norm of x + residual, and that sum."""
    results: tuple[T, T] = _add_rms_norm(
        x, residual, gamma, epsilon, *pair("add_rms_norm", out, "out, sum")
    )
    return results


def layer_norm(
    x: T,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    out: T | None = None,
) -> T:
    """Return (x - mean) / sqrt(variance + epsilon) * weight + bias, along the last axis."""
    result: T = _layer_norm(x, weight, bias, epsilon, out)
    return result


def layer_norm_gelu(
    x: T,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    approximate: Approximation = "none",
    out: T | None = None,
) -> T:
    """Return the gelu of `layer_norm`, with no rounding between them."""
    result: T = _layer_norm_gelu(x, weight, bias, epsilon, approximate, out)
    return result


def group_norm(
    x: T,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    out: T | None = None,
) -> T:
    """Normalise each group of channels of each image. `x` is [B, ..., C], with channels last."""
    result: T = _group_norm(x, groups, weight, bias, epsilon, out)
    return result


def group_norm_silu(
    x: T,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    out: T | None = None,
) -> T:
    """Return the silu of `group_norm`, with no rounding between them."""
    result: T = _group_norm_silu(x, groups, weight, bias, epsilon, out)
    return result


def pack_conv2d_3x3(weight: T, *, out: T | None = None) -> T:
    """Transform weights [Cout, Cin, 3, 3] for `conv2d_3x3`, on the instruction set in use.

    The result is four times the size, and saves time only on large images.
    """
    result: T = _pack_conv2d_3x3(weight, out)
    return result


def conv2d_3x3(
    x: T,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding: int = 1,
    out: T | None = None,
    residual: Tensor | None = None,
    nonlinearity: Nonlinearity | None = None,
) -> T:
    """Return nonlinearity(convolution + bias + residual), for channels-last images and stride 1.

    Args:
        x: [B, height, width, Cin].
        weight: [Cout, Cin, 3, 3] as in torch, or what `pack_conv2d_3x3` has made of that.
        bias: [Cout].
        padding: 1 keeps the image's size, and 0 takes 2 from each side's length.
        out: A tensor to fill.
        residual: With the result's shape and type.
        nonlinearity: Applied last, before the one rounding.
    """
    result: T = _conv2d_3x3(x, weight, bias, padding, residual, nonlinearity or "none", out)
    return result
