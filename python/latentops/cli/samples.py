"""Inputs for `latentops selftest`, and the unit of its errors."""

import numpy as np

from latentops._reference import Array

PRECISION = {"float16": 11, "bfloat16": 8}  # bits


def sample(random: np.random.Generator, *shape: int) -> Array:
    """Values from -2 to 2 that fp16 and bf16 both hold exactly."""
    return random.integers(-128, 129, shape) / 64


def step(size: Array, dtype: str) -> Array:
    """The distance between neighbouring values of this size."""
    if dtype == "int8":
        return np.ones_like(size)
    distance: Array = np.ldexp(1.0, np.frexp(np.maximum(size, 2.0**-14))[1] - PRECISION[dtype])
    return distance
