"""Weights in the order in which `linear` and `moe` read them."""

import contextlib
import importlib
import math
import mmap
import sys
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from latentops import _dispatch, _native
from latentops._ops import Tensor
from latentops._results import long_name, numpy_type, short_name, torch_for, zeros
from latentops._schema import Schema

_PICKLE_VERSION = 1
_HUGE_PAGE = 2 << 20
PANEL_ROWS = 16
_GGUF_BLOCKS: dict[str, tuple[int, int]] = _native.GGUF_BLOCKS  # their values and their bytes

_GGUF_FLOATS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}

_unpack_weight = _dispatch.operator("unpack_weight")


def _untouched_bytes(shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Return memory that has no pages yet, so that each lands on the node of its first writer."""
    size = math.prod(shape)
    if size < _HUGE_PAGE:
        small: NDArray[np.uint8] = zeros(None, list(shape), "uint8")
        return small
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size} bytes for a packed weight") from error
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    # Only whole huge pages, so that the last wastes nothing. A kernel may have none.
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return memory[start:][:size].reshape(shape)


def _plain(operator: str, name: str, tensor: Any) -> Any:
    """Return a NumPy array, or a torch tensor in CPU memory that autograd does not follow."""
    if isinstance(tensor, np.ndarray):
        is_aligned = tensor.flags.aligned
    elif torch_for(tensor) is None:
        got = type(tensor).__name__
        raise TypeError(f"[{operator}] {name}: expected a NumPy array or a torch tensor, got {got}")
    elif tensor.device.type != "cpu":
        raise TypeError(f"[{operator}] {name}: expected device cpu, got {tensor.device}")
    elif tensor.layout != torch_for(tensor).strided:
        raise TypeError(f"[{operator}] {name}: expected a strided tensor, got {tensor.layout}")
    else:
        tensor = tensor.detach()
        is_aligned = tensor.data_ptr() % tensor.itemsize == 0
    # One that is mapped from a safetensors file may start at any byte.
    return tensor if is_aligned else tensor.clone() if torch_for(tensor) else tensor.copy()


def _viewed_as(tensor: Any, dtype: str) -> Any:
    torch = torch_for(tensor)
    return tensor.view(numpy_type(dtype) if torch is None else getattr(torch, long_name(dtype)))


def _as_floats(rows: Any, dtype: str) -> Any:
    if short_name(rows.dtype) != "uint8":
        return rows
    if rows.ndim == 0 or rows.shape[-1] % _native.TYPES[dtype]["bytes"]:
        expected = f"rows of whole {dtype} values"
        raise ValueError(f"[pack_blocks] blocks: expected {expected}, got {list(rows.shape)} bytes")
    return _viewed_as(rows.contiguous() if torch_for(rows) else np.ascontiguousarray(rows), dtype)


class Source(NamedTuple):
    """Tensors that have passed the checks of the operator that packs them."""

    operator: str
    tensors: list[Any]
    format: str  # the native name
    packed_shape: tuple[int, ...]  # [E, panels, the bytes of a panel]

    @classmethod
    def of_floats(cls, weight: Tensor, format: str | None) -> "Source":
        values = _plain("pack_weight", "weight", weight)
        own = short_name(values.dtype) if short_name(values.dtype) in ("fp16", "bf16") else "fp32"
        return cls._checked("pack_weight", [values], own if format is None else format)

    @classmethod
    def of_blocks(cls, blocks: Tensor, format: str) -> "Source":
        rows = _plain("pack_blocks", "blocks", blocks)
        if floats := _GGUF_FLOATS.get(str(format).lower()):
            return cls.of_floats(_as_floats(rows, floats), floats)
        return cls._checked("pack_blocks", [rows], format)

    @classmethod
    def of_scaled(cls, values: Tensor, scales: Tensor, format: str) -> "Source":
        codes = _plain("pack_scaled", "values", values)
        factors = _plain("pack_scaled", "scales", scales)
        format = Schema("pack_scaled").option("format", format)
        scale_type = short_name(factors.dtype)
        if format == "int4_g32":
            if scale_type not in ("bf16", "fp16", "fp32"):
                raise TypeError(
                    f"[pack_scaled] scales: expected bf16, fp16 or fp32, got {scale_type}"
                )
            format += "" if scale_type == "bf16" else f"_{scale_type}"
        elif format == "mxfp4":
            factors = _viewed_as(factors, "uint8") if scale_type == "float8_e8m0fnu" else factors
            is_fp4 = short_name(codes.dtype) == "float4_e2m1fn_x2"
            codes = _viewed_as(codes, "uint8") if is_fp4 else codes
        elif scale_type == "float8_e8m0fnu":
            factors = factors.float() if torch_for(factors) else factors.astype(np.float32)
        return cls._checked("pack_scaled", [codes, factors], format)

    @classmethod
    def _checked(cls, operator: str, tensors: list[Any], format: str) -> "Source":
        schema = Schema(operator)
        native: str = schema.option("format", format)
        described = [(str(each.dtype).removeprefix("torch."), each.shape) for each in tensors]
        values = [*described, native, None]
        schema.check(values)
        packed_shape = tuple(schema.computed_sizes(schema.outputs[0], values))
        return cls(operator, tensors, native, packed_shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """[(E,) N, K]."""
        first = self.tensors[0]
        *rows, columns = first.shape
        if self.operator == "pack_blocks":
            values, size = _GGUF_BLOCKS[self.format]
            columns = columns // size * values
        elif self.operator == "pack_scaled" and self.format != "fp8_block":
            columns *= 2 * first.itemsize
        return *rows, columns


class PackedWeight:
    """A matrix [N, K], or one for each expert [E, N, K], for `linear`, `moe` and their kin.

    Make one with `pack`, `from_blocks` or `from_scaled`. It never changes, holds no reference to
    its source, and works with NumPy arrays and torch tensors alike. Its pickle opens on any CPU.
    """

    __slots__ = ("_array", "_is_from_torch", "_options", "_shape", "_tensor")

    _array: NDArray[np.uint8]
    _tensor: Any  # the same memory as a torch tensor, unless torch had not been imported yet
    _is_from_torch: bool
    _options: tuple[str, int, int]  # the native format, N and K
    _shape: tuple[int, ...]

    def __init__(self, *_: object) -> None:
        raise TypeError("make a PackedWeight with its pack, from_blocks or from_scaled")

    @classmethod
    def pack(cls, weight: Tensor, format: str | None = None) -> "PackedWeight":
        """Pack floats [(E,) N, K] as fp32, fp16, bf16, q8_0 or q4_0. None keeps their type."""
        return cls._of(Source.of_floats(weight, format))

    @classmethod
    def from_blocks(cls, blocks: Tensor, format: str) -> "PackedWeight":
        """Repack a GGUF tensor, uint8 [(E,) N, the bytes of a row], without loss.

        `format` is q8_0, q4_0, q5_0, q4_k, q5_k, q6_k or mxfp4, in upper or lower case. It
        may also be GGUF's f32, f16 or bf16, whose rows may be bytes or floats.
        """
        return cls._of(Source.of_blocks(blocks, format))

    @classmethod
    def from_scaled(cls, values: Tensor, scales: Tensor, format: str) -> "PackedWeight":
        """Repack a safetensors checkpoint's pair of tensors, without loss.

        | format    | values, [(E,) N, ...] | scales                                        |
        | int4_g32  | int32, K / 8          | floats [(E,) N, K / 32]                       |
        | mxfp4     | uint8 or int8, K / 2  | uint8 or e8m0 [(E,) N, K / 32]                |
        | fp8_block | e4m3, K               | floats or e8m0 [(E,) N / 128, K / 128], ceiled |
        """
        return cls._of(Source.of_scaled(values, scales, format))

    @classmethod
    def _of(cls, source: Source) -> "PackedWeight":
        packed = cls._blank(source, source.packed_shape, source.shape)
        _native.kernel(source.operator)(*source.tensors, source.format, packed._array)
        return packed

    @classmethod
    def _blank(
        cls, like: Source, packed_shape: tuple[int, ...], shape: tuple[int, ...]
    ) -> "PackedWeight":
        packed, is_from_torch = object.__new__(cls), torch_for(like.tensors[0]) is not None
        packed._adopt(_untouched_bytes(packed_shape), like.format, shape, is_from_torch)
        return packed

    def _adopt(
        self, array: NDArray[np.uint8], format: str, shape: tuple[int, ...], is_from_torch: bool
    ) -> None:
        self._array, self._is_from_torch = array, is_from_torch
        torch = sys.modules.get("torch")
        self._tensor = None if torch is None else torch.from_numpy(array)
        self._shape, self._options = shape, (format, shape[-2], shape[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def format(self) -> str:
        return "int4_g32" if self._options[0].startswith("int4_g32") else self._options[0]

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    def arguments(self, like: Tensor) -> tuple[Any, str, int, int]:
        """Return what stands for it in `torch.ops`: bytes of `like`'s kind, a format, N and K."""
        torch = None if isinstance(like, np.ndarray) else torch_for(like)
        if torch is None:
            return self._array, *self._options
        if self._tensor is None:
            if _dispatch.is_dynamo_tracing():
                return torch.from_numpy(self._array), *self._options
            self._tensor = torch.from_numpy(self._array)
        return self._tensor, *self._options

    def unpack(self) -> Any:
        """Return its values in fp32: a torch tensor if it was made from one, or else an array."""
        values = _unpack_weight(self._array, *self._options, None).reshape(self._shape)
        return (
            importlib.import_module("torch").from_numpy(values) if self._is_from_torch else values
        )

    def __repr__(self) -> str:
        return f"PackedWeight(shape={self.shape}, format={self.format!r}, nbytes={self.nbytes})"

    def __getstate__(self) -> dict[str, Any]:
        format, shape = self._options[0], self._shape
        return {
            "version": _PICKLE_VERSION,
            "format": format,
            "shape": shape,
            "is_from_torch": self._is_from_torch,
            "data": self._array,
            "crc32": _checksum(self._array, format, shape),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.get("version") if isinstance(state, dict) else None
        if isinstance(version, int) and version > _PICKLE_VERSION:
            raise ValueError(
                f"[PackedWeight] pickle: expected version {_PICKLE_VERSION}, got {version},"
                " which needs a newer latentops"
            )
        try:
            data, format, shape = state["data"], state["format"], tuple(state["shape"])
            is_from_torch = bool(state["is_from_torch"])
            if version != _PICKLE_VERSION or state["crc32"] != _checksum(data, format, shape):
                raise ValueError("its checksum or version is wrong")
            Schema("unpack_weight").check(
                [(str(data.dtype), data.shape), format, *shape[-2:], None]
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"[PackedWeight] pickle: expected a whole one, got a damaged one ({error!r})"
            ) from error
        self._adopt(_untouched_bytes(data.shape), format, shape, is_from_torch)
        self._array[...] = data

    def __copy__(self) -> "PackedWeight":
        return self

    def __deepcopy__(self, memo: object) -> "PackedWeight":
        return self


def assemble(pieces: Iterable[Source], shape: tuple[int, ...]) -> PackedWeight:
    """Pack a weight from pieces of its rows, in order, so that only one is in memory at a time.

    They share a format and a width. Each but the last of a matrix is whole panels.
    """
    packed, done = None, 0
    rows, panels = shape[-2], -(-shape[-2] // PANEL_ROWS)
    for piece in pieces:
        panel_bytes = piece.packed_shape[-1]
        if packed is None:
            packed = PackedWeight._blank(piece, (math.prod(shape[:-2]), panels, panel_bytes), shape)
        matrix, row = divmod(done, max(rows, 1))
        if row % PANEL_ROWS or (piece.format, *piece.shape[1:]) != (packed._options[0], shape[-1]):
            raise ValueError(f"rows {piece.shape} in {piece.format} do not continue {packed}")
        place = packed._array[matrix : matrix + 1, row // PANEL_ROWS :][:, : piece.packed_shape[1]]
        _native.kernel(piece.operator)(*piece.tensors, piece.format, place)
        done += piece.shape[0]
    if packed is None or done != math.prod(shape[:-1]):
        raise ValueError(f"{done} rows do not fill a weight of shape {list(shape)}")
    return packed


def rows_of(weight: PackedWeight, start: int, stop: int) -> PackedWeight:
    """Return whole panels of one matrix, in the same memory."""
    part, panels = object.__new__(PackedWeight), slice(start // PANEL_ROWS, stop // PANEL_ROWS)
    shape = stop - start, weight.shape[-1]
    part._adopt(weight._array[:, panels], weight._options[0], shape, weight._is_from_torch)
    return part


def _checksum(data: NDArray[np.uint8], format: str, shape: tuple[int, ...]) -> int:
    return zlib.crc32(data.reshape(-1).data, zlib.crc32(f"{format} {shape}".encode()))
