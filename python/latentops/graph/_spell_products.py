"""The spellings of a product with a matrix of weights, and of the steps that its store can take."""

from typing import Any

from torch.fx import Node

from latentops.graph import _host
from latentops.graph._editor import Editor
from latentops.graph._match import Either, Step, matches
from latentops.graph._nodes import CALL, arguments, aten, fake, shape, stage_of
from latentops.graph._sizes import varies
from latentops.graph._tidy import is_rigid

# x times the transpose of a weight [N, K], or x times a matrix [K, N].
_PRODUCT = Either(
    Step(aten.linear, "x", "weight", "bias"),
    Step(aten.addmm, "bias", "x", "matrix"),
    Step(aten.matmul, "x", "matrix"),
    Step(aten.mm, "x", "matrix"),
)
_VIEWS = (aten.reshape.default, aten.permute.default)


def _offer(editor: Editor, node: Node, x: Node, weight: Node, bias: Node | None) -> Node:
    rows, columns = shape(weight)
    sizes = {"weight_format": "plain", "weight_rows": rows, "weight_columns": columns}
    activations = "exact" if "keeps_precision" in node.meta else "auto"
    return editor.offer(
        _host.linear, x=x, weight=weight, **sizes, bias=bias, activations=activations
    )


def _is_weight(node: Node) -> bool:
    sizes = shape(node)
    return stage_of(node) < CALL and not varies(sizes) and 0 not in sizes


def linear(editor: Editor, node: Node) -> Node | None:
    for found in matches(_PRODUCT, node):
        weight, bias = found.get("weight") or found["matrix"], found.get("bias")
        if fake(weight).ndim != 2 or not _is_weight(weight) or shape(found["x"])[-1] == 1:
            continue
        if "matrix" in found:
            weight = editor.permute(weight, [1, 0])
        if bias is None or shape(bias) == shape(weight)[:1]:
            return _offer(editor, node, found["x"], weight, bias)
    return None


def pointwise_convolution(editor: Editor, node: Node) -> Node | None:
    """A 1 x 1 convolution of a channels-last image is a product for each pixel that it reads."""
    if node.target is not _host.conv2d:
        return None
    x, weight, bias, (stride, padding, _, groups) = arguments(node).values()
    if shape(weight)[2:] != [1, 1] or groups != 1 or padding not in ([0, 0], "same", "valid"):
        return None
    if not _is_weight(weight) or shape(weight)[1] == 1:
        return None
    for axis, step in enumerate(stride, 1):
        x = x if step == 1 else editor.add(aten.slice.Tensor, x, axis, None, None, step)
    return _offer(editor, node, x, editor.reshape(weight, shape(weight)[:2]), bias)


def _open_product(value: Any) -> tuple[Node, list[Node]] | None:
    """Return the product that only this value shows, and the views from the value back to it."""
    views: list[Node] = []
    while isinstance(value, Node) and len(value.users) == 1 and not is_rigid(value):
        if value.target in (_host.linear, _host.conv2d_3x3):
            # It will move down to its last step, perhaps past a write.
            is_free = not any(map(is_rigid, value.all_input_nodes))
            return (value, views) if is_free and "nonlinearity" not in value.kwargs else None
        if value.target not in _VIEWS:
            break
        views.append(value)
        value = value.args[0]
    return None


def _with_step(editor: Editor, product: Any, views: list[Node], **step: Any) -> Node:
    result = editor.offer(product.target, **product.kwargs, **step)
    result.meta["nn_module_stack"] = product.meta["nn_module_stack"]
    for view in reversed(views):
        result = editor.add(view.target, result, *view.args[1:])
    return result


def _undo(editor: Editor, view: Any, value: Node) -> Node:
    if view.target is aten.reshape.default:
        return editor.reshape(value, shape(view.args[0]))
    axes = view.args[1]
    return editor.permute(value, sorted(range(len(axes)), key=axes.__getitem__))


def added_to_product(editor: Editor, node: Node) -> Node | None:
    if node.target is not aten.add.Tensor or arguments(node)["alpha"] != 1:
        return None
    a, b, _ = arguments(node).values()
    for sums, other in (a, b), (b, a):
        found = _open_product(sums)
        if found is None or not isinstance(other, Node) or other is sums:
            continue
        product, views = found
        # A product that is folded must stay so.
        if "residual" in product.kwargs or stage_of(product) < stage_of(other):
            continue
        if shape(other) == shape(sums) and fake(other).dtype == fake(product).dtype:
            for view in views:
                other = _undo(editor, view, other)
            return _with_step(editor, product, views, residual=other)
    return None


def activated_product(editor: Editor, node: Node) -> Node | None:
    names = {aten.relu.default: "relu", _host.silu: "silu", _host.gelu: "gelu"}
    if node.target not in names or (found := _open_product(node.all_input_nodes[0])) is None:
        return None
    suffix = "_tanh" if node.kwargs.get("approximate") == "tanh" else ""
    return _with_step(editor, *found, nonlinearity=names[node.target] + suffix)
