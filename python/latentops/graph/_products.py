"""The products in a graph: how many terms each one sums, and so how much work it is."""

import math
from collections.abc import Sequence

from torch.fx import Node

from latentops.graph import _host
from latentops.graph._nodes import arguments, aten, is_sized, numel, shape
from latentops.graph._sizes import Size

PRODUCTS = {
    getattr(aten, name).default
    for name in ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv3d")
}
PRODUCTS |= {aten.conv_transpose2d.input, aten.einsum.default}
_CONVOLUTIONS = (aten.conv2d.default, aten.conv2d.padding, _host.conv2d, _host.conv2d_3x3)
_TRANSPOSED = (
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
)


def _einsum_terms(equation: str, operands: Sequence[Node]) -> Size:
    given, arrow, kept = equation.replace(" ", "").partition("->")
    sizes: dict[str, Size] = {}
    for letters, operand in zip(given.split(","), operands, strict=True):
        first, _, last = letters.partition("...")
        axes = dict(zip(first, shape(operand), strict=False))
        axes |= zip(last[::-1], shape(operand)[::-1], strict=False)
        sizes |= {letter: size for letter, size in axes.items() if size != 1}
    return math.prod(
        size
        for letter, size in sizes.items()
        if (letter not in kept if arrow else given.count(letter) > 1)
    )


def is_product(node: Node) -> bool:
    return node.target in PRODUCTS or node.target in (*_CONVOLUTIONS, *_TRANSPOSED, _host.linear)


def terms_of(node: Node) -> Size:
    """Return the number of products that each value of its result sums, or 0 for another step."""
    if not (is_product(node) and all(map(is_sized, (node, *node.all_input_nodes)))):
        return 0
    given = arguments(node)
    if node.target is _host.linear:
        return given["weight_columns"]
    if node.target is aten.einsum.default:
        return _einsum_terms(given["equation"], given["tensors"])
    if node.target in _TRANSPOSED:  # on average
        channels, _, *window = shape(given["weight"])
        return max(channels * math.prod(window) // given["groups"] // math.prod(given["stride"]), 1)
    if "weight" in given:  # Its first axis is the result's channels, unless it is a vector.
        return math.prod(shape(given["weight"])[1:] or shape(given["weight"]))
    return shape(given.get("mat1") or given.get("batch1") or given["self"])[-1]


def operations_of(node: Node) -> Size:
    """Return those of a product or of attention, in the direct form. A multiply-add is two."""
    if not all(map(is_sized, (node, *node.all_input_nodes))):
        return 0
    if node.target in (_host.attention, aten.scaled_dot_product_attention.default):
        q, k, v = (shape(each) for each in list(arguments(node).values())[:3])
        keys = k[1 if node.target is _host.attention else -2]
        return 2 * math.prod(q[:-1]) * keys * (q[-1] + v[-1])
    return 2 * numel(node) * terms_of(node)
