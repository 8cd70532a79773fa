"""Random weights in each format, as a checkpoint would hold them."""

from dataclasses import dataclass
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import latentops as lo

FLOATS = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
GGUF = ("q8_0", "q6_k", "q5_k", "q5_0", "q4_k", "q4_0", "mxfp4")
INTEGERS = (*GGUF, "int4_g32")
FORMATS = (*FLOATS, "fp8_block", *INTEGERS)


@dataclass
class Source:
    format: str
    values: NDArray[Any]
    scales: NDArray[Any] | None = None

    def pack(self) -> lo.PackedWeight:
        if self.scales is not None:
            return lo.PackedWeight.from_scaled(self.values, self.scales, self.format)
        if self.format in GGUF:
            return lo.PackedWeight.from_blocks(self.values, self.format)
        return lo.PackedWeight.pack(self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.scales is None else self.scales.nbytes)


def _matrix(format: str, rows: int, columns: int) -> Source:
    random = np.random.default_rng(0)
    if format in FLOATS:
        normal = random.standard_normal((rows, columns), np.float32)
        return Source(format, (normal / 50).astype(FLOATS[format]))
    if format == "fp8_block":
        # A checkpoint scales the largest of 128 x 128 values, about 4 deviations, to 448.
        scaled = (random.standard_normal((rows, columns), np.float32) * 112).clip(-448, 448)
        codes = scaled.astype(ml_dtypes.float8_e4m3fn)
        return Source(
            format, codes, np.full((-(-rows // 128), -(-columns // 128)), 2e-4, np.float32)
        )
    if format == "int4_g32":
        nibbles = random.integers(0, 256, (rows, columns // 2), np.uint8)
        scales = np.full((rows, columns // 32), 4e-3, ml_dtypes.bfloat16)
        return Source(format, nibbles.view(np.int32), scales)
    width, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.upper()]]
    blocks = random.integers(0, 256, (rows, columns // width, size), np.uint8)
    if format == "mxfp4":
        blocks[..., 0] = 120
    elif format == "q6_k":
        blocks[..., -2:] = np.array([1e-4], np.float16).view(np.uint8)
    else:  # For the K formats these are d and dmin, which about centres their values.
        scales = np.array([2e-4, 2e-3] if width == 256 else [2e-3], np.float16)
        blocks[..., : scales.nbytes] = scales.view(np.uint8)
    if format == "q8_0":  # ik_llama.cpp takes -128 for another value.
        blocks[..., 2:][blocks[..., 2:] == 128] = 0
    return Source(format, blocks.reshape(rows, -1))


def random_source(format: str, rows: int, columns: int, experts: int | None = None) -> Source:
    """Experts are copies of one matrix."""
    one = _matrix(format, rows, columns)
    if experts is None:
        return one
    parts = (one.values, one.scales)
    values, scales = (
        None if part is None else np.broadcast_to(part, (experts, *part.shape)) for part in parts
    )
    assert values is not None
    return Source(format, values, scales)
