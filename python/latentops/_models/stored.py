"""A tensor that is read a chunk of rows at a time, and the packed weight that several such make."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from latentops import _native
from latentops._models.floats import FLOAT_FORMATS
from latentops._packed import PANEL_ROWS, PackedWeight, Source, assemble

# A chunk has about this many values. Its rows are a multiple of the 128 that share an fp8 scale.
_CHUNK_VALUES = 1 << 23
_CHUNK_STEP = 128
BLOCK_COLUMNS = 32

# As GGUF and safetensors both spell them.
FLOATS_IN_FILES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}

_FLOAT_BITS = {"fp32": 32.0, "fp16": 16.0, "bf16": 16.0}
_BITS = {name: 8 * size / values for name, (values, size) in _native.GGUF_BLOCKS.items()}
_BITS |= _FLOAT_BITS | {"int4_g32": 4.5, "fp8_block": 8.0}


class Stored(ABC):
    """`format` is the one that it was published in, which we may have no kernel for."""

    name: str
    shape: tuple[int, ...]
    format: str
    nbytes: int

    @abstractmethod
    def floats(self, matrix: int, rows: slice) -> torch.Tensor:
        """Return those rows of one matrix. A vector counts as one row."""

    def source(self, matrix: int, rows: slice) -> Source:
        """The same, to be packed in its own format."""
        return Source.of_floats(self.floats(matrix, rows), None)

    def matrices(self) -> list["Matrix"]:
        return [Matrix(self, number) for number in range(math.prod(self.shape[:-2]))]


class InMemory(Stored):
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self.shape, self.nbytes = name, tuple(tensor.shape), tensor.nbytes
        self.format = FLOAT_FORMATS[tensor.dtype]
        self._matrices = (
            tensor.detach() if tensor.ndim == 3 else torch.atleast_2d(tensor.detach())[None]
        )

    def floats(self, matrix: int, rows: slice) -> torch.Tensor:
        return self._matrices[matrix, rows]


class Matrix(NamedTuple):
    stored: Stored
    number: int

    @property
    def rows(self) -> int:
        return (1, *self.stored.shape)[-2]

    def chunks(self) -> Iterator[slice]:
        step = max(1, _CHUNK_VALUES // max(1, self.stored.shape[-1]) // _CHUNK_STEP) * _CHUNK_STEP
        return (slice(row, min(row + step, self.rows)) for row in range(0, self.rows, step))

    def floats(self) -> Iterator[torch.Tensor]:
        return (self.stored.floats(self.number, rows) for rows in self.chunks())


@dataclass
class Weight:
    """The rows of `parts`, one after another, as a tensor of `shape`."""

    parts: Sequence[Matrix]
    shape: tuple[int, ...]

    @property
    def own_formats(self) -> set[str]:
        return {part.stored.format for part in self.parts}

    @property
    def _is_aligned(self) -> bool:
        """Whether each part starts a panel."""
        return all(p.rows % PANEL_ROWS == 0 or p.rows == self.shape[-2] for p in self.parts)

    def format_for(self, wanted: str | None) -> str:
        """Return the one that is wanted, or else its own, or else one that loses little."""
        has_blocks, own = self.shape[-1] % BLOCK_COLUMNS == 0, self.own_formats
        if wanted is not None and (has_blocks or wanted in _FLOAT_BITS):
            return wanted
        if own <= _FLOAT_BITS.keys():
            return own.pop() if len(own) == 1 else "fp32"
        if len(own) == 1 and own <= _BITS.keys() and self._is_aligned:
            return own.pop()
        return "q8_0" if has_blocks else "fp32"

    def why_changed(self) -> str:
        """Why `format_for(None)` is not the published format."""
        own = sorted(self.own_formats)
        if len(own) > 1:
            return f"a gate and an up in {' and '.join(own)}"
        return f"no kernel for {own[0]}" if self._is_aligned else "rows that fill no whole panels"

    def bytes_in(self, format: str) -> int:
        return int(math.prod(self.shape) * _BITS[format] / 8)

    def packed(self, format: str) -> PackedWeight:
        return assemble(self._sources(format), self.shape)

    def unpacked(self, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=dtype, device="cpu")
        rows = tensor.view(math.prod(self.shape[:-1]), (1, *self.shape)[-1])
        for chunk in (chunk for part in self.parts for chunk in part.floats()):
            rows[: len(chunk)], rows = chunk, rows[len(chunk) :]
        return tensor

    def _sources(self, format: str) -> Iterator[Source]:
        if not self._is_aligned:
            yield from (Source.of_floats(each, format) for each in self._whole_matrices())
            return
        for part in self.parts:
            if part.stored.format == format:
                yield from (part.stored.source(part.number, rows) for rows in part.chunks())
            else:
                yield from (Source.of_floats(chunk, format) for chunk in part.floats())

    def _whole_matrices(self) -> Iterator[torch.Tensor]:
        count = len(self.parts) // math.prod(self.shape[:-2])
        for first in range(0, len(self.parts), count):
            yield Weight(self.parts[first : first + count], self.shape[-2:]).unpacked(torch.float32)
