"""Weights in the order in which `linear` and `moe` read them."""

import contextlib
import importlib
import math
import mmap
import sys
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentops import _dispatch, _native
from latentops._ops import Tensor
from latentops._results import long_name, numpy_type, short_name, torch_for
from latentops._schema import Schema

_PICKLE_VERSION = 1
_HUGE_PAGE = 2 << 20
_LINE_BYTES = 64
_GGUF_BLOCKS: dict[str, tuple[int, int]] = _native.GGUF_BLOCKS  # their values and their bytes

_GGUF_FLOATS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}

_unpack_weight = _dispatch.operator("unpack_weight")


def _untouched_bytes(shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Return memory that has no pages yet, so that each lands on the node of its first writer."""
    size = math.prod(shape)
    if size < _HUGE_PAGE:
        memory = np.empty(size + _LINE_BYTES, np.uint8)
        return memory[-memory.ctypes.data % _LINE_BYTES :][:size].reshape(shape)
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
        values = _plain("pack_weight", "weight", weight)
        own = short_name(values.dtype) if short_name(values.dtype) in ("fp16", "bf16") else "fp32"
        native, shape = cls._checked("pack_weight", [values], own if format is None else format)
        return cls._filled("pack_weight", [values], native, shape, values.shape[-1])

    @classmethod
    def from_blocks(cls, blocks: Tensor, format: str) -> "PackedWeight":
        """Repack a GGUF tensor, uint8 [(E,) N, the bytes of a row], without loss.

        `format` is q8_0, q4_0, q5_0, q4_k, q5_k, q6_k or mxfp4, in upper or lower case. It
        may also be GGUF's f32, f16 or bf16, whose rows may be bytes or floats.
        """
        rows = _plain("pack_blocks", "blocks", blocks)
        if floats := _GGUF_FLOATS.get(str(format).lower()):
            return cls.pack(_as_floats(rows, floats), floats)
        native, shape = cls._checked("pack_blocks", [rows], format)
        values, size = _GGUF_BLOCKS[native]
        return cls._filled("pack_blocks", [rows], native, shape, rows.shape[-1] // size * values)

    @classmethod
    def from_scaled(cls, values: Tensor, scales: Tensor, format: str) -> "PackedWeight":
        """Repack a safetensors checkpoint's pair of tensors, without loss.

        | format    | values, [(E,) N, ...] | scales                                        |
        | int4_g32  | int32, K / 8          | floats [(E,) N, K / 32]                       |
        | mxfp4     | uint8 or int8, K / 2  | uint8 or e8m0 [(E,) N, K / 32]                |
        | fp8_block | e4m3, K               | floats or e8m0 [(E,) N / 128, K / 128], ceiled |
        """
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
        native, shape = cls._checked("pack_scaled", [codes, factors], format)
        columns = codes.shape[-1] * (1 if native == "fp8_block" else 2 * codes.itemsize)
        return cls._filled("pack_scaled", [codes, factors], native, shape, columns)

    @staticmethod
    def _checked(operator: str, sources: list[Any], format: str) -> tuple[str, tuple[int, ...]]:
        """Raise what the operator would, or return the format's name and the shape to fill."""
        schema = Schema(operator)
        native: str = schema.option("format", format)
        described = [(str(each.dtype).removeprefix("torch."), each.shape) for each in sources]
        values = [*described, native, None]
        schema.check(values)
        return native, tuple(schema.computed_sizes(schema.outputs[0], values))

    @classmethod
    def _filled(
        cls, operator: str, sources: list[Any], format: str, shape: tuple[int, ...], columns: int
    ) -> "PackedWeight":
        packed = object.__new__(cls)
        first = sources[0]
        is_from_torch = torch_for(first) is not None
        packed._adopt(_untouched_bytes(shape), format, (*first.shape[:-1], columns), is_from_torch)
        _native.kernel(operator)(*sources, format, packed._array)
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


def _checksum(data: NDArray[np.uint8], format: str, shape: tuple[int, ...]) -> int:
    return zlib.crc32(data.reshape(-1).data, zlib.crc32(f"{format} {shape}".encode()))
