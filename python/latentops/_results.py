"""Makes tensors of the same kind as another, such as a call's first."""

import contextlib
import math
import sys
from typing import Any

import numpy as np

from latentops import _native

_LONG_NAMES: dict[str, str] = {name: traits["long_name"] for name, traits in _native.TYPES.items()}
_SHORT_NAMES = {long: short for short, long in _LONG_NAMES.items()}
_LINE_BYTES = 64


def long_name(dtype: str) -> str:
    return _LONG_NAMES.get(dtype, dtype)


def short_name(dtype: object) -> str:
    """Return our name for a NumPy or torch type."""
    name = str(dtype).removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


def numpy_type(dtype: str) -> Any:
    if not dtype.startswith(("bf16", "fp8")):
        return long_name(dtype)
    import ml_dtypes  # Only here, as it takes longer to load than we do.

    return getattr(ml_dtypes, long_name(dtype))


def torch_for(like: Any) -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(like, torch.Tensor) else None


def cupy_for(like: Any) -> Any:
    cupy = sys.modules.get("cupy")
    return cupy if cupy is not None and isinstance(like, cupy.ndarray) else None


def allocate(like: Any, shape: list[int], dtype: str) -> Any:
    """Return an empty array of NumPy, torch or CuPy, or None if `like` is none of those."""
    if isinstance(like, np.ndarray):
        return np.empty(shape, numpy_type(dtype))
    if torch := torch_for(like):
        return like.new_empty(shape, dtype=getattr(torch, long_name(dtype)))
    if cupy := cupy_for(like):
        with like.device:
            return cupy.empty(shape, numpy_type(dtype))
    return None


def zeros(like: Any, shape: list[int], dtype: str) -> Any:
    """Return zeros of torch or CuPy, as `like` is, or else of NumPy, starting on a cache line."""
    if (torch := torch_for(like)) is not None:
        return like.new_zeros(shape, dtype=getattr(torch, long_name(dtype)))
    if cupy := cupy_for(like):
        with like.device:
            return cupy.zeros(shape, numpy_type(dtype))
    size = math.prod(map(int, shape)) * np.dtype(numpy_type(dtype)).itemsize
    memory = np.zeros(size + _LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _LINE_BYTES
    return memory[start : start + size].view(numpy_type(dtype)).reshape(shape)


def adopt(like: Any, buffer: Any) -> Any:
    """Hand a filled DLPack buffer to `like`'s library, or to NumPy if that cannot take it."""
    library: Any
    if hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
    else:
        library = sys.modules.get(type(like).__module__.partition(".")[0])
    # The operator has run, so nothing may fail any more. NumPy has no bf16 of its own.
    for taker in (library, np):
        with contextlib.suppress(Exception):
            return taker.from_dlpack(buffer)
    return buffer
