"""Gathers this rank's share of a weight from vLLM's loader, and packs it as soon as it is whole.

vLLM would load every float tensor first. Packing on the way needs memory for the packed model and
about one layer more, so a model that fits only when quantised can be quantised at load.
"""

from typing import Any, NamedTuple, NoReturn

import torch

from latentops._models.scaled import FP8_BLOCK, Scaled
from latentops._models.stored import InMemory, Stored, Weight

# How a checkpoint's names for a matrix end. Which of them arrive shows the matrix's format.
VALUES, SCALES = ("weight", "weight_packed"), ("weight_scale_inv", "weight_scale")
UNUSED = "weight_shape", "input_scale"  # Activations stay in floats, or take their own scales.
# The format of each type of codes, and how many values one element holds.
_CODES = {
    torch.float8_e4m3fn: ("fp8_block", 1),
    torch.int32: ("int4_g32", 8),
    torch.uint8: ("mxfp4", 2),
}


class Cut(NamedTuple):
    """Tensor parallelism cuts a matrix along `axis` into equal shares, and this is `rank`'s."""

    axis: int
    rank: int
    ranks: int

    def of(self, matrix: torch.Tensor) -> torch.Tensor:
        size = matrix.shape[self.axis] // self.ranks
        return matrix.narrow(self.axis, self.rank * size, size)


class _Held(NamedTuple):
    name: str
    tensor: torch.Tensor

    def __str__(self) -> str:
        return self.name

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def read(self, matrix: int = 0, rows: slice = slice(None)) -> Any:
        return torch.atleast_2d(self.tensor)[rows]


class Shards:
    """The parts of one weight: a gate and an up, say, or those of every expert.

    Args:
        name: For errors.
        rows: This rank's rows of each part, in the order in which they lie in the weight.
        shape: Of this rank's weight.
        cut: Which share of each part is this rank's.
        dtype: What float parts become, or None to keep the checkpoint's type.
    """

    def __init__(
        self,
        name: str,
        rows: dict[str, int],
        shape: tuple[int, ...],
        cut: Cut,
        dtype: torch.dtype | None,
    ) -> None:
        self.name, self.rows, self.shape, self.cut, self.dtype = name, rows, shape, cut, dtype
        self._values: dict[str, torch.Tensor] = {}
        self._scales: dict[str, torch.Tensor] = {}
        self._missing = set(rows)

    def add(self, part: str, ending: str, tensor: torch.Tensor) -> Weight | None:
        """Return the weight if this was its last tensor. The loader may reuse the tensor."""
        if ending in UNUSED or (ending in SCALES and part not in self._missing):
            return None
        if part not in self._missing:
            self._refuse(part, "each tensor once, and a gate apart from its up", "another")
        if ending in SCALES:
            self._scales[part] = tensor.clone()
        else:
            self._check_shape(part, tensor)
            dtype = None if tensor.dtype in _CODES else self.dtype
            self._values[part] = self.cut.of(tensor).to(dtype or tensor.dtype, copy=True)
        values = self._values.get(part)
        if values is not None and (values.dtype not in _CODES or part in self._scales):
            self._missing.remove(part)
        if self._missing:
            return None
        return Weight([self._take(each).matrices()[0] for each in self.rows], self.shape)

    def check_whole(self) -> None:
        for part in (each for each in self.rows if each in self._missing):
            self._refuse(part, "its scales" if part in self._values else "a tensor", "none")

    def random(self) -> Weight:
        """For `--load-format dummy`, which brings no tensors."""
        self._missing.clear()
        pool = torch.empty(max(self.rows.values()), self.shape[-1], dtype=self.dtype)
        pool.normal_(std=self.shape[-1] ** -0.5)
        parts = [InMemory(self.name, pool[:rows]).matrices()[0] for rows in self.rows.values()]
        return Weight(parts, self.shape)

    def _check_shape(self, part: str, tensor: torch.Tensor) -> None:
        if tensor.dtype not in _CODES and (tensor.itemsize < 2 or not tensor.is_floating_point()):
            self._refuse(part, "floats, e4m3 or packed 4-bit codes", tensor.dtype)
        _, values_in_item = _CODES.get(tensor.dtype, (None, 1))
        expected = [self.rows[part], self.shape[-1] // values_in_item]
        expected[self.cut.axis] *= self.cut.ranks
        if list(tensor.shape) != expected:
            self._refuse(part, f"shape {expected}", list(tensor.shape))

    def _take(self, part: str) -> Stored:
        values, name = self._values.pop(part), self._name_of(part)
        if values.dtype not in _CODES:
            return InMemory(name, values)
        format, values_in_item = _CODES[values.dtype]
        scales, (axis, _, ranks) = self._scales.pop(part), self.cut
        # One scale for a whole matrix, or for a whole row, serves each of its shares.
        if ranks > 1 and scales.ndim == 2 and scales.shape[axis] > 1:
            splits_blocks = format == "fp8_block" and values.shape[axis] % FP8_BLOCK
            if splits_blocks or scales.shape[axis] % ranks:
                raise ValueError(
                    f"[latentops] --tensor-parallel-size: expected one that cuts {name} between"
                    f" its blocks of {format}, got {ranks}. Use --pipeline-parallel-size."
                )
            scales = self.cut.of(scales)
        held = _Held(name, values), _Held(f"the scales of {name}", scales)
        return Scaled(*held, format, values_in_item)

    def _name_of(self, part: str) -> str:
        return self.name if len(self.rows) == 1 else f"{self.name}, {part}"

    def _refuse(self, part: str, expected: object, got: object) -> NoReturn:
        raise ValueError(f"[latentops] {self._name_of(part)}: expected {expected}, got {got}")
