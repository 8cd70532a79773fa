"""The demo's third part: one token through a quantised layer, beside the memory's bandwidth."""

import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import latentops as lo
from latentops._reference import Array

ROWS, COLUMNS = 10944, 2048  # DeepSeek-V2-Lite's dense layer
# A model's layers push each other out of the CPU's caches. So do this many bytes of copies.
ALL_BYTES = 2**28
TOLERANCE = 1e-2


class Layer:
    """The weights in fp32, as NumPy multiplies them."""

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self.x = random.standard_normal(COLUMNS, np.float32)
        self.weight = random.standard_normal((ROWS, COLUMNS), np.float32)
        self._copies = np.tile(self.weight, (ALL_BYTES // self.weight.nbytes + 1, 1, 1))
        self._turns = itertools.cycle(self._copies)
        self.bytes_to_scan = self._copies.nbytes

    def with_numpy(self) -> None:
        next(self._turns) @ self.x

    def scan(self) -> None:
        """Read all the copies on as many threads as we use, with next to no arithmetic."""
        shares = np.array_split(self._copies.reshape(-1).view(np.uint32), lo.get_num_threads())
        with ThreadPoolExecutor(len(shares)) as pool:
            list(pool.map(np.max, shares))


class Copies:
    """The same weights, packed."""

    def __init__(self, layer: Layer, format: str) -> None:
        self._x, self._first = layer.x, lo.PackedWeight.pack(layer.weight, format)
        self.nbytes = self._first.nbytes
        saved = pickle.dumps(self._first)
        self._turns = itertools.cycle(
            [pickle.loads(saved) for _ in range(ALL_BYTES // self.nbytes)]
        )

    def with_latentops(self) -> Array:
        return lo.linear(self._x, next(self._turns))

    def error(self) -> float:
        """Return the relative L2 error against float64 on the packed values."""
        exact = self._first.unpack() @ self._x.astype(np.float64)
        return float(np.linalg.norm(self.with_latentops() - exact) / np.linalg.norm(exact))
