"""Checks of arguments. `operator` puts the operator's name before their messages."""

from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INDICES = (torch.int32, torch.int64)


def refuse(name: str, expected: str, got: Any, kind: type[Exception] = ValueError) -> NoReturn:
    shown = f"a tensor of shape {list(got.shape)}" if isinstance(got, Tensor) else got
    raise kind(f"{name}: expected {expected}, got {shown}")


def one_of(name: str, value: Any, allowed: Collection[Any], why: str = "") -> None:
    if value not in allowed:
        refuse(name, " or ".join(map(repr, allowed)) + (why and f" {why}"), repr(value))


def absent(why: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            refuse(name, f"None {why}", value)


def tensor(
    name: str,
    value: Any,
    shape: Sequence[int | str] | None = None,
    dtypes: Collection[torch.dtype] | None = None,
) -> Tensor:
    """Return `value`, if it is such a tensor. A string in `shape` names an axis of any size."""
    if not isinstance(value, Tensor):
        refuse(name, "a tensor", type(value).__name__, TypeError)
    if dtypes is not None and value.dtype not in dtypes:
        refuse(name, " or ".join(map(str, dtypes)), value.dtype, TypeError)
    if shape is not None and (
        value.ndim != len(shape)
        or any(not isinstance(n, str) and n != value.shape[i] for i, n in enumerate(shape))
    ):
        refuse(name, f"shape [{', '.join(map(str, shape))}]", list(value.shape))
    return value


def scales(name: str, value: Any, *counts: int) -> Tensor:
    """Return fp32 scales as a vector. The vendor's callers give them in many shapes."""
    vector = tensor(name, value, dtypes=[torch.float32]).flatten()
    if len(vector) not in counts:
        refuse(name, " or ".join(map(str, counts)) + " values", value)
    return vector


def below(name: str, indices: Tensor, limit: int, what: str) -> None:
    if indices.numel() and (largest := int(indices.max())) >= limit:
        refuse(name, f"{what} below {limit}", largest, IndexError)
