"""A checkpoint's values and their scales: block fp8, MXFP4, and compressed-tensors' int4."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import torch

from latentops._models.stored import BLOCK_COLUMNS, Stored
from latentops._packed import Source, assemble

FP8_BLOCK = 128
KNOWN_SCHEMES = "floats, fp8 in blocks of 128, or compressed-tensors' symmetric int4 or MXFP4"


class Entry(Protocol):
    """A tensor of a checkpoint, in a file or in memory."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, matrix: int = ..., rows: slice = ...) -> Any: ...


class Scaled(Stored):
    """Scales that are coarser than our format's are repeated, which loses nothing."""

    def __init__(self, values: Entry, scales: Entry, format: str, values_in_item: int) -> None:
        self.name, self.format, self._values, self._scales = values.name, format, values, scales
        self.shape = (*values.shape[:-1], values.shape[-1] * values_in_item)
        self.nbytes = math.prod(self.shape) // (1 if format == "fp8_block" else 2)
        *matrices, rows, columns = (1, *self.shape) if len(self.shape) < 2 else self.shape
        if format == "fp8_block":
            grid = -(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK)
            self._is_per_matrix = math.prod(scales.shape) == math.prod(matrices)
            fits = self._is_per_matrix or scales.shape == (*matrices, *grid)
        else:
            grid = rows, columns // BLOCK_COLUMNS
            groups = (0, *scales.shape)[-1]
            fits = scales.shape[:-1] == (*matrices, rows) and groups > 0 and grid[1] % groups == 0
        if not fits:
            expected = f"shape {[*matrices, *grid]}, for {format} of {list(self.shape)}"
            raise ValueError(f"[load] {scales}: expected {expected}, got {list(scales.shape)}")
        self._grid = grid

    def source(self, matrix: int, rows: slice) -> Source:
        values = self._values.read(matrix, rows)
        if self.format != "fp8_block":
            scales = self._scales.read(matrix, rows)
            # Files spell both as several types.
            if self.format == "mxfp4" and scales.itemsize == 1:
                values, scales = values.view(torch.uint8), scales.view(torch.uint8)
            scales = scales.repeat_interleave(self._grid[1] // scales.shape[1], dim=1)
        else:
            blocks = slice(rows.start // FP8_BLOCK, -(-rows.stop // FP8_BLOCK))
            if not self._is_per_matrix:
                scales = self._scales.read(matrix, blocks)
            else:
                one = (
                    self._scales.read(matrix)
                    if len(self._scales.shape) > 2
                    else self._scales.read()
                )
                scale = one.flatten()[matrix % one.numel()]
                scales = scale.float().expand(self._grid)[blocks]
        return Source.of_scaled(values, scales, self.format)

    def floats(self, matrix: int, rows: slice) -> torch.Tensor:
        source = self.source(matrix, rows)
        return torch.as_tensor(assemble([source], source.shape).unpack())


def is_known_scheme(scheme: Mapping[str, Any]) -> bool:
    """Check what a quantization_config says and the tensors' names and shapes would not show."""
    method = scheme.get("quant_method")
    if method == "fp8":
        return scheme.get("weight_block_size") in (None, [FP8_BLOCK] * 2)
    if method == "compressed-tensors":
        groups = [each.get("weights") or {} for each in scheme.get("config_groups", {}).values()]
        return not (scheme.get("transform_config") or scheme.get("sparsity_config")) and all(
            each.get("symmetric", True)
            and each.get("block_structure") in (None, [FP8_BLOCK] * 2)
            and max(each.get("group_size") or 0, 0) % BLOCK_COLUMNS == 0
            and each.get("actorder") not in ("group", "dynamic", True)
            and (each.get("type"), each.get("num_bits")) in (("int", 4), ("float", 4), ("float", 8))
            and (each.get("num_bits"), each.get("strategy")) != (8, "channel")
            and not str(scheme.get("format")).startswith("nvfp4")
            for each in groups
        )
    return False
