"""What an exported node is: its arguments, and what it does to memory."""

import math
import operator
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.utils import _pytree as pytree

from latentops.graph import _host
from latentops.graph._sizes import Size, follows_the_call, size_of, symbols_in, varies

aten = torch.ops.aten

# A value's stage says when it may change: with the weights, with an argument that is declared
# constant, or at each call.
WEIGHTS, FIXED, CALL = range(3)


def fake(node: Any) -> Any:
    """Return a tensor with no data. Its strides are those of the original model."""
    return node.meta.get("val") if isinstance(node, Node) else None


def shape(node: Node) -> list[Size]:
    return list(map(size_of, fake(node).shape))


def numel(node: Node) -> Size:
    return math.prod(shape(node))


def is_sized(node: Any) -> bool:
    """Whether it is a strided tensor whose sizes do not depend on data."""
    value = fake(node)
    # A subclass, such as a quantised weight of torchao's, is traced as itself.
    is_strided = isinstance(value, FakeTensor) and value.layout == torch.strided
    return is_strided and all(isinstance(n, int) or follows_the_call(n) for n in value.shape)


def label(node: Node) -> str:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return str(stack[-1][0]).removeprefix("model").removeprefix(".") if stack else ""


def leaves(node: Node) -> list[Node]:
    """Return the nodes among its arguments, in order and with repeats."""
    found: list[Node] = []
    torch.fx.node.map_arg((node.args, node.kwargs), found.append)
    return found


def arguments(node: Node) -> dict[str, Any]:
    """Return an operator's arguments by name, with defaults, or a function's keywords."""
    if not isinstance(node.target, OpOverload):
        return dict(node.kwargs)
    return {
        each.name: node.args[i]
        if i < len(node.args)
        else node.kwargs.get(each.name, each.default_value)
        for i, each in enumerate(node.target._schema.arguments)
    }


def _annotated(node: Node, only_writes: bool) -> list[Node]:
    if not isinstance(node.target, OpOverload):
        return []
    given = arguments(node)
    marked = [
        given[each.name]
        for each in node.target._schema.arguments
        if each.alias_info is not None and (each.alias_info.is_write or not only_writes)
    ]
    return [leaf for leaf in pytree.tree_leaves(marked) if isinstance(leaf, Node)]


def inner_nodes(node: Node) -> list[Node]:
    """Return the nodes of the graphs that a higher-order operator such as cond runs."""
    if not isinstance(node.target, HigherOrderOperator):
        return []
    owner = node.graph.owning_module
    graphs = [getattr(owner, str(each.target)) for each in leaves(node) if each.op == "get_attr"]
    return [inner for each in graphs if hasattr(each, "graph") for inner in each.graph.nodes]


def written(node: Node) -> list[Node]:
    if node.target is _host.write_rows:
        return leaves(node)[:1]
    if any(map(written, inner_nodes(node))):
        return [each for each in leaves(node) if each.op != "get_attr"]
    given = arguments(node)
    if given.get("training") or given.get("use_input_stats"):  # Their schemas do not say so.
        return [given[name] for name in ("running_mean", "running_var") if given.get(name)]
    return _annotated(node, only_writes=True)


def _storages(value: Any) -> set[int]:
    tensors = [each for each in pytree.tree_leaves(value) if isinstance(each, torch.Tensor)]
    return {each.untyped_storage()._cdata for each in tensors if each.layout == torch.strided}


def note_sharing(node: Node) -> None:
    """Record which arguments the result is a view of, while the fake tensors still say so."""
    own = set() if node.target is aten.lift_fresh_copy.default else _storages(fake(node))
    node.meta["shares"] = [i for i, each in enumerate(leaves(node)) if own & _storages(fake(each))]


def shared(node: Node) -> list[Node]:
    """Return the arguments that it is a view of in the original model."""
    return [leaves(node)[i] for i in node.meta.get("shares", ())]


def viewed(node: Node) -> list[Node]:
    """Return the arguments that it may be a view of, whatever their strides."""
    if node.target is _host.pin:
        return [] if node.args[2] else leaves(node)
    if fake(node) is None:
        return []
    is_known = isinstance(node.target, OpOverload) or _host.is_ours(node.target)
    if not is_known or not (is_sized(node) or _storages(fake(node))):
        return leaves(node)
    return [*shared(node), *_annotated(node, only_writes=False)]


def is_random(node: Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return False
    given = arguments(node)
    is_off = given.get("train", given.get("training")) is False or given.get("dropout_p") == 0
    return torch.Tag.nondeterministic_seeded in node.target.tags and not is_off


def is_foreign(node: Node) -> bool:
    """Whether it is another library's operator, of which we can assume nothing."""
    return isinstance(node.target, OpOverload) and node.target.namespace not in (
        "aten",
        "latentops",
    )


def has_effects(node: Node) -> bool:
    """Whether it must run at each call, even if nothing reads its result."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    if isinstance(node.target, OpOverload):
        is_check = not node.target._schema.returns and not written(node)
        return is_check or is_random(node) or is_foreign(node)
    return any(map(has_effects, inner_nodes(node)))


def is_idle(node: Node) -> bool:
    """Whether it is a step that nothing would miss."""
    return node.op == "call_function" and not (node.users or written(node) or has_effects(node))


def stage_of(node: Node) -> int:
    return int(node.meta.get("stage", CALL))


def reads_sizes(node: Node) -> bool:
    """Whether a step needs a size of the call that its tensors' shapes do not give."""
    if node.target is aten.reshape.default and is_sized(source := node.all_input_nodes[0]):
        return not symbols_in(node.args[1]) <= set(shape(source))
    return varies([node.args, node.kwargs])


def note_stage(node: Node) -> None:
    """Record the stage that the core's `fold` pass will be able to give a step.

    Rewrites read it to tell weights from other values. What is really folded is that pass's choice.
    """
    is_each_call = has_effects(node) or bool(written(node)) or node.meta.get("is_rigid")
    if is_each_call or reads_sizes(node):
        node.meta["stage"] = CALL
    else:
        node.meta["stage"] = max(map(stage_of, node.all_input_nodes), default=WEIGHTS)
