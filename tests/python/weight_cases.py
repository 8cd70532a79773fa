"""Weights in every format, with their values from decoders that share nothing with ours."""

from dataclasses import dataclass

import gguf
import ml_dtypes
import numpy as np

import latentops as lo

TYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
GGUF = ["q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k", "mxfp4"]
SCALED = ["mxfp4 scaled", "int4_g32 bf16", "int4_g32 fp16", "int4_g32 fp32", "fp8_block"]
SOURCES = [*TYPES, *GGUF, *SCALED]
WITH_CODES = [*GGUF, *SCALED[:-1]]
# Relative L2 errors, from docs/weights.md.
EXACT_ERRORS = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 5e-3}
INT8_ERROR = 1e-2
# Where a GGUF block has its fp16 scales.
_HALVES_AT = {"q4_k": [0, 2], "q5_k": [0, 2], "q6_k": [208], "mxfp4": []}


@dataclass
class Weight:
    packed: lo.PackedWeight
    values: np.ndarray  # fp32
    source_bytes: int


def step_of(source):
    """What must divide K."""
    return 256 if source.endswith("_k") else 32 if source in WITH_CODES else 1


def gguf_type(source):
    return gguf.GGMLQuantizationType[source.upper()]


def random_blocks(random, source, shape):
    """uint8 [..., blocks of a row, bytes of a block], with any codes and modest scales."""
    values, size = gguf.GGML_QUANT_SIZES[gguf_type(source)]
    blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // values, size), np.uint8)
    for at in _HALVES_AT.get(source, [0]):
        unit = 2e-4 if values == 256 or source == "q8_0" else 1e-2
        scales = random.uniform(-unit, unit, (*blocks.shape[:-1], 1)).astype(np.float16)
        blocks[..., at : at + 2] = scales.view(np.uint8)
    if source == "mxfp4":
        blocks[..., 0] = random.integers(119, 123, blocks.shape[:-1])
    return blocks


def from_gguf(source, blocks):
    rows = blocks.reshape(*blocks.shape[:-2], -1)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(rows, gguf_type(source))
    return Weight(lo.PackedWeight.from_blocks(rows, source), values, rows.nbytes)


def from_scaled(format, codes, scales):
    if format == "fp8_block":
        spread = scales.repeat(128, -1).repeat(128, -2)[..., : codes.shape[-2], : codes.shape[-1]]
        values = codes.astype(np.float32) * spread.astype(np.float32)
    else:
        both = codes.view(np.uint8)
        nibbles = np.stack([both & 15, both >> 4], -1).reshape(*both.shape[:-1], -1)
        if format == "mxfp4":
            numbers = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
            values = np.r_[numbers, -numbers][nibbles] * 2.0 ** (scales.repeat(32, -1) - 127.0)
        else:
            values = (nibbles - 8.0) * scales.repeat(32, -1).astype(np.float64)
    packed = lo.PackedWeight.from_scaled(codes, scales, format)
    return Weight(packed, values.astype(np.float32), codes.nbytes + scales.nbytes)


def random_weight(random, source, shape):
    *outer, rows, columns = shape
    if source in TYPES:
        values = random.normal(0, 0.05, shape).astype(TYPES[source])
        return Weight(lo.PackedWeight.pack(values), values.astype(np.float32), values.nbytes)
    if source in GGUF:
        return from_gguf(source, random_blocks(random, source, shape))
    if source == "fp8_block":
        codes = random.normal(0, 50, shape).astype(ml_dtypes.float8_e4m3fn)
        scales = random.uniform(2e-4, 2e-3, (*outer, -(-rows // 128), -(-columns // 128)))
        return from_scaled(source, codes, scales.astype(np.float32))
    format, kind = source.split()
    codes = random.integers(0, 256, (*outer, rows, columns // 2), np.uint8)
    groups = (*outer, rows, columns // 32)
    if format == "mxfp4":
        return from_scaled(format, codes, random.integers(119, 123, groups, np.uint8))
    scales = random.uniform(-0.01, 0.01, groups).astype(TYPES[kind])
    return from_scaled(format, codes.view(np.int32), scales)


def rounded(x):
    """x as activations="int8" takes it, in float64."""
    padded = np.pad(x.astype(np.float32), [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 32)])
    blocks = padded.reshape(*x.shape[:-1], -1, 32)
    largest = np.abs(blocks).max(-1, keepdims=True)
    codes = np.rint(blocks * (np.float32(127) / np.where(largest == 0, np.float32(1), largest)))
    return (codes * (largest.astype(np.float64) / 127)).reshape(padded.shape)[..., : x.shape[-1]]


def error_of(got, expected):
    """The relative L2 error."""
    assert got.shape == expected.shape
    return np.linalg.norm(got.astype(np.float64) - expected) / np.linalg.norm(expected)


def same_bits(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and a.tobytes() == b.tobytes()
