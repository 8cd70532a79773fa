"""Matrix products with the input axis of the weight first, and what prepares their operands."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from latentops.torch_npu._checks import FLOATS, one_of, refuse, tensor
from latentops.torch_npu._operator import operator

_COLUMNS = 512  # of an int8 weight that are widened at a time
_ND, _FRACTAL_NZ = 2, 29  # the vendor's numbers for formats of memory


def to_int8(values: Tensor) -> Tensor:
    return values.nan_to_num().round().clamp(-128, 127).to(torch.int8)


def quantised(x: Tensor, smooth: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return x * smooth in int8, and scales [..., 1] that take each row's largest value to 127."""
    x = x.float() if smooth is None else x.float() * smooth.flatten()
    scales = x.abs().amax(-1, keepdim=True) / 127
    return to_int8(x / scales), scales


def product(x: Tensor, weight: Tensor, of_rows: Tensor | None, of_columns: Tensor | None) -> Tensor:
    """Return x [T, K] times weight [K, N] in fp32. int8 operands come with their scales."""
    if of_rows is None or of_columns is None:
        return (x @ weight).float()
    x = x.float()
    sums = torch.cat([x @ columns.float() for columns in weight.split(_COLUMNS, 1)], 1)
    return sums * of_rows.reshape(-1, 1) * of_columns.flatten()


def _permutation(name: str, given: Sequence[int] | None, *allowed: list[int]) -> list[int]:
    """The first that is allowed is the default."""
    order = allowed[0] if given is None else list(given)
    one_of(name, order, allowed)
    return order


@operator(unsupported=("bias", "scale"), is_traced=True)
def npu_transpose_batchmatmul(
    input: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    perm_x1: Sequence[int] | None = None,
    perm_x2: Sequence[int] | None = None,
    perm_y: Sequence[int] | None = None,
    batch_split_factor: int | None = 1,
) -> Tensor:
    """Return [M, B, N], from `input` permuted to [B, M, K] and `weight` to [B, K, N].

    With a `batch_split_factor` f above 1, the result is [f, M, B * N / f].
    """
    _permutation("perm_y", perm_y, [1, 0, 2])
    x = tensor("input", input, "BMK", FLOATS)
    x = x.permute(_permutation("perm_x1", perm_x1, [0, 1, 2], [1, 0, 2]))
    order = _permutation("perm_x2", perm_x2, [0, 1, 2], [0, 2, 1])
    shape: list[int | str] = [x.shape[0], x.shape[2], "N"]
    weight = tensor("weight", weight, [shape[axis] for axis in order], [x.dtype]).permute(order)
    parts = 1 if batch_split_factor is None else batch_split_factor
    if parts < 1 or len(x) % parts:
        refuse("batch_split_factor", f"a divisor of the batch, {len(x)}", parts)
    y = torch.bmm(x, weight).transpose(0, 1)
    if parts > 1:
        y = y.unflatten(1, (parts, len(x) // parts)).flatten(2).transpose(0, 1)
    return y.contiguous()


@operator(unsupported=("group_index", "quant_mode", "dst_type_max"), is_traced=True)
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: torch.dtype | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Return `input` [..., D] times `smooth_scales` [D] in int8, and each row's fp32 scale."""
    one_of("dst_type", dst_type, (None, torch.int8))
    if tensor("input", input, dtypes=FLOATS).ndim == 0 or input.shape[-1] == 0:
        refuse("input", "rows of one value or more", input)
    if smooth_scales is not None:
        tensor("smooth_scales", smooth_scales, input.shape[-1:], FLOATS)
    values, scales = quantised(input, smooth_scales)
    return values.contiguous(), scales.squeeze(-1).contiguous()


@operator(unsupported=("customize_dtype", "input_dtype"), is_traced=True)
def npu_format_cast(
    self: Tensor, acl_format: Any, *, customize_dtype: Any = None, input_dtype: Any = None
) -> Tensor:
    """Return the tensor, contiguous. A format changes no shape or value, and the CPU has none."""
    one_of("acl_format", acl_format, (_ND, _FRACTAL_NZ))
    return tensor("self", self).contiguous()
