"""Rewrites that make new weights from the model's. The `fold` pass then computes those once."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Node

from latentops import _native
from latentops.graph import _host
from latentops.graph._editor import DeclinedError, Editor
from latentops.graph._nodes import CALL, arguments, aten, fake, shape, stage_of
from latentops.graph._tidy import is_rigid, root_of


def batch_norm(editor: Editor, node: Node) -> Node | None:
    """In inference it is x * scale + shift, for each channel, which a convolution can absorb."""
    if node.target is not aten.batch_norm.default:
        return None
    norm = arguments(node)
    conv = norm["input"]
    if norm["training"] or conv.target not in (aten.conv2d.default, aten.conv2d.padding):
        return None
    given = arguments(conv)
    parameters = *conv.all_input_nodes[1:], *node.all_input_nodes[1:]
    if len(conv.users) > 1 or fake(conv).ndim != 4:
        return None
    if is_rigid(given["input"]) or any(stage_of(each) == CALL for each in parameters):
        return None
    dtype = fake(conv).dtype

    def wide(value: Any, absent: float = 0) -> Any:
        return (
            absent
            if value is None
            else editor.cast(value, torch.promote_types(dtype, torch.float32))
        )

    variance = editor.add(aten.add.Tensor, wide(norm["running_var"]), norm["eps"])
    scale = editor.add(
        aten.mul.Tensor, editor.add(aten.rsqrt.default, variance), wide(norm["weight"], 1)
    )
    mean = editor.add(aten.sub.Tensor, wide(norm["running_mean"]), wide(given["bias"]))
    shift = editor.add(aten.neg.default, editor.add(aten.mul.Tensor, mean, scale))
    bias = editor.add(aten.add.Tensor, shift, wide(norm["bias"]))
    scale = editor.reshape(scale, [*shape(scale), 1, 1, 1])
    weight = editor.add(aten.mul.Tensor, wide(given["weight"]), scale)
    given |= {"weight": editor.cast(weight, dtype), "bias": editor.cast(bias, dtype)}
    folded = editor.add(conv.target, *given.values())
    folded.meta |= {
        key: conv.meta[key] for key in conv.meta.keys() & {"nn_module_stack", "magnified_by"}
    }
    return folded


def _format_for(product: Node, wanted: str | None) -> str | None:
    """Return the format to pack its weight in, or None to read that where it lies.

    Packing is about a tenth faster, but doubles the weights' memory, and the copy can go stale
    after a write that torch does not count. A weight that is computed is a copy in any case.
    """
    given = arguments(product)
    if wanted is not None and given["activations"] == "auto":
        block, _ = _native.GGUF_BLOCKS.get(wanted, (1, 0))  # the columns that share a scale
        if given["weight_columns"] % block != 0:
            raise DeclinedError("pack_weight", f"{wanted} needs a multiple of {block} columns")
        return wanted
    is_copy = root_of(given["weight"]).op == "call_function"
    return "fp32" if is_copy and fake(given["x"]).dtype == torch.float32 else None


def _pack(editor: Editor, products: list[Node], format: str) -> None:
    """Replace products of one x with a single one, whose weight has all their rows."""
    given, rows = arguments(products[0]), [shape(each)[-1] for each in products]
    for name in ("weight", "bias") if len(products) > 1 else ():
        if given[name] is not None:
            given[name] = editor.add(aten.cat.default, [each.kwargs[name] for each in products])
    packed = editor.add(torch.ops.latentops.pack_weight.default, given["weight"], format)
    given |= {"weight": packed, "weight_format": format, "weight_rows": sum(rows)}
    whole = editor.offer(_host.linear, **given)
    parts = [editor.slice(whole, -1, sum(rows[:i]), sum(rows[: i + 1])) for i in range(len(rows))]
    for product, part in zip(products, parts, strict=True):
        editor.replace(product, part)


def pack_matrices(editor: Editor, wanted: str | None) -> None:
    """Where products of one value are packed, as for queries, keys and values, they become one."""
    steps = [node for node in editor.graph.nodes if node.op == "call_function"]
    # So that the first product of a group can read the weights of the others.
    if first_of_a_call := next((node for node in steps if stage_of(node) == CALL), None):
        for node in steps:
            if stage_of(node) < CALL:
                first_of_a_call.prepend(node)
    groups = defaultdict(list)
    for node in editor.graph.nodes:
        with editor.noting_refusal(node):
            if node.target is _host.linear and (format := _format_for(node, wanted)):
                given = arguments(node)
                is_alone = given.keys() & {"residual", "nonlinearity"} or is_rigid(given["x"])
                has_late_bias = given["bias"] is not None and stage_of(given["bias"]) == CALL
                is_alone = is_alone or has_late_bias or stage_of(node) < CALL
                kind = given["x"], given["activations"], given["bias"] is None
                groups[format, node if is_alone else kind].append(node)
    for (format, _), products in groups.items():
        with editor.before(products[0]):
            _pack(editor, products, format)
