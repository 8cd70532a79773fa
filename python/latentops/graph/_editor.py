"""Adds, replaces and removes the nodes of an exported graph."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from latentops import _native
from latentops._schema import Schema
from latentops.graph import _nodes
from latentops.graph._nodes import aten, fake, shape
from latentops.graph._report import NearMiss
from latentops.graph._sizes import Size, Symbols, size_of, varies
from latentops.torch._eager import type_name

schema_of = functools.cache(Schema)


class DeclinedError(Exception):
    """Its arguments are the operator that does not take what was matched, and why."""


class Editor:
    def __init__(self, graph: Graph, symbols: Symbols, excluded: Container[str]) -> None:
        self.graph, self.symbols, self._excluded = graph, symbols, excluded
        self.misses: list[NearMiss] = []
        self.declined: set[Node] = set()
        self._mode = detect_fake_mode([fake(node) for node in graph.nodes]) or FakeTensorMode()
        self._origin: dict[str, Any] = {}

    def without_guards(self) -> contextlib.AbstractContextManager[Any]:
        """In it, torch's questions about sizes narrow no plan. Rewrites hold at every size."""
        environment = self._mode.shape_env
        return environment.suppress_guards() if environment else contextlib.nullcontext()

    @contextlib.contextmanager
    def before(self, node: Node) -> Iterator[None]:
        outer, self._origin = self._origin, node.meta.get("nn_module_stack", {})
        try:
            with self.graph.inserting_before(node):
                yield
        finally:
            self._origin = outer

    def sweep(self, *rules: Callable[["Editor", Node], Node | None]) -> None:
        """For each rule in turn, replace each node with what the rule makes of it, if anything."""
        for rule, node in ((rule, node) for rule in rules for node in list(self.graph.nodes)):
            if node._erased or node.op != "call_function":
                continue
            if not all(map(_nodes.is_sized, (node, *node.all_input_nodes))):
                continue
            last, new = node.prev, None
            with self.before(node), self.noting_refusal(node):
                new = rule(self, node)
            if new is not None:
                self.replace(node, new)
            while new is None and node.prev is not last and not node.prev.users:
                self.graph.erase_node(node.prev)

    @contextlib.contextmanager
    def noting_refusal(self, node: Node) -> Iterator[None]:
        try:
            yield
        except DeclinedError as error:
            self.declined.add(node)
            self.misses.append(NearMiss(error.args[0], _nodes.label(node), error.args[1]))

    def add(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        args, kwargs = map_aggregate((args, kwargs), size_of)
        fake_args, fake_kwargs = map_aggregate(
            (args, kwargs), lambda x: fake(x) if isinstance(x, Node) else self.symbols.for_torch(x)
        )
        # In torch 2.8, only the Python dispatcher gives a view symbolic sizes.
        with self._mode, enable_python_dispatcher():
            value = target(*fake_args, **fake_kwargs)
        node = self.graph.call_function(target, args, kwargs)
        node.meta.update(val=value, nn_module_stack=self._origin)
        _nodes.note_sharing(node)
        _nodes.note_stage(node)
        return node

    def offer(self, function: Callable[..., Any], **given: Any) -> Node:
        """Add one of _host.OFFERS, or raise DeclinedError if our operator would refuse it."""
        name = function.__name__
        if name in self._excluded:
            raise DeclinedError(name, "it is excluded")
        tensors = [fake(value) for value in given.values() if isinstance(value, Node)]
        device = tensors[0].device
        if device.type not in _native.backends()[name] or any(t.device != device for t in tensors):
            raise DeclinedError(name, f"it has no kernel for {device.type} in this build")
        if tensors[0].dtype == torch.float64:
            raise DeclinedError(name, "it has no fast kernel for fp64")
        if varies(given):
            raise DeclinedError(name, "one of its options depends on a size that varies")
        values = [given.get(each.name, each.default) for each in schema_of(name).arguments]
        try:
            schema_of(name).check([self.spec(v) if isinstance(v, Node) else v for v in values])
        except (TypeError, ValueError) as error:
            raise DeclinedError(name, str(error).partition("] ")[2]) from None
        return self.add(function, **given)

    def spec(self, node: Node) -> tuple[str, list[int]]:
        """Return its type, and its shape in the example."""
        return type_name(fake(node).dtype), list(map(self.symbols.evaluate, shape(node)))

    def replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
        if not old.users:
            self.erase(old)

    def erase(self, node: Node) -> None:
        """Remove it, and whatever was computed for it alone."""
        left = [node]
        while left:
            inputs = left[-1].all_input_nodes
            self.graph.erase_node(left.pop())
            left += filter(_nodes.is_idle, inputs)

    def permute(self, x: Node, axes: Sequence[int]) -> Node:
        return self.add(aten.permute.default, x, list(axes))

    def reshape(self, x: Node, sizes: Sequence[Size]) -> Node:
        return x if shape(x) == list(sizes) else self.add(aten.reshape.default, x, list(sizes))

    def slice(self, x: Node, axis: int, begin: int, end: int) -> Node:
        is_whole = (begin, end) == (0, shape(x)[axis])
        return x if is_whole else self.add(aten.slice.Tensor, x, axis % fake(x).ndim, begin, end)

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if fake(x).dtype == dtype else self.add(aten.to.dtype, x, dtype)
