"""An operator's native schema, from which each framework's binding is made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from latentops import _native


@dataclass(frozen=True)
class Argument:
    """One argument. An output's `like`, `dtype`, `axes` and `only_if` are C++'s OutputRule."""

    name: str
    role: Literal["input", "updated", "output", "real", "integer", "flag", "choice"]
    optional: bool
    default: float | str | None
    numbered: dict[int, str]  # the names of the choices that have numbers
    like: int
    dtype: str
    axes: list[tuple[int, int] | None]  # None for a size that C++ computes
    only_if: int

    @property
    def is_tensor(self) -> bool:
        return self.role in ("input", "updated", "output")

    def is_wanted(self, values: Sequence[Any]) -> bool:
        return self.only_if < 0 or bool(values[self.only_if])

    @property
    def is_computed(self) -> bool:
        return any(axis is None for axis in self.axes)

    def shape(self, shapes: Sequence[Any], computed: Sequence[int] = ()) -> list[Any]:
        """Return this output's shape, given each input's. Sizes may be symbolic."""
        sizes = [shapes[at[0]][at[1]] if at else computed[i] for i, at in enumerate(self.axes)]
        return sizes or list(shapes[self.like])


class Schema:
    """`inputs` is what the caller gives, options and caches included. `outputs` follow them."""

    def __init__(self, name: str) -> None:
        arguments = [Argument(**fields) for fields in _native.arguments(name)]
        self.name = name
        self.inputs = [argument for argument in arguments if argument.role != "output"]
        self.outputs = arguments[len(self.inputs) :]

    def check(self, values: Sequence[Any]) -> None:
        """Raise what the call would for its types and shapes, given (dtype, shape) for a tensor."""
        _native.check(self.name, list(values))

    def computed_sizes(self, output: Argument, values: Sequence[Any]) -> list[int]:
        """Return `computed` for an output's shape, from the same values as `check` takes."""
        return [
            0 if at else _native.computed_size(self.name, list(values), output.name, axis)
            for axis, at in enumerate(output.axes)
        ]

    def option(self, name: str, value: object) -> Any:
        """Return an option in its standard form, or raise what the call would."""
        return _native.option(self.name, name, value)

    def error(self, argument: str, expected: str, got: object) -> str:
        return f"[{self.name}] {argument}: expected {expected}, got {got}"


def pack(results: Sequence[Any]) -> Any:
    """Return results as every operator does: None, the only one, or a tuple."""
    if len(results) > 1:
        return tuple(results)
    return results[0] if results else None


def unpack(packed: Any) -> tuple[Any, ...]:
    if isinstance(packed, (tuple, list)):
        return tuple(packed)
    return () if packed is None else (packed,)
