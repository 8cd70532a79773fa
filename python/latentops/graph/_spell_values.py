"""The spellings of activations, norms and convolution."""

import math
from typing import Any

import torch
from torch.fx import Node

from latentops.graph import _host
from latentops.graph._editor import DeclinedError, Editor
from latentops.graph._match import (
    Either,
    Found,
    Step,
    add,
    check_replaceable,
    matches,
    maybe_cast,
    mul,
    product,
)
from latentops.graph._nodes import arguments, aten, fake, numel, shape
from latentops.graph._tidy import is_rigid

_CUBE = Either(mul(0.044715, Step(aten.pow, "x", 3.0)), mul(product(0.044715, "x", "x"), "x"))
_ROOT = math.sqrt(2 / math.pi)
_TANH = Step(
    aten.tanh,
    Either(mul(_ROOT, add("x", _CUBE)), product(_ROOT, "x", add(1.0, product(0.044715, "x", "x")))),
)
_ERF = Step(aten.erf, Either(Step(aten.div, "x", math.sqrt(2)), mul("x", math.sqrt(0.5))))
_ACTIVATIONS: list[tuple[Any, Any, dict[str, str]]] = [
    (product(0.5, "x", add(1.0, _TANH)), _host.gelu, {"approximate": "tanh"}),
    (product(0.5, "x", add(1.0, _ERF)), _host.gelu, {"approximate": "none"}),
    (Either(Step(aten.silu, "x"), mul("x", Step(aten.sigmoid, "x"))), _host.silu, {}),
]

_SQUARE = Either(Step(aten.pow, "x", 2.0), Step(aten.mul, "x", "x"), Step(aten.square, "x"))
_VARIANCE = add(Step(aten.mean, _SQUARE, ["axis"], True), "epsilon")
_NORMED = Either(
    mul("x", Either(Step(aten.rsqrt, _VARIANCE), Step(aten.pow, _VARIANCE, -0.5))),
    Step(aten.div, "x", Step(aten.sqrt, _VARIANCE)),
)
# T5 takes the variance of a widened copy, and scales the original.
_WIDE_VARIANCE = add(
    Step(aten.mean, Step(aten.pow, maybe_cast("x"), 2.0), ["axis"], True), "epsilon"
)
_RMS_NORM = Either(_NORMED, mul("x", Step(aten.rsqrt, _WIDE_VARIANCE)))


def activation(editor: Editor, node: Node) -> Node | None:
    if node.target is aten.gelu.default:
        return editor.offer(_host.gelu, x=node.args[0], approximate=arguments(node)["approximate"])
    for pattern, function, options in _ACTIVATIONS:
        for found in matches(pattern, node):
            check_replaceable(function.__name__, found)
            return editor.offer(function, x=found["x"], **options)
    return None


def _offer_rms_norm(
    editor: Editor, node: Node, x: Node, gamma: Node | None, epsilon: float
) -> Node:
    width = shape(x)[-1]
    if gamma is None:
        gamma = editor.add(aten.ones.default, [width], dtype=torch.float32, device=fake(x).device)
    if fake(gamma).dtype != fake(x).dtype:
        gamma = editor.cast(gamma, torch.float32)
    if fake(x).dtype != fake(node).dtype:
        x = editor.cast(x, torch.promote_types(fake(x).dtype, fake(node).dtype))
    normed = editor.offer(
        _host.rms_norm, x=x, gamma=editor.reshape(gamma, [width]), epsilon=epsilon
    )
    return editor.cast(normed, fake(node).dtype)


def _is_along_rows(found: Found) -> bool:
    rank = fake(found["x"]).ndim
    return (
        rank > 0 and found["axis"] in (-1, rank - 1) and isinstance(found["epsilon"], (int, float))
    )


def scaled_rms_norm(editor: Editor, node: Node) -> Node | None:
    for found in matches(mul("gamma", maybe_cast(_RMS_NORM)), node):
        x, gamma = found["x"], found["gamma"]
        if not _is_along_rows(found) or not isinstance(gamma, Node) or shape(node) != shape(x):
            continue
        if shape(gamma)[-1:] == [numel(gamma)] == shape(x)[-1:]:
            try:
                check_replaceable("rms_norm", found)
            except DeclinedError:
                return None  # The norm alone may still be replaced.
            return _offer_rms_norm(editor, node, x, gamma, found["epsilon"])
    return None


def plain_rms_norm(editor: Editor, node: Node) -> Node | None:
    for found in filter(_is_along_rows, matches(_RMS_NORM, node)):
        check_replaceable("rms_norm", found)
        return _offer_rms_norm(editor, node, found["x"], None, found["epsilon"])
    return None


def norm(editor: Editor, node: Node) -> Node | None:
    if node.target not in (aten.layer_norm.default, aten.group_norm.default, aten.rms_norm.default):
        return None
    given = arguments(node)
    x, rank = given["input"], fake(node).ndim
    if len(given.get("normalized_shape", "1")) != 1:
        name = "layer_norm" if node.target is aten.layer_norm.default else "rms_norm"
        raise DeclinedError(name, "it normalises more than the last axis")
    if node.target is aten.rms_norm.default:
        epsilon = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
        return _offer_rms_norm(editor, node, x, given["weight"], epsilon)
    options = {"weight": given["weight"], "bias": given["bias"], "epsilon": given["eps"]}
    if node.target is aten.layer_norm.default:
        return editor.offer(_host.layer_norm, x=x, **options)
    x = editor.permute(x, [0, *range(2, rank), 1])
    normed = editor.offer(_host.group_norm, x=x, groups=given["num_groups"], **options)
    return editor.permute(normed, [0, rank - 1, *range(1, rank - 1)])


def convolution(editor: Editor, node: Node) -> Node | None:
    """Every convolution of images becomes channels-last, so that the layout lasts between ours."""
    if node.target not in (aten.conv2d.default, aten.conv2d.padding) or fake(node).ndim != 4:
        return None
    given = arguments(node)
    weights = {"weight": given["weight"], "bias": given["bias"]}
    stride, padding, dilation = (
        value if isinstance(value, str) else (list(value) * 2)[:2]
        for value in (given["stride"], given["padding"], given["dilation"])
    )
    if (step := node.meta.get("magnified_by")) and shape(given["weight"])[2:] != [1, 1]:
        if shape(given["weight"])[2:] == [3, 3]:
            raise DeclinedError("conv2d_3x3", f"{step} would magnify its rounding")
        return None  # Even another layout would change the order of torch's sums.
    x = editor.permute(given["input"], [0, 2, 3, 1])
    options = stride, padding, dilation, given["groups"]
    margin = 1 if padding in ([1, 1], "same") else 0 if padding in ([0, 0], "valid") else None
    out = None
    with editor.noting_refusal(node):
        if shape(given["weight"])[2:] == [3, 3]:
            if margin is None or (stride, dilation, given["groups"]) != ([1, 1], [1, 1], 1):
                reason = "it has a stride, a dilation, groups, or padding other than 0 or 1"
                raise DeclinedError("conv2d_3x3", reason)
            out = editor.offer(_host.conv2d_3x3, x=x, **weights, padding=margin)
    out = out or editor.add(_host.conv2d, x=x, **weights, options=options)
    return editor.permute(out, [0, 3, 1, 2])


def without_widening(editor: Editor, node: Node) -> Node | None:
    """Our operators compute in fp32 anyway, so a cast to that and back is no use."""
    inner: Any = node.args[0] if node.target is aten.to.dtype else None
    if inner is None or inner.target not in (_host.rms_norm, _host.rope) or len(inner.users) > 1:
        return None
    wide: Any = inner.kwargs["x"]
    if wide.target is not aten.to.dtype or fake(wide).dtype != torch.float32:
        return None
    if fake(wide.args[0]).dtype != fake(node).dtype or is_rigid(wide.args[0]):
        return None
    with editor.before(inner):
        return editor.offer(inner.target, **{**inner.kwargs, "x": wide.args[0]})
