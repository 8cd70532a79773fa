"""Gives views and casts one spelling each, and frees the graph from its original strides.

Our operators change strides, and with them which steps are views. That is harmless for a value that
nothing writes. A value that is written is rigid, as are its views: it is pinned to its old strides
where it is made. Results are pinned too, as callers may rely on their strides.
"""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import GraphModule, Node

from latentops.graph import _host, _nodes
from latentops.graph._editor import Editor
from latentops.graph._nodes import arguments, aten, fake, is_sized, shape
from latentops.graph._sizes import size_of, varies

_RESHAPES = {"view", "_unsafe_view", "view_as", "reshape", "reshape_as", "flatten", "unflatten"}
_RESHAPES |= {"squeeze", "unsqueeze"}
_COPIES = {"clone", "contiguous", "detach", "alias", "to", "_to_copy", "type_as", "lift_fresh_copy"}
_SPLITS = {"split", "split_with_sizes", "chunk"}
_READ_STRIDES = {"as_strided", "as_strided_copy", "as_strided_scatter", "sym_stride"}
_NEED_STRIDES = {aten.view.dtype, aten.view_as_complex.default}


def aten_name(node: Any) -> str:
    is_aten = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
    return node.target.overloadpacket.__name__ if is_aten else ""


def is_rigid(node: Node) -> bool:
    return bool(root_of(node).meta.get("is_rigid"))


def root_of(node: Node) -> Node:
    """Return the node that owns its memory."""
    while (sources := _nodes.shared(node)) and "is_rigid" not in node.meta:
        if node.target is operator.getitem and not _nodes.shared(sources[0]):
            break
        node = sources[0]
    return node


def enables_gradients(module: GraphModule) -> bool:
    return any(
        getattr(node.target, "__name__", "") == "wrap_with_set_grad_enabled" and node.args[0]
        for each in module.modules()
        if isinstance(each, GraphModule)
        for node in each.graph.nodes
    )


def inline_modes(module: GraphModule) -> None:
    """Open the regions that only switch gradients, or switch autocast off."""
    graph = module.graph
    for node in graph.nodes:
        name = getattr(node.target, "__name__", "")
        if name == "wrap_with_set_grad_enabled":
            body, *given = node.args[1:]
        elif name == "wrap_with_autocast" and not node.args[2]:
            body, *given = node.args[4:]
        else:
            continue
        inner = getattr(module, body.target)
        inline_modes(inner)
        for each in inner.graph.nodes if name == "wrap_with_autocast" else ():
            each.meta["keeps_precision"] = True
        for part, child in inner.named_children():
            module.add_module(f"{body.target}_{part}", child)
            for reader in inner.graph.find_nodes(op="get_attr", target=part):
                reader.target = f"{body.target}_{part}"
        known = dict(zip(inner.graph.find_nodes(op="placeholder"), given, strict=True))
        with graph.inserting_before(node):
            results: Any = graph.graph_copy(inner.graph, known)
        for user in list(node.users) if isinstance(results, (tuple, list)) else ():
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        if isinstance(results, Node):
            node.replace_all_uses_with(results)
        graph.erase_node(node)


def _out_of_place(editor: Editor, node: Node) -> Node | None:
    """x += y is x + y, if nothing else can see x."""
    if not aten_name(node).endswith("_") or _nodes.written(node) != list(node.args[:1]):
        return None
    x: Any = node.args[0]
    overload = getattr(node.target, "_overloadname", "")
    twin = getattr(getattr(aten, aten_name(node)[:-1], None), overload, None)
    is_own = x.op == "call_function" and len(x.users) == 1 and not _nodes.viewed(x)
    if twin is None or torch.Tag.pointwise not in twin.tags or not is_own or _nodes.is_foreign(x):
        return None
    new = editor.cast(editor.add(twin, *node.args, **node.kwargs), fake(node).dtype)
    new.meta["val"] = fake(node)
    return new


def _is_channels_last(node: Node) -> bool:
    x = fake(node) if is_sized(node) and fake(node).ndim == 4 else None
    return (
        x is not None
        and not x.is_contiguous()
        and x.is_contiguous(memory_format=torch.channels_last)
    )


def _pinned(editor: Editor, node: Node, root: Node | None, is_dense: bool = False) -> Node:
    """`root` owns the memory. If it may have become a view, the pin must copy."""
    layout = torch.contiguous_format if is_dense else torch.preserve_format
    strides = list(torch.empty_like(fake(node), memory_format=layout).stride())
    copies = root is not None and (
        aten_name(root) in _COPIES
        or (root.target is not operator.getitem and bool(_nodes.viewed(root)))
    )
    with editor.before(node.next):
        pinned = editor.add(_host.pin, node, strides, copies)
    pinned.meta["shares"] = []
    return pinned


def _pin_rigid_values(editor: Editor, storages: Mapping[Node, int]) -> None:
    nodes = list(editor.graph.nodes)
    rigid = [each for node in nodes for each in _nodes.written(node)]
    rigid += [node.args[0] for node in nodes if aten_name(node) in _READ_STRIDES]
    roots = dict.fromkeys(map(root_of, rigid))
    changing = {storages[root] for root in roots if root in storages}
    roots.update({node: None for node, storage in storages.items() if storage in changing})
    for root in roots:
        if root.op == "call_function" and is_sized(root):
            pinned = _pinned(editor, root, root)
            editor.replace(root, pinned)
            pinned.meta["is_rigid"] = True
        else:
            root.meta["is_rigid"] = True


def _pin_what_is_seen(editor: Editor) -> None:
    # Whether an image inherits channels-last strides can turn on the stride of a batch of one,
    # where the trace differs from eager mode. Unless they are asked for, row-major is the safe one.
    is_asked = any(map(_is_channels_last, editor.graph.find_nodes(op="placeholder")))
    for node in list(editor.graph.nodes):
        is_result = node.op == "output"
        is_opaque = isinstance(node.target, HigherOrderOperator) or _nodes.is_foreign(node)
        sees = node.target in _NEED_STRIDES or _nodes.is_random(node) or is_opaque
        for each in node.all_input_nodes if is_result or sees else ():
            root = root_of(each)
            if is_sized(each) and not is_rigid(each) and root.op == "call_function":
                is_inherited = is_result and not is_asked and not _nodes.viewed(each)
                is_dense = is_inherited and _is_channels_last(each) and aten_name(each) != "clone"
                pinned = _pinned(editor, each, root if is_result else None, is_dense)
                node.replace_input_with(each, pinned)


def _axes(node: Node) -> list[int] | None:
    given, rank = arguments(node), fake(node).ndim
    axes = list(range(rank))
    if aten_name(node) == "permute":
        return [axis % rank for axis in given["dims"]]
    if aten_name(node) not in ("transpose", "t", "mT") or rank < 2:
        return None
    a, b = given.get("dim0", -2), given.get("dim1", -1)
    axes[a], axes[b] = axes[b], axes[a]
    return axes


def _canonical(editor: Editor, node: Node) -> Node | None:
    name, given = aten_name(node), arguments(node)
    x: Any = node.args[0] if node.args else None
    if not isinstance(x, Node):
        return None
    is_free = not is_rigid(x) and not is_rigid(node)
    if name in _RESHAPES and fake(node).dtype == fake(x).dtype:
        source: Any = x.args[0] if x.target is aten.reshape.default and is_free else x
        return editor.reshape(x if is_rigid(source) else source, shape(node))
    if (axes := _axes(node)) is not None:
        return editor.permute(x, axes)
    if name in ("slice", "narrow") and varies([given, shape(x)[given["dim"]]]):
        return x if shape(x) == shape(node) else None
    if name == "slice" and given["step"] == 1:
        begin, end, _ = slice(given["start"], given["end"]).indices(shape(x)[given["dim"]])
        return editor.slice(x, given["dim"], begin, max(begin, end))
    if name == "narrow" and isinstance(given["start"], int):
        begin = given["start"] + (shape(x)[given["dim"]] if given["start"] < 0 else 0)
        return editor.slice(x, given["dim"], begin, begin + given["length"])
    if (name == "dropout" and not _nodes.is_random(node)) or name == "expand":
        return x if shape(x) == shape(node) else None
    if name in _COPIES and is_free and fake(node).device == fake(x).device:
        return editor.cast(x, fake(node).dtype)
    return None


def _split_into_slices(editor: Editor) -> None:
    for node in list(editor.graph.nodes):
        if aten_name(node) not in _SPLITS or not all(map(is_sized, (node.args[0], *node.users))):
            continue
        axis = arguments(node)["dim"]
        sizes = [size_of(part.shape[axis]) for part in fake(node)]
        for user in list(node.users) if all(isinstance(size, int) for size in sizes) else ():
            begin = sum(sizes[: user.args[1]])
            with editor.before(user):
                part = editor.slice(node.args[0], axis, begin, begin + sizes[user.args[1]])
            editor.replace(user, part)


def merge_repeats(editor: Editor) -> None:
    """Make one node of equal views or casts, so that patterns see that they are one value."""
    views = (aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten.to.dtype)
    seen: dict[tuple[Any, ...], Node] = {}
    for node in list(editor.graph.nodes):
        if (
            not node._erased
            and node.target in views
            and not any(map(is_rigid, (node, *_nodes.leaves(node))))
        ):
            first = seen.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
            if first is not node:
                editor.replace(node, first)


def tidy(editor: Editor, storages: Mapping[Node, int]) -> None:
    """`storages` says which placeholders share memory."""
    graph = editor.graph
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten.detach_.default):
        editor.replace(node, node.all_input_nodes[0])
    for node in graph.nodes:
        _nodes.note_sharing(node)
    editor.sweep(_out_of_place)
    _pin_rigid_values(editor, storages)
    _pin_what_is_seen(editor)
    _split_into_slices(editor)
    editor.sweep(_canonical)
    for node in reversed(list(graph.nodes)):
        if not node._erased and _nodes.is_idle(node):
            editor.erase(node)
    merge_repeats(editor)
