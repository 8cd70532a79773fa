"""The spellings of the three rotary styles."""

from typing import Any

import torch
from torch.fx import Node

from latentops.graph import _host
from latentops.graph._editor import Editor
from latentops.graph._match import (
    Either,
    Found,
    Step,
    add,
    anything,
    check_replaceable,
    matches,
    mul,
)
from latentops.graph._nodes import arguments, aten, fake, shape
from latentops.graph._sizes import varies
from latentops.graph._tidy import is_rigid


def _joined(a: Any, b: Any) -> Either:
    """Side by side, or in turns."""
    stacked = Step(aten.stack, [a, b], "axis", name="stacked")
    return Either(Step(aten.cat, [a, b], "axis"), Step(aten.reshape, stacked, anything))


# x * cos + (-b, a) * sin
_WHOLE = add(mul("x", "cos"), mul(_joined(Step(aten.neg, "b"), "a"), "sin"))
# (a * cos - b * sin, b * cos + a * sin)
_IN_PARTS = _joined(
    Step(aten.sub, mul("a", "cos"), mul("b", "sin")), add(mul("b", "cos"), mul("a", "sin"))
)
_COMPLEX = Step(
    aten.reshape,
    Step(aten.view_as_real, mul(Step(aten.view_as_complex, "pairs"), "turn")),
    anything,
)
_SORTED = Step(aten.reshape, Step(aten.permute, Step(aten.reshape, "x", "split"), "axes"), anything)


def _columns(node: Any) -> tuple[Node, range] | None:
    """Return the tensor whose last axis it picks from, and what it picks."""
    target = getattr(node, "target", None)
    if target not in (aten.slice.Tensor, aten.select.int):
        return None
    given = arguments(node)
    x = given["self"]
    if given["dim"] not in (-1, fake(x).ndim - 1) or varies([given, shape(x)[-1]]):
        return None
    if target is aten.slice.Tensor:
        return x, range(shape(x)[-1])[given["start"] : given["end"] : given["step"]]
    if x.target is not aten.reshape.default or shape(x)[-1] != 2 or is_rigid(x.args[0]):
        return None
    whole = x.args[0]
    is_split = shape(whole)[:-1] == shape(x)[:-2] and not varies(shape(whole)[-1])
    return (whole, range(given["index"] % 2, shape(whole)[-1], 2)) if is_split else None


def _style(found: Found) -> tuple[Node, str] | None:
    """Return what is rotated, and how."""
    a, b = _columns(found["a"]), _columns(found["b"])
    if a is None or b is None or a[0] is not b[0]:
        return None
    x, width, in_turns = a[0], shape(a[0])[-1], "stacked" in found
    if found["axis"] not in (-1, fake(x).ndim - 1 + in_turns) or width % 2 != 0:
        return None
    if (a[1], b[1]) == (range(0, width, 2), range(1, width, 2)):
        return x, "pairs" if in_turns else "pairs_to_halves"
    is_halves = (a[1], b[1]) == (range(width // 2), range(width // 2, width))
    return (x, "halves") if is_halves and not in_turns else None


def _unsorted(x: Node) -> Node | None:
    """Return the tensor whose even columns, and then odd ones, x holds."""
    *outer, width = shape(x)
    for found in matches(_SORTED, x):
        rank, source = len(outer), found["x"]
        is_swap = found["axes"] == [*range(rank), rank + 1, rank]
        if is_swap and found["split"] == [*outer, width // 2, 2] and not is_rigid(source):
            return source if not is_rigid(x) else None
    return None


def _offer(editor: Editor, node: Node, x: Node, cos: Node, sin: Node, style: str) -> Node:
    if style == "halves" and (source := _unsorted(x)) is not None:
        x, style = editor.reshape(source, shape(x)), "pairs_to_halves"
    dtype = fake(node).dtype
    cos, sin = (a if fake(a).dtype == dtype else editor.cast(a, torch.float32) for a in (cos, sin))
    return editor.offer(_host.rope, x=editor.cast(x, dtype), cos=cos, sin=sin, rope=style)


def _doubled(editor: Editor, angles: Node, style: str) -> Node:
    if style != "pairs":
        return editor.add(aten.cat.default, [angles, angles], -1)
    return editor.add(aten.repeat_interleave.self_int, angles, 2, -1)


def _are_angles(found: Found, width: int) -> bool:
    angles = found["cos"], found["sin"]
    return all(isinstance(each, Node) and shape(each)[-1:] == [width] for each in angles)


def rotation(editor: Editor, node: Node) -> Node | None:
    for found in matches(Either(_WHOLE, _IN_PARTS), node):
        x, style = _style(found) or (None, "")
        if x is None or shape(x) != shape(node):
            continue
        is_whole = "x" in found
        if is_whole and (found["x"] is not x or style == "pairs_to_halves"):
            continue
        if _are_angles(found, shape(x)[-1] // (1 if is_whole else 2)):
            check_replaceable("rope", found)
            cos, sin = (
                found[a] if is_whole else _doubled(editor, found[a], style) for a in ("cos", "sin")
            )
            return _offer(editor, node, x, cos, sin, style)
    return None


def complex_rotation(editor: Editor, node: Node) -> Node | None:
    for found in matches(_COMPLEX, node):
        pairs, turn = found["pairs"], found["turn"]
        if not isinstance(turn, Node) or not fake(turn).is_complex() or fake(node).ndim == 0:
            continue
        if shape(pairs) != [*shape(node)[:-1], *shape(turn)[-1:], 2] or is_rigid(pairs):
            continue
        check_replaceable("rope", found)
        for view in (_host.pin, aten.reshape.default):
            if pairs.target is view and not is_rigid(pairs.args[0]):
                pairs = pairs.args[0]
        parts = (editor.add(part, turn) for part in (aten.real.default, aten.imag.default))
        cos, sin = (_doubled(editor, part, "pairs") for part in parts)
        return _offer(editor, node, editor.reshape(pairs, shape(node)), cos, sin, "pairs")
    return None
