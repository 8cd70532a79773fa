"""An operator's native schema, from which each framework's binding is made."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from latentops import _native

# An input's position, which of its axes, and what C++ computes a further number from.
Axis = tuple[int, int | Literal["all", "all but the last", "none"], Literal["", "widths", "shapes"]]


@dataclass(frozen=True)
class Argument:
    """One argument, with the fields of C++'s Argument and OutputRule."""

    name: str
    role: Literal["input", "updated", "output", "real", "integer", "flag", "choice"]
    types: list[str]
    optional: bool
    default: float | str | None
    choices: list[str]
    numbered: dict[int, str]  # the names of the choices that have numbers
    like: int
    dtype: str
    axes: list[Axis]
    only_if: int
    autocast: int
    source: int
    is_gradient: bool
    is_appended: bool

    @property
    def is_tensor(self) -> bool:
        return self.role in ("input", "updated", "output")

    def is_wanted(self, values: Sequence[Any]) -> bool:
        return self.only_if < 0 or (bool(values[self.only_if]) and values[self.like] is not None)

    @property
    def is_computed(self) -> bool:
        return any(basis for _, _, basis in self.axes)

    def shape(self, shapes: Sequence[Any], computed: Sequence[int] = ()) -> list[Any]:
        """Return this output's shape, given each input's. Sizes may be symbolic."""
        sizes = []
        for i, (source, axis, basis) in enumerate(self.axes):
            if isinstance(axis, int):
                sizes.append(shapes[source][axis] + computed[i] if basis else shapes[source][axis])
            elif basis:
                sizes.append(computed[i])
            else:
                sizes += list(shapes[source])[: None if axis == "all" else -1]
        return sizes


class Schema:
    """`inputs` is what the caller gives, options and caches included. `outputs` follow them."""

    def __init__(self, name: str) -> None:
        described = _native.schema(name)
        self.name = name
        self.arguments = [Argument(**fields) for fields in described["arguments"]]
        self.inputs = [argument for argument in self.arguments if argument.role != "output"]
        self.outputs = self.arguments[len(self.inputs) :]
        self.description: str = described["description"]
        self.plugin: str = described["plugin"]
        self.build: int = described["build"]
        self.has_reference: bool = described["has_reference"]
        self.fp64_by_reference: bool = described["fp64_by_reference"]
        self.backward = Schema(f"{name}_backward") if described["has_backward"] else None

    def count_for(
        self, function: Callable[..., Any], values: Sequence[Any], before: int = 0
    ) -> int:
        """Return how many of a call's inputs to give a user's function, after `before` others.

        One that was written for an earlier release lacks the arguments that have been added since.
        So those are left out if the call leaves them alone and the function does not need them.
        """
        released = sum(not each.is_appended for each in self.inputs)
        if released == len(self.inputs):
            return released
        added = zip(self.inputs[released:], values[released:], strict=False)
        used = [
            count
            for count, (each, v) in enumerate(added, released + 1)
            if (v is not None if each.is_tensor else v != each.default)
        ]
        counts = range(max(used, default=released), len(self.inputs) + 1)
        for count in reversed(counts) if used else counts:
            with contextlib.suppress(TypeError, ValueError):
                inspect.signature(function).bind(*[None] * (before + count))
                return count
        return len(self.inputs)

    def gradients(
        self,
        run: Callable[..., Any],
        values: Sequence[Any],
        grads: Sequence[Any],
        wanted: Sequence[bool],
    ) -> list[Any]:
        """Call `run`, which is this backward operator. Return a gradient or None for each input.

        The sequences follow the forward operator's arguments, and `wanted` its inputs.
        """
        flags = {output.only_if for output in self.outputs}
        given = [
            (wanted if i in flags else grads if each.is_gradient else values)[each.source]
            for i, each in enumerate(self.inputs)
        ]
        results = unpack(run(*given, *[None] * len(self.outputs)))
        found = {
            output.source: result for output, result in zip(self.outputs, results, strict=True)
        }
        return [found.get(i) if is_wanted else None for i, is_wanted in enumerate(wanted)]

    def check(self, values: Sequence[Any]) -> None:
        """Raise what the call would for its types and shapes, given (dtype, shape) for a tensor."""
        _native.check(self.name, list(values))

    def computed_sizes(self, output: Argument, values: Sequence[Any]) -> list[int]:
        """Return `computed` for an output's shape, from the same values as `check` takes."""
        return [
            _native.computed_size(self.name, list(values), output.name, axis) if basis else 0
            for axis, (_, _, basis) in enumerate(output.axes)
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
