"""Describes an exported graph to the core."""

import operator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from latentops import _native
from latentops.graph import _host, _nodes
from latentops.graph._editor import Editor, schema_of
from latentops.graph._nodes import CALL, aten, fake, is_sized, shape, stage_of
from latentops.graph._products import operations_of
from latentops.graph._sizes import Size, varies
from latentops.graph._tidy import is_rigid


def _device_of(graph: Graph) -> torch.device:
    devices = (fake(node).device for node in graph.nodes if is_sized(node))
    return next((each for each in devices if each.type == "cuda"), torch.device("cpu"))


class Lowered:
    """`core` has the example's sizes, and `shapes` gives those of another call's values.

    `sources` maps the value of each input, reshape and host step to its node.
    """

    def __init__(self, editor: Editor) -> None:
        self._editor, self.device = editor, _device_of(editor.graph)
        self.core = _native.Graph(self.device.index if self.device.type == "cuda" else None)
        self.sources: dict[int, Node] = {}
        self._values: dict[Node, int] = {}
        # A step with a size that varies among its arguments reads this, and so is never folded.
        self._call_sizes = self.core.input("", [], CALL)
        self._never_folded: set[Node] = set()
        for node in editor.graph.nodes:
            is_argument = node.op == "placeholder" and stage_of(node) == CALL
            if is_argument or not self._never_folded.isdisjoint(node.all_input_nodes):
                self._never_folded.add(node)
            if node.op == "output":
                for result in _nodes.leaves(node):
                    self.core.output(self._values[result])
            elif node.op != "call_function":
                self._values[node] = self.core.input(*self._spec(node), stage_of(node))
                self.sources[self._values[node]] = node
            elif node not in self._values:
                if not self._add_known(node):
                    self._add_host(node)
                self.core.label(_nodes.label(node))
        tensors = {value: node for node, value in self._values.items() if self._is_plain(node)}
        self.shapes = editor.symbols.compile(
            [(value, shape(node)) for value, node in tensors.items() if varies(shape(node))]
        )
        self.operations: dict[int, Size] = {v: operations_of(n) for v, n in tensors.items()}

    def _spec(self, node: Node) -> tuple[str, list[int]]:
        is_ours = is_sized(node) and fake(node).device == self.device
        return self._editor.spec(node) if is_ours else ("", [])

    def _is_plain(self, node: Node) -> bool:
        return self.core.value(self._values[node])[0] != "no tensor"

    def _operand(self, value: Any) -> Any:
        return (self._values[value],) if isinstance(value, Node) else value

    def _is_free_reshape(self, node: Node) -> bool:
        """The core's reshape may be a view or a copy, and is folded if its source is."""
        source = node.all_input_nodes[0]
        if not is_sized(node) or is_rigid(node) or is_rigid(source):
            return False
        return source in self._never_folded or not _nodes.reads_sizes(node)

    def _add_known(self, node: Node) -> bool:
        if not all(map(self._is_plain, node.all_input_nodes)):
            return False
        args: Any = node.args
        if node.target is aten.reshape.default and self._is_free_reshape(node):
            self._values[node] = self.core.reshape(self._values[args[0]], self._spec(node)[1])
            self.sources[self._values[node]] = node
        elif varies([args, node.kwargs]):
            return False
        elif node.target is aten.permute.default:
            self._values[node] = self.core.permute(self._values[args[0]], args[1])
        elif (
            node.target is aten.slice.Tensor
            and len(args) == 4
            and not node.kwargs
            and not varies(shape(args[0])[args[1]])
        ):
            self._values[node] = self.core.slice(self._values[args[0]], *args[1:])
        elif node.target in _host.OFFERS:
            given = {name: self._operand(value) for name, value in node.kwargs.items()}
            name = getattr(node.target, "__name__", "")
            (self._values[node],) = self.core.operator(name, given, True)
        else:
            return self._add_direct_call(node)
        return True

    def _add_direct_call(self, node: Node) -> bool:
        """The model may call our operators itself."""
        target = node.target
        if not isinstance(target, OpOverload) or target.namespace != "latentops":
            return False
        name = target.overloadpacket.__name__
        if target._overloadname != "default" or name not in _native.backends():
            return False
        given, outputs = _nodes.arguments(node), schema_of(name).outputs
        wanted = [i for i, each in enumerate(outputs) if each.is_wanted(list(given.values()))]
        readers: dict[Node, Any] = {
            user: user.args[1] for user in node.users if user.target is operator.getitem
        }
        if len(outputs) > 1 and not set(readers.values()) <= set(wanted):
            return False
        results = self.core.operator(name, {k: self._operand(v) for k, v in given.items()}, False)
        for reader, position in readers.items() if len(outputs) > 1 else ():
            self._values[reader] = results[wanted.index(position)]
        if len(outputs) == 1:
            self._values[node] = results[0]
        return True

    def _add_host(self, node: Node) -> None:
        """A step whose arguments are all plain has its short name, by which patterns know it."""
        target, operands = node.target, list(node.args)
        is_aten = isinstance(target, OpOverload) and target.namespace == "aten"
        name = getattr(target, "__name__", str(target)).partition(".")[0]
        is_plain = all(isinstance(each, (Node, int, float, str, type(None))) for each in operands)
        # torch's group_norm is not ours, whose channels come last.
        is_namesake = any(name == offer.__name__ for offer in _host.OFFERS)
        if node.kwargs or is_namesake or not (is_plain and (is_aten or target is _host.write_rows)):
            name, operands = f"torch.{name}", list(_nodes.leaves(node))
        (self._values[node],) = self.core.host(
            name,
            [
                *map(self._operand, operands),
                *[(self._call_sizes,)] * varies([node.args, node.kwargs]),
            ],
            [self._spec(node)],
            [self._values[each] for each in _nodes.written(node)],
            [self._values[each] for each in _nodes.viewed(node)],
            _nodes.has_effects(node),
            not (_nodes.shared(node) and is_rigid(node)) or bool(_nodes.written(node)),
        )
        self.sources[self._values[node]] = node
