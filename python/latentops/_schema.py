"""An operator's native schema, from which each framework's binding is made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from latentops import _native


@dataclass(frozen=True)
class Argument:
    """One argument. An output's `like`, `axes` and `only_if` are C++'s OutputRule."""

    name: str
    role: Literal["input", "updated", "output", "real", "integer", "flag", "choice"]
    optional: bool
    default: float | str | None
    numbered: dict[int, str]  # the names of the choices that have numbers
    like: int
    axes: list[tuple[int, int]]
    only_if: int

    @property
    def is_tensor(self) -> bool:
        return self.role in ("input", "updated", "output")

    def is_wanted(self, values: Sequence[Any]) -> bool:
        return self.only_if < 0 or bool(values[self.only_if])

    def shape(self, shapes: Sequence[Any]) -> list[Any]:
        """Return this output's shape, given each input's. Sizes may be symbolic."""
        return [shapes[source][axis] for source, axis in self.axes] or list(shapes[self.like])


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
