"""The spellings of a cache write, which all become write_rows on matrices of rows.

The core's pattern then sees a norm and a rotation of the columns of one matrix.
"""

import math
from typing import Any

import torch
from torch.fx import Node

from latentops.graph import _host
from latentops.graph._editor import Editor
from latentops.graph._nodes import arguments, aten, fake, is_sized, numel, shape
from latentops.graph._sizes import Size, size_of, varies
from latentops.graph._tidy import is_rigid

_WRITES = (aten.index_put_.default, aten.index_copy_.default, aten.copy_.default)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_Index = Node | None  # None takes the whole axis


def _same_rows(node: Any) -> Any:
    """Look through the views that keep each row, and their order."""
    while node.target in (aten.reshape.default, aten.permute.default) and not is_rigid(
        node.args[0]
    ):
        source = node.args[0]
        order = node.args[1] if node.target is aten.permute.default else []
        moved = [axis for axis in order if shape(source)[axis] != 1]
        if shape(source)[-1:] != shape(node)[-1:] or moved != sorted(moved):
            break
        node = source
    return node


def _uncast(node: Any, dtype: torch.dtype) -> Any:
    node = _same_rows(node)
    is_cast = (
        node.target is aten.to.dtype and fake(node).dtype == dtype and not is_rigid(node.args[0])
    )
    return _same_rows(node.args[0]) if is_cast and fake(node.args[0]).dtype in _FLOATS else node


def _parts(value: Node, dtype: torch.dtype) -> list[Any]:
    """Return the norm or the rotation that `value` holds, or both side by side, or nothing."""
    whole = _uncast(value, dtype)
    is_joined = whole.target is aten.cat.default and arguments(whole)["dim"] in (
        -1,
        fake(whole).ndim - 1,
    )
    parts = [_uncast(part, dtype) for part in whole.args[0]] if is_joined else [whole]
    return parts if all(part.target in (_host.rms_norm, _host.rope) for part in parts) else []


def _as_rows(editor: Editor, node: Any) -> Node:
    node = _same_rows(node)
    *outer, width = shape(node)
    if node.target is aten.slice.Tensor and node.args[1:2] == (len(outer),):
        source, _, begin, end, *step = node.args
        if (
            step in ([], [1])
            and not is_rigid(source)
            and not varies([begin, end, shape(source)[-1]])
        ):
            return editor.slice(_as_rows(editor, source), 1, begin, end)
    return editor.reshape(node, [math.prod(outer), width])


def _on_rows(editor: Editor, offer: Any) -> Node:
    """Do a norm or a rotation on a matrix instead."""
    given = dict(offer.kwargs)
    with editor.before(offer):
        for name in given.keys() & {"cos", "sin"}:
            if numel(given[name]) != numel(offer):
                given[name] = editor.add(aten.expand.default, given[name], shape(offer))
        given.update(
            {name: _as_rows(editor, given[name]) for name in ("x", "cos", "sin") if name in given}
        )
        rows = editor.offer(offer.target, **given)
        editor.replace(offer, editor.reshape(rows, shape(offer)))
    return rows


def _target(node: Node) -> tuple[Node, list[_Index], Node]:
    """Return the cache, an index for each axis but its last, and the value."""
    given = arguments(node)
    cache = given["self"]
    if node.target is aten.index_put_.default:
        indices, value = list(given["indices"]), given["values"]
    elif node.target is aten.index_copy_.default:
        axis = given["dim"] % max(fake(cache).ndim, 1)
        indices, value = [*[None] * axis, given["index"]], given["source"]
    else:
        indices, value = [], given["src"]
    return cache, indices + [None] * (fake(cache).ndim - 1 - len(indices)), value


def _picked(cache: Node, indices: list[_Index]) -> list[Size] | None:
    """Return the shape of the rows that the indices pick, if they are of a kind that we follow."""
    given = [index for index in indices if index is not None]
    if any(fake(index).dtype not in (torch.int32, torch.int64) for index in given):
        return None
    if len(given) == 2:
        return list(map(size_of, torch.broadcast_shapes(*(fake(each).shape for each in given))))
    sizes = zip(indices, shape(cache), strict=False)
    return [n for index, size in sizes for n in ([size] if index is None else shape(index))]


def _slots(editor: Editor, cache: Node, indices: list[_Index]) -> Node:
    device, numbers = fake(cache).device, []
    for index, size in zip(indices, shape(cache), strict=False):
        if index is None:
            numbers.append(editor.add(aten.arange.default, size, device=device))
        else:
            numbers.append(editor.add(_host.wrap_index, index, size))
    slots = numbers[0]
    if len(numbers) == 2:
        if None in indices:
            slots = editor.reshape(slots, [*shape(slots), *[1] * fake(numbers[1]).ndim])
        slots = editor.add(aten.add.Tensor, numbers[1], slots, alpha=shape(cache)[1])
    return editor.reshape(slots, [numel(slots)])


def _write(editor: Editor, node: Node, known_slots: dict[Any, Node]) -> None:
    cache, indices, value = _target(node)
    if len(indices) != fake(cache).ndim - 1 or arguments(node).get("accumulate"):
        return
    # A head axis of size 1 holds no more rows.
    while len(indices) > 2 and indices[-1] is None and shape(cache)[len(indices) - 1] == 1:
        indices.pop()
    outer = shape(cache)[: len(indices)]
    if len(indices) == 3 and indices[1] is None and outer[1] == 1:
        del indices[1], outer[1]
    if (
        len(indices) not in (1, 2)
        or fake(cache).dtype not in _FLOATS
        or not (parts := _parts(value, fake(cache).dtype))
    ):
        return
    width = shape(cache)[-1]
    if fake(cache).stride(-1) != 1 or numel(cache) == 0 or len(set(parts)) < len(parts):
        return
    if any(fake(each).device != fake(cache).device for each in node.all_input_nodes):
        return
    paged = editor.reshape(cache, [*outer, width])
    picked = _picked(paged, indices)
    # A trace does not compare the sizes of an index and of the values that it places.
    if picked is None or not editor.symbols.assume_equal(
        [n for n in shape(value) if n != 1], [n for n in (*picked, width) if n != 1]
    ):
        return
    if shape(value)[-1:] != [width] or varies(width):
        return
    key = (*indices, *outer)
    if key not in known_slots or any(index and is_rigid(index) for index in indices):
        known_slots[key] = _slots(editor, paged, indices)
    paged, begin = editor.reshape(paged, [1, *outer, width][-3:]), 0
    for rows in [_on_rows(editor, part) for part in parts]:
        columns = editor.slice(paged, 2, begin, begin + shape(rows)[1])
        editor.graph.call_function(_host.write_rows, (columns, rows, known_slots[key])).meta.update(
            nn_module_stack=node.meta.get("nn_module_stack", {})
        )
        begin += shape(rows)[1]
    node.replace_all_uses_with(cache)
    editor.erase(node)


def cache_writes(editor: Editor) -> None:
    known_slots: dict[Any, Node] = {}
    for node in list(editor.graph.nodes):
        if node.target in _WRITES and all(map(is_sized, node.all_input_nodes)):
            with editor.before(node), editor.noting_refusal(node):
                _write(editor, node, known_slots)
