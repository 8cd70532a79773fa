"""Makes results of the same kind as a call's first tensor. The native module calls these."""

import contextlib
import sys
from typing import Any

import numpy as np

_TYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def allocate(like: Any, shape: list[int], dtype: str) -> Any:
    """Return an empty NumPy array or torch tensor, or None if `like` is neither."""
    if isinstance(like, np.ndarray):
        return np.empty(shape, _TYPE_NAMES[dtype])
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(like, torch.Tensor):
        return like.new_empty(shape, dtype=getattr(torch, _TYPE_NAMES[dtype]))
    return None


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
