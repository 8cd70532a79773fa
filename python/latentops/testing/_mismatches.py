"""Calls whose tensors disagree in size or type. An operator must refuse them, or stay in bounds."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from latentops._reference import Array
from latentops._results import numpy_type, short_name
from latentops._schema import Argument, Schema

# Only floats change type. Indices that were read as another type could point anywhere, and no
# margin would keep the process alive.
_FLOATS = ("fp16", "bf16", "fp32", "fp64")
_WIDEST_ELEMENT = 8


class Mismatch(NamedTuple):
    description: str
    inputs: list[Any]
    new_type: str | None  # None if a shape has changed


def _smaller(array: Array) -> Iterator[Array]:
    """Each axis one shorter, and cut to one as if to broadcast; then without the first axis."""
    for axis, size in enumerate(array.shape):
        yield from (array.take(range(n), axis) for n in sorted({1, size - 1}) if 0 < n < size)
    if array.ndim > 1 and len(array):
        yield array[0]


def _retyped(array: Array, argument: Argument) -> Iterator[Array]:
    if (own := short_name(array.dtype)) in _FLOATS:
        others = [name for name in argument.types if name in _FLOATS and name != own]
        yield from (array.astype(np.float64).astype(numpy_type(name)) for name in others)


def mismatches_of(schema: Schema, inputs: Sequence[Any], with_shapes: bool) -> Iterator[Mismatch]:
    """Vary a valid call, one tensor at a time."""
    tensors = {i: value for i, value in enumerate(inputs) if isinstance(value, np.ndarray)}
    if len(tensors) < 2:
        return

    def changed(i: int, array: Array, how: str, new_type: str | None = None) -> Mismatch:
        values = [*inputs[:i], array, *inputs[i + 1 :]]
        return Mismatch(f"{schema.inputs[i].name} {how}", values, new_type)

    for i, tensor in tensors.items() if with_shapes else ():
        for array in _smaller(tensor):
            yield changed(
                i, array, f"of shape {list(array.shape)} in place of {list(tensor.shape)}"
            )
    for i, tensor in tensors.items():
        for array in _retyped(tensor, schema.inputs[i]):
            yield changed(i, array, f"alone in {short_name(array.dtype)}", short_name(array.dtype))


def margin_for(values: Sequence[Any]) -> int:
    """Return the bytes that a kernel could cover if it took a tensor for the largest of these."""
    return _WIDEST_ELEMENT * max(v.size for v in values if isinstance(v, np.ndarray))
