"""The spellings of attention: torch's own operator, and the softmax between two products."""

import math
from typing import Any

import torch
from torch.fx import Node

from latentops.graph import _host
from latentops.graph._editor import DeclinedError, Editor
from latentops.graph._match import Either, Step, anything, check_replaceable, matches, maybe_cast
from latentops.graph._nodes import arguments, aten, fake, numel, shape, written
from latentops.graph._sizes import varies
from latentops.graph._tidy import is_rigid

_SWAP = [0, 2, 1, 3]
_PRODUCT = Either(Step(aten.matmul, "q", "keys"), Step(aten.bmm, "q", "keys"))
_SCALED = Either(
    Step(aten.mul, _PRODUCT, "factor"),
    Step(aten.mul, "factor", _PRODUCT),
    Step(aten.div, _PRODUCT, "divisor"),
    _PRODUCT,
)
_MASKED = Either(
    Step(aten.add, _SCALED, "bias"),
    Step(aten.masked_fill, _SCALED, "hidden", -math.inf),
    Step(aten.baddbmm, "bias", "q", "keys", 1, "factor"),
    Step(aten.baddbmm, anything, "q", "keys", 0, "factor"),
    _SCALED,
)
_WEIGHTS = maybe_cast(Step(aten.softmax, maybe_cast(_MASKED), "axis", anything))
_WRITTEN_OUT = Either(Step(aten.matmul, _WEIGHTS, "v"), Step(aten.bmm, _WEIGHTS, "v"))
_REPEATED = Step(
    aten.reshape, Step(aten.expand, Step(aten.reshape, "x", "split"), anything), anything
)
_INTERLEAVED = Step(aten.repeat_interleave.self_int, "x", anything, Either(1, -3))


def _has_a_write_between(first: Node, last: Node) -> bool:
    while last is not first and not written(last):
        last = last.prev
    return last is not first


def _without_repeats(keys: Node, reader: Node) -> Node:
    """Undo the repeat of each head of keys for its group of queries.

    A repeat is a copy, so a cache that is written can stand in for it only until the next write.
    """
    for found in matches(Either(_REPEATED, _INTERLEAVED), keys):
        x: Node = found["x"]
        may_change = is_rigid(x) or is_rigid(keys)
        if fake(x).ndim != 4 or (may_change and _has_a_write_between(keys, reader)):
            continue
        batch, heads, length, width = shape(x)
        if "split" not in found:
            return x
        if varies([heads, shape(keys)[1]]):
            continue
        expanded = [batch, heads, shape(keys)[1] // max(heads, 1), length, width]
        if (
            found["split"] == [batch, heads, 1, length, width]
            and shape(keys.all_input_nodes[0]) == expanded
        ):
            return x if shape(keys) == [batch, heads * expanded[2], length, width] else keys
    return keys


def _offer(editor: Editor, node: Node, q: Node, k: Node, v: Node, **options: Any) -> Node:
    if all(fake(each).ndim == 3 for each in (q, k, v)):  # Each entry of the batch is a head.
        heads = (editor.reshape(each, [1, *shape(each)]) for each in (q, k, v))
        out = _offer(editor, node, *heads, **options)
        return editor.reshape(out, shape(out)[1:])
    if any(fake(each).ndim != 4 for each in (q, k, v)):
        raise DeclinedError("attention", "its inputs are not [batch, heads, tokens, width]")
    fewer_k, fewer_v = _without_repeats(k, node), _without_repeats(v, node)
    if shape(fewer_k)[1] == shape(fewer_v)[1]:
        k, v = fewer_k, fewer_v
    q, k, v = (editor.permute(each, _SWAP) for each in (q, k, v))
    return editor.permute(editor.offer(_host.attention, q=q, k=k, v=v, **options), _SWAP)


def attention(editor: Editor, node: Node) -> Node | None:
    if node.target is not aten.scaled_dot_product_attention.default:
        return None
    given = arguments(node)
    q, k, v = given["query"], given["key"], given["value"]
    if given["dropout_p"] != 0:
        raise DeclinedError("attention", "it has dropout")
    if given["is_causal"] and (shape(q)[-2] != shape(k)[-2] or given["attn_mask"] is not None):
        raise DeclinedError("attention", "it is causal, with a mask or with unequal lengths")
    options = {"scale": given["scale"], "causal": given["is_causal"], "mask": given["attn_mask"]}
    return _offer(editor, node, q, k, v, **options)


def written_out(editor: Editor, node: Node) -> Node | None:
    for found in matches(_WRITTEN_OUT, node):
        q, keys, mask = found["q"], found["keys"], found.get("bias")
        factor, divisor = found.get("factor", 1), found.get("divisor", 1)
        is_plain = all(isinstance(each, (int, float)) and each != 0 for each in (factor, divisor))
        if not is_plain or not isinstance(mask, Node | None):
            continue
        if (rank := fake(node).ndim) < 3 or fake(keys).ndim != rank:
            continue
        if found["axis"] not in (-1, rank - 1) or fake(found["v"]).ndim != rank:
            continue
        if shape(node)[:-1] != shape(q)[:-1] or fake(node).dtype != fake(q).dtype:
            continue
        if mask is not None and fake(mask).dtype not in (fake(q).dtype, torch.float32):
            continue
        check_replaceable("attention", found)
        if "hidden" in found:
            mask = editor.add(aten.logical_not.default, found["hidden"])
        if mask is not None and fake(mask).ndim < 2:
            mask = editor.reshape(mask, [1, numel(mask)])
        swap = [*range(rank - 2), rank - 1, rank - 2]
        transposed = next(matches(Step(aten.permute, "k", swap), keys), None)
        k = transposed["k"] if transposed else editor.permute(keys, swap)
        return _offer(
            editor, node, q, k, found["v"], scale=factor / divisor, causal=False, mask=mask
        )
    return None


def unrecognised(editor: Editor, node: Node) -> None:
    """Report a softmax that weighs something, unless a reason has been given already."""
    products = (aten.matmul.default, aten.bmm.default, aten.einsum.default)
    if node.target not in products or node in editor.declined:
        return
    weights = maybe_cast(Step(aten.softmax, anything, anything, anything))
    if any(any(matches(weights, each)) for each in node.all_input_nodes):
        raise DeclinedError("attention", "its products, scale or mask have an unknown spelling")
