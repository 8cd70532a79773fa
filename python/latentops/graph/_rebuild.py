"""The core's optimised graph as a torch graph again, with a stage for each node."""

import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from latentops import _native
from latentops._results import long_name
from latentops.graph import _host
from latentops.graph._editor import schema_of
from latentops.graph._lower import CALL, WEIGHTS, Lowered
from latentops.graph._nodes import aten
from latentops.graph._runs import NativeRun

_OPERATION, _OFFER, _HOST, _PERMUTE, _SLICE = range(5)


class _Step(NamedTuple):
    kind: int
    name: str
    operands: list[Any]
    results: list[int]
    written: list[int]
    stage: int
    run: int

    def tensors(self) -> list[int]:
        return [each[0] for each in self.operands if isinstance(each, tuple)]


class Rebuilt:
    """`placeholders` maps the exported graph's inputs to this one's.

    Whoever runs the graph must keep `runs`. A graph is full of cycles and lingers until Python's
    next full collection, so it refers only weakly to them and to their workspaces.
    """

    def __init__(
        self, lowered: Lowered, stages: Mapping[Node, int], for_inductor: bool, folds: bool
    ) -> None:
        self._core, self._sources, self._for_inductor = lowered.core, lowered.sources, for_inductor
        self._folds = folds
        self.graph = Graph()
        self.arena = self._staged(self.graph.placeholder("arena"), CALL)
        self.placeholders: dict[Node, Node] = {}
        self.runs: list[NativeRun] = []
        self._nodes: dict[int, Node] = {}
        for value, node in lowered.sources.items():
            if node.op != "call_function":
                new = self._staged(
                    self.graph.placeholder(f"input{value}"), stages.get(node, WEIGHTS)
                )
                self._nodes[value] = self.placeholders[node] = new
        self._add_steps([_Step(*fields) for fields in self._core.nodes()])
        self.outputs = [self._nodes[value] for value in self._core.outputs()]

    @staticmethod
    def _staged(node: Node, stage: int) -> Node:
        node.meta["stage"] = stage
        return node

    def _add(self, stage: int, target: Any, *args: Any, **kwargs: Any) -> Node:
        return self._staged(self.graph.call_function(target, args, kwargs), stage)

    def _add_steps(self, steps: Sequence[_Step]) -> None:
        groups: list[list[int]] = []
        for at, step in enumerate(steps):
            if at == 0 or step.run < 0 or step.run != steps[at - 1].run:
                groups.append([])
            groups[-1].append(at)
        # What anything but its own run reads: backwards, as a view needs its source.
        needed = set(self._core.outputs())
        for group in reversed(groups):
            own = {value for at in group for value in steps[at].results}
            for step in (steps[at] for at in reversed(group)):
                is_needed_view = step.kind > _HOST and step.results[0] in needed
                needed.update(v for v in step.tensors() if is_needed_view or v not in own)
        for group in groups:
            members = [steps[at] for at in group]
            if members[0].kind == _OPERATION:
                self._add_run(group[0], members, needed)
            for step in members:
                if step.kind in (_OFFER, _HOST) or (
                    step.kind > _HOST and step.results[0] in needed
                ):
                    self._nodes[step.results[0]] = self._host_node(step)

    def _add_run(self, first: int, steps: Sequence[_Step], needed: set[int]) -> None:
        made = [value for step in steps if step.kind == _OPERATION for value in step.results]
        written = {value for step in steps for value in step.written}
        self.runs.append(NativeRun(self._core, first, made, needed, written))
        run = weakref.proxy(self.runs[-1])
        stage, inputs = steps[0].stage, [self._nodes[value] for value in run.inputs]
        is_operator = stage == CALL and self._for_inductor

        def native(arena: Any, *tensors: Any) -> Any:
            return run.as_operator(*tensors) if is_operator else run(arena, *tensors)

        arena = self.arena if stage == CALL and not is_operator else None
        node = self._add(stage, native, arena, *inputs)
        if stage != CALL:  # Then it is one operator.
            operands = [
                [run.inputs.index(o[0])] if isinstance(o, tuple) else o for o in steps[0].operands
            ]
            node.meta["meaning"] = steps[0].name, operands, _native.isa()
        for position, value in enumerate(run.results):
            if value in needed:
                self._nodes[value] = self._add(stage, operator.getitem, node, position)

    def _host_node(self, step: _Step) -> Node:
        operands = [
            self._nodes[each[0]] if isinstance(each, tuple) else each for each in step.operands
        ]
        if step.kind == _PERMUTE:
            return self._add(step.stage, aten.permute.default, operands[0], operands[1:])
        if step.kind == _SLICE:
            return self._add(step.stage, aten.slice.Tensor, *operands)
        args: Any
        kwargs: dict[str, Any]
        if step.kind == _OFFER:
            target, args = getattr(_host, step.name), ()
            pairs = zip(schema_of(step.name).inputs, operands, strict=True)
            kwargs = {
                a.name: bool(v) if a.role == "flag" else v
                for a, v in pairs
                if a.name != "return_lse" and not a.is_appended
            }
        else:
            source, tensors = self._sources[step.results[0]], iter(step.tensors())
            target = source.target
            args, kwargs = torch.fx.node.map_arg(
                (source.args, source.kwargs), lambda _: self._nodes[next(tensors)]
            )
        if target in (_host.conv2d, _host.conv2d_3x3) and not self._for_inductor:
            return self._convolution(step, **kwargs)
        return self._add(step.stage, target, *args, **kwargs)

    def _convolution(
        self, step: _Step, x: Node, weight: Node, bias: Any, options: Any = None, padding: int = 0
    ) -> Node:
        """torch's own convolutions get channels-last weights, if anything is folded."""
        options = options or _host.options_3x3(padding)
        name = self._core.value(step.results[0])[0]
        if weight.meta["stage"] < step.stage and self._folds and name != "no tensor":
            dtype = getattr(torch, long_name(name))
            weight = self._add(weight.meta["stage"], _host.pack_for_conv2d, weight, dtype)
        return self._add(step.stage, _host.conv2d, x, weight, bias, options)
