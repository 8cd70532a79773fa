"""Describes an exported graph to the core."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from latentops import _native
from latentops.graph import _host, _nodes
from latentops.graph._editor import schema_of
from latentops.graph._nodes import aten, fake, is_static, shape
from latentops.graph._tidy import is_rigid
from latentops.torch._eager import type_name

WEIGHTS, FIXED, CALL = range(3)  # the stages


def _device_of(graph: Graph) -> torch.device:
    devices = (fake(node).device for node in graph.nodes if is_static(node))
    return next((each for each in devices if each.type == "cuda"), torch.device("cpu"))


class Lowered:
    """`sources` maps the value of each input and host step to its node."""

    def __init__(self, graph: Graph, stages: Mapping[Node, int]) -> None:
        self.device = _device_of(graph)
        self.core = _native.Graph(self.device.index if self.device.type == "cuda" else None)
        self.sources: dict[int, Node] = {}
        self._values: dict[Node, int] = {}
        for node in graph.nodes:
            if node.op == "output":
                for result in _nodes.leaves(node):
                    self.core.output(self._values[result])
            elif node.op != "call_function":
                self._values[node] = self.core.input(*self._spec(node), stages.get(node, WEIGHTS))
                self.sources[self._values[node]] = node
            elif node not in self._values:
                if not self._add_known(node):
                    self._add_host(node)
                self.core.label(_nodes.label(node))

    def _spec(self, node: Node) -> tuple[str, list[int]]:
        if is_static(node) and fake(node).device == self.device:
            return type_name(fake(node).dtype), shape(node)
        return "", []

    def _is_plain(self, node: Node) -> bool:
        return self.core.value(self._values[node])[0] != "no tensor"

    def _operand(self, value: Any) -> Any:
        return (self._values[value],) if isinstance(value, Node) else value

    def _add_known(self, node: Node) -> bool:
        if not all(map(self._is_plain, node.all_input_nodes)):
            return False
        args: Any = node.args
        if node.target is aten.permute.default:
            self._values[node] = self.core.permute(self._values[args[0]], args[1])
        elif node.target is aten.slice.Tensor and len(args) == 4 and not node.kwargs:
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
            [self._operand(each) for each in operands],
            [self._spec(node)],
            [self._values[each] for each in _nodes.written(node)],
            [self._values[each] for each in _nodes.viewed(node)],
            _nodes.has_effects(node),
            not (_nodes.shared(node) and is_rigid(node)) or bool(_nodes.written(node)),
        )
        self.sources[self._values[node]] = node
