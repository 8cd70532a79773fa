"""Runs the products of an fp32 model in a 16-bit type.

Each product's result is widened again, so every other step, such as a norm, a softmax or a residual
sum, stays in fp32. Between two products the casts cancel, across views and activations.
"""

from typing import Any

import torch
from torch.fx import Node

from latentops.graph import _host
from latentops.graph._editor import Editor
from latentops.graph._nodes import aten, fake
from latentops.graph._tidy import is_rigid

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


def _is_outer(node: Node) -> bool:
    """An outer product, such as that of positions and frequencies, has no sum to speed up."""
    if node.target is aten.einsum.default:
        given, arrow, kept = str(node.args[0]).partition("->")
        letters = list(filter(str.isalpha, given))
        return set(letters) <= set(kept) if arrow else len(set(letters)) == len(letters)
    return node.target in _MATRIX_PRODUCTS and fake(node.args[0]).shape[-1] == 1


def _scores(editor: Editor) -> set[Node]:
    """Return the products that lead to a softmax. fp16 may not hold their scores or masks."""
    left, found = list(editor.graph.find_nodes(op="call_function", target=aten.softmax.int)), set()
    while left:
        node = left.pop()
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if node not in found and (is_pointwise or node.target in _TO_SOFTMAX):
            left += node.all_input_nodes
        found.add(node)
    return {node for node in found if node.target in _SCORING}


def lower_precision(editor: Editor, low: torch.dtype) -> None:
    scores = _scores(editor)

    def narrow_form(node: Any) -> Any:
        is_widened = node.target is aten.to.dtype and fake(node.args[0]).dtype == low
        return node.args[0] if is_widened and not is_rigid(node.args[0]) else None

    def narrow(node: Any) -> Any:
        is_wide = fake(node).dtype == torch.float32
        return narrow_form(node) or editor.cast(node, low) if is_wide else node

    def rule(editor: Editor, node: Node) -> Node | None:
        if fake(node).dtype != torch.float32 or is_rigid(node) or "keeps_precision" in node.meta:
            return None
        if node in scores or _is_outer(node):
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
