"""vLLM's rotary embeddings, as our operators take them."""

import functools
from typing import Any

import numpy as np
import torch

from latentops._ops import RopeStyle


class Rotary:
    """A row of vLLM's table has a cosine for each pair of values, and then a sine for each."""

    def __init__(self, module: Any) -> None:
        self.style: RopeStyle = "halves" if module.is_neox_style else "pairs"
        self._table = module.cos_sin_cache.float().numpy()
        self.positions, width = self._table.shape
        pairs = np.arange(width // 2)
        self._cosines = np.tile(pairs, 2) if module.is_neox_style else pairs.repeat(2)
        self._sines = self._cosines + width // 2

    def angles_at(self, positions: torch.Tensor) -> tuple[Any, Any]:
        """Return each value's cosine and sine: arrays [T, Dk] in fp32."""
        rows = self._table[positions.numpy()]
        return rows.take(self._cosines, axis=1), rows.take(self._sines, axis=1)


rotary_of = functools.cache(Rotary)  # vLLM's layers share their module.
