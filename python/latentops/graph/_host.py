"""What rewritten graphs call. An offer is named after the operator that may claim it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_NONLINEARITIES: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}


def is_ours(target: Any) -> bool:
    return getattr(target, "__module__", None) == __name__


def pin(x: Tensor, strides: Sequence[int], copies: bool) -> Tensor:
    """Return x with the strides that it had in the original model."""
    if not copies and x.stride() == tuple(strides) and x.storage_offset() == 0:
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def wrap_index(index: Tensor, size: int) -> Tensor:
    """Count negative entries from the end, as torch does. One out of range becomes very large."""
    index = torch.where(index < 0, index + size, index).long()
    return torch.where((index < 0) | (index >= size), 1 << 40, index)


def write_rows(cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    """`cache` is [pages, P, D]."""
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows.to(cache.dtype)


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, options: Sequence[Any]) -> Tensor:
    """On channels-last images. `options` are the stride, padding, dilation and groups."""
    x = x.contiguous().permute(0, 3, 1, 2)
    bias = None if bias is None else bias.to(x.dtype)
    return functional.conv2d(x, weight, bias, *options).permute(0, 2, 3, 1)


def _finished(sums: Tensor, residual: Tensor | None, nonlinearity: str) -> Tensor:
    return _NONLINEARITIES[nonlinearity](sums if residual is None else sums + residual)


def conv2d_3x3(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: int,
    residual: Tensor | None = None,
    nonlinearity: str = "none",
) -> Tensor:
    sums = conv2d(x, weight, bias, ([1, 1], [padding, padding], [1, 1], 1))
    return _finished(sums, residual, nonlinearity)


def linear(
    x: Tensor,
    weight: Tensor,
    weight_format: str,
    weight_rows: int,
    weight_columns: int,
    bias: Tensor | None,
    activations: str,
    residual: Tensor | None = None,
    nonlinearity: str = "none",
) -> Tensor:
    """torch cannot read packed weights, so those are ours in any case."""
    if weight_format == "plain":
        sums = functional.linear(x, weight, None if bias is None else bias.to(x.dtype))
    else:
        sums = torch.ops.latentops.linear(
            x, weight, weight_format, weight_rows, weight_columns, bias, activations
        )
    return _finished(sums, residual, nonlinearity)


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, causal: bool, mask: Tensor | None
) -> Tensor:
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    ).transpose(1, 2)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weight, bias, epsilon)


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> Tensor:
    return functional.group_norm(x.movedim(-1, 1), groups, weight, bias, epsilon).movedim(1, -1)


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], gamma.float(), epsilon).to(x.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor, rope: str) -> Tensor:
    a, b = x.chunk(2, -1) if rope == "halves" else (x[..., ::2], x[..., 1::2])
    if rope == "pairs":
        return (x * cos + torch.stack((-b, a), -1).flatten(-2) * sin).to(x.dtype)
    return (torch.cat((a, b), -1) * cos + torch.cat((-b, a), -1) * sin).to(x.dtype)


def gelu(x: Tensor, approximate: str) -> Tensor:
    return functional.gelu(x, approximate=approximate)


def silu(x: Tensor) -> Tensor:
    return functional.silu(x)


OFFERS = (attention, conv2d_3x3, gelu, group_norm, layer_norm, linear, rms_norm, rope, silu)
