"""The operators' definitions in plain NumPy. Each computes in the type of its arguments."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def rms_norm(x: Array, gamma: Array, epsilon: float = 1e-5) -> Array:
    mean_square = np.square(x).sum(-1, keepdims=True) / max(1, x.shape[-1])
    normalised: Array = x / np.sqrt(mean_square + epsilon) * gamma
    return normalised


def rope_terms(x: Array, cos: Array, sin: Array, style: str) -> tuple[Array, Array]:
    """Return the two products whose sum is the rotation."""
    a, b = np.split(x, 2, -1) if style == "halves" else (x[..., 0::2], x[..., 1::2])
    if style == "pairs":
        return x * cos, np.stack([-b, a], -1).reshape(x.shape) * sin
    return np.concatenate([a, b], -1) * cos, np.concatenate([-b, a], -1) * sin


def rope(x: Array, cos: Array, sin: Array, style: str = "pairs_to_halves") -> Array:
    rotated: Array = np.add(*rope_terms(x, cos, sin, style))
    return rotated
