"""The demo's second part: attention for a decode step, straight from the cache."""

from typing import Any

import numpy as np

import latentops as lo
from latentops import _reference
from latentops._reference import Array

BATCH, CONTEXT, HEADS, PAGE_SIZE, LATENT, ROTARY = 4, 4096, 16, 128, 512, 64
SCALE = (LATENT + ROTARY) ** -0.5
TOLERANCE = 1e-3


class Decode:
    """Sequences whose pages lie anywhere in a cache, and one new fp16 query for each."""

    def __init__(self, format: Any) -> None:
        random, pages = np.random.default_rng(0), BATCH * CONTEXT // PAGE_SIZE
        self.cache = lo.LatentCache.allocate(pages, PAGE_SIZE, format=format)
        self.block_table = random.permutation(pages).reshape(BATCH, -1)
        slots = (self.block_table[..., None] * PAGE_SIZE + np.arange(PAGE_SIZE)).reshape(-1)
        kv = random.standard_normal((len(slots), LATENT + ROTARY), np.float32)
        lo.cache_write(self.cache, kv, np.ones(LATENT, np.float32), None, None, slots)
        self.q = random.standard_normal((BATCH, HEADS, LATENT + ROTARY)).astype(np.float16)
        # NumPy has no fast fp16, so it gets the rows gathered and widened beforehand.
        self.rows = np.hstack(lo.cache_read(self.cache, slots)).reshape(BATCH, CONTEXT, -1)

    def with_latentops(self) -> Array:
        q_latent, q_rope = self.q[..., :LATENT], self.q[..., LATENT:]
        lengths = np.full(BATCH, CONTEXT)
        return lo.mla_attention(
            q_latent, q_rope, self.cache, self.block_table, lengths, scale=SCALE
        )[0]

    def with_numpy(self, dtype: type = np.float32) -> Array:
        return _reference.mla_attention(self.q.astype(dtype), self.rows, LATENT, SCALE)

    def error(self) -> float:
        """Return the relative L2 error against float64."""
        exact = self.with_numpy(np.float64)
        return float(np.linalg.norm(self.with_latentops() - exact) / np.linalg.norm(exact))
