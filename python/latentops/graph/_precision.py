"""Runs the products of an fp32 model in a 16-bit type.

Each product's result is widened again, so every other step, such as a norm, a softmax or a residual
sum, stays in fp32. Between two products the casts cancel, across views and activations.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from latentops.graph import _host
from latentops.graph._editor import Editor
from latentops.graph._nodes import arguments, aten, fake, shape
from latentops.graph._tidy import aten_name, is_rigid

_MATRIX_PRODUCTS = (aten.matmul.default, aten.mm.default, aten.bmm.default)
_PRODUCTS = {
    getattr(aten, name).default
    for name in ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv3d")
}
_PRODUCTS |= {aten.conv_transpose2d.input, aten.einsum.default}
# The arguments to narrow. A convolution's weights are packed from fp32.
_OFFERS = {_host.attention: ("q", "k", "v"), _host.conv2d_3x3: ("x",), _host.conv2d: ("x",)}
_PASSED = (aten.reshape.default, aten.permute.default, aten.slice.Tensor, _host.gelu, _host.silu)
_TO_SOFTMAX = (*_PASSED, aten.to.dtype, aten.masked_fill.Scalar, aten.softmax.int)
_SCORING = (*_MATRIX_PRODUCTS, aten.baddbmm.default, aten.einsum.default)
_PERIODIC = {"sin", "cos", "tan", "polar", "remainder", "fmod", "frac"}


def _einsum_terms(equation: str, operands: Sequence[Node]) -> int:
    given, arrow, kept = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for letters, operand in zip(given.split(","), operands, strict=True):
        first, _, last = letters.partition("...")
        axes = dict(zip(first, shape(operand), strict=False))
        axes |= zip(last[::-1], shape(operand)[::-1], strict=False)
        sizes |= {letter: max(size, sizes.get(letter, 0)) for letter, size in axes.items()}
    return math.prod(
        size
        for letter, size in sizes.items()
        if (letter not in kept if arrow else given.count(letter) > 1)
    )


def _is_outer(node: Node) -> bool:
    """An outer product, such as that of positions and frequencies, has no sum to speed up."""
    if node.target not in _PRODUCTS and node.target is not _host.conv2d:
        return False
    given = arguments(node)
    if node.target is aten.einsum.default:
        return _einsum_terms(given["equation"], given["tensors"]) == 1
    if node.target is aten.conv_transpose2d.input:
        channels, _, height, width = shape(given["weight"])
        return bool(channels * height * width == given["groups"])
    if "weight" in given:  # Its first axis is the result's channels, unless it is a vector.
        return math.prod(shape(given["weight"])[1:] or shape(given["weight"])) == 1
    return shape(given.get("mat1") or given.get("batch1") or given["self"])[-1] == 1


def _steps_before(ends: list[Node], passes: Callable[[Node], bool]) -> set[Node]:
    """Return the steps whose results reach one of `ends` through steps that pass them on."""
    left, found = [each for end in ends for each in end.all_input_nodes], set()
    while left:
        node = left.pop()
        if node not in found and passes(node):
            left += node.all_input_nodes
        found.add(node)
    return found


def _leads_to_softmax(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target in _TO_SOFTMAX


def _is_periodic(node: Node) -> bool:
    name = aten_name(node).removesuffix("_")
    return name in _PERIODIC or (name == "exp" and fake(node).is_complex())


def _is_product(node: Node) -> bool:
    return node.target in _PRODUCTS or node.target in (_host.conv2d, _host.conv2d_3x3)


def _has_a_window(node: Node) -> bool:
    """Such a convolution filters a signal, as before a vocoder's sines. It encodes no position."""
    weight = arguments(node).get("weight")
    return weight is not None and math.prod(shape(weight)[2:]) > 1


def _kept_in_fp32(editor: Editor) -> set[Node]:
    """fp16 may not hold a softmax's scores or masks, and an angle loses its phase in 16 bits."""
    nodes = list(editor.graph.nodes)
    softmaxes = [node for node in nodes if node.target is aten.softmax.int]
    scores = _steps_before(softmaxes, _leads_to_softmax)
    angles = _steps_before(list(filter(_is_periodic, nodes)), lambda node: not _is_product(node))
    return {node for node in scores if node.target in _SCORING} | {
        node for node in angles if _is_product(node) and not _has_a_window(node)
    }


def lower_precision(editor: Editor, low: torch.dtype) -> None:
    kept = _kept_in_fp32(editor)

    def narrow_form(node: Any) -> Any:
        is_widened = node.target is aten.to.dtype and fake(node.args[0]).dtype == low
        return node.args[0] if is_widened and not is_rigid(node.args[0]) else None

    def narrow(node: Any) -> Any:
        is_wide = fake(node).dtype == torch.float32
        return narrow_form(node) or editor.cast(node, low) if is_wide else node

    def rule(editor: Editor, node: Node) -> Node | None:
        if fake(node).dtype != torch.float32 or is_rigid(node) or "keeps_precision" in node.meta:
            return None
        if node in kept or _is_outer(node):
            return None
        args: Any
        if node.target in _OFFERS:
            names = _OFFERS[node.target]
            args, kwargs = (), {k: narrow(v) if k in names else v for k, v in node.kwargs.items()}
        elif node.target is aten.scaled_dot_product_attention.default:  # but for its mask
            args, kwargs = (*map(narrow, node.args[:3]), *node.args[3:]), node.kwargs
        elif node.target in _PRODUCTS or (
            node.target in _PASSED and narrow_form(node.all_input_nodes[0])
        ):
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), narrow)
        else:
            return None
        return editor.cast(editor.add(node.target, *args, **kwargs), torch.float32)

    editor.sweep(rule)
