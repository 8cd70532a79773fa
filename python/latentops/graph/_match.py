"""Patterns over exported nodes, for recognising how a model spells an operator.

A pattern is a Step, an Either, a name to bind, a list of patterns, a predicate, or a plain value.
"""

import math
from collections.abc import Iterator
from typing import Any

from torch._ops import OpOverload
from torch.fx import Node

from latentops.graph import _nodes
from latentops.graph._editor import DeclinedError
from latentops.graph._nodes import aten

_STEPS = "steps"  # the key under which a match lists its nodes
Found = dict[str, Any]


class Step:
    """A call of an aten operator. Arguments that are left out must have their defaults."""

    def __init__(self, op: Any, *args: Any, name: str = "") -> None:
        self.op, self.args, self.name = op, args, name


class Either:
    def __init__(self, *choices: Any) -> None:
        self.choices = choices


def add(a: Any, b: Any) -> Either:
    return Either(Step(aten.add, a, b), Step(aten.add, b, a))


def mul(a: Any, b: Any) -> Either:
    return Either(Step(aten.mul, a, b), Step(aten.mul, b, a))


def product(a: Any, b: Any, c: Any) -> Either:
    return Either(mul(mul(a, b), c), mul(mul(a, c), b), mul(mul(b, c), a))


def maybe_cast(x: Any) -> Either:
    return Either(Step(aten.to, x, lambda dtype: dtype.is_floating_point), x)


def anything(value: Any) -> bool:
    return True


def _all(patterns: Any, values: Any, found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for further in _matches(patterns[0], values[0], found):
        yield from _all(patterns[1:], values[1:], further)


def _step_matches(step: Step, node: Any, found: Found) -> Iterator[Found]:
    target = getattr(node, "target", None)
    if not isinstance(target, OpOverload) or step.op not in (target, target.overloadpacket):
        return
    if step.op is aten.to and target is not aten.to.dtype:
        return
    values, given = list(_nodes.arguments(node).values()), len(step.args)
    defaults = [each.default_value for each in target._schema.arguments]
    fits = len(values) >= given and values[given:] == defaults[given:]
    if fits and all(map(_nodes.is_sized, (node, *node.all_input_nodes))):
        named = {step.name: node} if step.name else {}
        yield from _all(step.args, values, {**found, **named, _STEPS: [*found[_STEPS], node]})


def _matches(pattern: Any, value: Any, found: Found) -> Iterator[Found]:
    if isinstance(pattern, Step):
        yield from _step_matches(pattern, value, found)
    elif isinstance(pattern, Either):
        for choice in pattern.choices:
            yield from _matches(choice, value, found)
    elif isinstance(pattern, str):
        if found.get(pattern, value) == value:
            yield {**found, pattern: value}
    elif isinstance(pattern, list):
        if isinstance(value, (list, tuple)) and len(value) == len(pattern):
            yield from _all(pattern, value, found)
    elif isinstance(pattern, float):
        if isinstance(value, (int, float)) and math.isclose(value, pattern, rel_tol=1e-7):
            yield found
    elif pattern(value) if callable(pattern) else pattern == value:
        yield found


def matches(pattern: Any, node: Any) -> Iterator[Found]:
    return _matches(pattern, node, {_STEPS: []})


def check_replaceable(op: str, found: Found) -> None:
    """Raise DeclinedError unless the match may be computed in one step, at its last node."""
    last, *others = steps = found[_STEPS]
    for node in others:
        readers = [user for user in node.users if user not in steps]
        is_view = node.target in (aten.slice.Tensor, aten.permute.default, aten.reshape.default)
        if readers and not is_view:
            raise DeclinedError(op, f"a step inside it has another reader: {_name_of(readers[0])}")
    node, left = last, set(others) - {last}
    while left:
        node = node.prev
        left.discard(node)
        if _nodes.written(node):
            raise DeclinedError(op, f"{_name_of(node)} writes between its steps")


def _name_of(node: Node) -> str:
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    return "the caller" if name in ("pin", "output") else name
