"""Runs the products of an fp32 model in a 16-bit type.

Each product's result is widened again, so every other step, such as a norm, a softmax or a residual
sum, stays in fp32. Between two products the casts cancel, across views and activations.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from latentops.graph import _host
from latentops.graph._editor import Editor
from latentops.graph._nodes import arguments, aten, fake, shape
from latentops.graph._products import PRODUCTS, is_product, terms_of
from latentops.graph._tidy import aten_name, is_rigid

_MATRIX_PRODUCTS = (aten.matmul.default, aten.mm.default, aten.bmm.default)
# The arguments to narrow.
_OFFERS = {
    _host.attention: ("q", "k", "v"),
    _host.conv2d_3x3: ("x", "weight"),
    _host.conv2d: ("x", "weight"),
}
_PASSED = (aten.reshape.default, aten.permute.default, aten.slice.Tensor, _host.gelu, _host.silu)
_TO_SOFTMAX = (*_PASSED, aten.to.dtype, aten.masked_fill.Scalar, aten.softmax.int)
_SCORING = (*_MATRIX_PRODUCTS, aten.baddbmm.default, aten.einsum.default)
_PERIODIC = {"sin", "cos", "tan", "polar", "remainder", "fmod", "frac"}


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


def _has_a_window(node: Node) -> bool:
    """Such a convolution filters a signal, as before a vocoder's sines. It encodes no position."""
    weight = arguments(node).get("weight")
    return weight is not None and math.prod(shape(weight)[2:]) != 1


def mark_exact(editor: Editor) -> None:
    """Set `meta["keeps_precision"]` on the products that neither 16 bits nor small weights suit.

    fp16 may not hold a softmax's scores or masks, and an angle loses its phase in 16 bits. An outer
    product, such as that of positions and frequencies, has no sum to speed up.
    """
    nodes = list(editor.graph.nodes)
    softmaxes = [node for node in nodes if node.target is aten.softmax.int]
    scores = _steps_before(softmaxes, _leads_to_softmax)
    angles = _steps_before(list(filter(_is_periodic, nodes)), lambda node: not is_product(node))
    for node in filter(is_product, nodes):
        is_score = node in scores and node.target in _SCORING
        if is_score or (node in angles and not _has_a_window(node)) or terms_of(node) == 1:
            node.meta["keeps_precision"] = True


def lower_precision(editor: Editor, low: torch.dtype) -> None:
    def narrow_form(node: Any) -> Any:
        is_widened = node.target is aten.to.dtype and fake(node.args[0]).dtype == low
        return node.args[0] if is_widened and not is_rigid(node.args[0]) else None

    def narrow(node: Any) -> Any:
        is_wide = fake(node).dtype == torch.float32
        return narrow_form(node) or editor.cast(node, low) if is_wide else node

    def rule(editor: Editor, node: Node) -> Node | None:
        if fake(node).dtype != torch.float32 or is_rigid(node) or "keeps_precision" in node.meta:
            return None
        args: Any
        if node.target in _OFFERS:
            names = _OFFERS[node.target]
            args, kwargs = (), {k: narrow(v) if k in names else v for k, v in node.kwargs.items()}
        elif node.target is aten.scaled_dot_product_attention.default:  # but for its mask
            args, kwargs = (*map(narrow, node.args[:3]), *node.args[3:]), node.kwargs
        elif node.target in PRODUCTS or (
            node.target in _PASSED and narrow_form(node.all_input_nodes[0])
        ):
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), narrow)
        else:
            return None
        return editor.cast(editor.add(node.target, *args, **kwargs), torch.float32)

    editor.sweep(rule)
