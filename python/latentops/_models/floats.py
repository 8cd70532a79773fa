"""torch's float types, and whose products are the faster in each."""

import functools
from typing import Literal

import torch

FLOAT_FORMATS: dict[torch.dtype, Literal["fp32", "fp16", "bf16"]] = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}
FLOAT_TYPES: dict[str, torch.dtype] = {name: dtype for dtype, name in FLOAT_FORMATS.items()}
HALF_TYPES = torch.bfloat16, torch.float16
# With more, and a CPU that has arithmetic for the type, torch's products are as fast as ours.
_MOST_TOKENS_BESIDE_ONEDNN = 64
# With so few, memory bounds a product. Ours then reads fp32 weights up to twice as fast as torch's.
_MOST_TOKENS_IN_FP32 = 8


@functools.cache
def _has_onednn(dtype: torch.dtype) -> bool:
    """Without oneDNN's help, torch's 16-bit products take about nine times as long as fp32's."""
    is_helped = getattr(torch.ops.mkldnn, f"_is_mkldnn_{FLOAT_FORMATS[dtype]}_supported", None)
    return is_helped is not None and bool(is_helped())


def is_ours_faster(x: torch.Tensor) -> bool:
    """For a product with a weight of x's type that is not packed."""
    if x.dtype == torch.float32:
        return x.numel() <= _MOST_TOKENS_IN_FP32 * x.shape[-1]
    is_few = x.numel() <= _MOST_TOKENS_BESIDE_ONEDNN * x.shape[-1]
    return x.dtype in HALF_TYPES and (is_few or not _has_onednn(x.dtype))
