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


def rope_with_sizes(x: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
    """Return the values, and their sizes: one that cancels is judged against its larger term."""
    kept, turned = rope_terms(x, cos, sin, "pairs_to_halves")
    return kept + turned, np.max(np.abs([kept, turned, kept + turned]), 0)


def scatter(cache: Array, rows: Array, index: Array, mode: str, chunk: int) -> None:
    """Put rows [B, N, S, D] where `cache_mode` says. In NZ, `chunk` values lie together."""
    batches, heads, length, width = rows.shape
    index, page_size = index.reshape(batches, -1), cache.shape[1]
    for b, s in np.ndindex(batches, length):
        entry = index[b, s // page_size if "BLK" in mode else s]
        if entry < 0:
            continue
        if mode == "Norm":
            cache[b, :, entry] = rows[b, :, s]
            continue
        page, row = cache[entry // page_size], (s if "BLK" in mode else entry) % page_size
        if "NZ" in mode:
            chunks = page.reshape(heads, width // chunk, page_size, chunk)
            chunks[:, :, row] = rows[b, :, s].reshape(heads, -1, chunk)
        else:
            page[row] = rows[b, :, s]


def mla_attention(queries: Array, rows: Array, latent_dim: int, scale: float) -> Array:
    """Attend from queries [..., H, Dv + Dk] over all of rows [..., N, Dv + Dk]."""
    scores = scale * queries @ rows.swapaxes(-1, -2)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    attended: Array = weights @ rows[..., :latent_dim] / weights.sum(-1, keepdims=True)
    return attended
