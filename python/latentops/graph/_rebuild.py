"""The core's optimised graph as a torch graph again, with a stage for each node."""

import inspect
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from latentops import _native
from latentops.graph import _host
from latentops.graph._editor import schema_of
from latentops.graph._lower import Lowered
from latentops.graph._nodes import CALL, WEIGHTS, aten, shape, stage_of
from latentops.graph._runs import NativeRun
from latentops.graph._sizes import Size, varies

_OPERATION, _OFFER, _HOST, _PERMUTE, _SLICE, _RESHAPE = range(6)


class Step(NamedTuple):
    """A node of the core's graph."""

    kind: int
    name: str
    operands: list[Any]
    results: list[int]
    written: list[int]
    stage: int
    run: int
    label: str

    def tensors(self) -> list[int]:
        return [each[0] for each in self.operands if isinstance(each, tuple)]

    @property
    def is_ours(self) -> bool:
        return self.kind == _OPERATION

    @property
    def is_view(self) -> bool:
        return self.kind > _HOST


class Rebuilt:
    """`placeholders` maps the exported graph's inputs to this one's.

    The graph serves any sizes. Its first inputs are those that follow them: `context`, which is a
    list like `runs` and one with the value of each of `sizes`; and `arena`. A node's
    `meta["steps"]` are those of the core that it carries out.
    """

    def __init__(self, lowered: Lowered, core: _native.Graph, for_inductor: bool) -> None:
        self._core, self._sources, self._for_inductor = core, lowered.sources, for_inductor
        self.graph = Graph()
        self.context = [self._staged(self.graph.placeholder(n), WEIGHTS) for n in ("runs", "sizes")]
        self.arena = self._staged(self.graph.placeholder("arena"), CALL)
        self.placeholders: dict[Node, Node] = {}
        self.runs: list[NativeRun] = []
        self.sizes: dict[Size, int] = {}  # each one's position
        self._nodes: dict[int, Node] = {}
        for value, node in lowered.sources.items():
            if node.op != "call_function":
                new = self._staged(self.graph.placeholder(f"input{value}"), stage_of(node))
                self._nodes[value] = self.placeholders[node] = new
        self.steps = [Step(*fields) for fields in core.nodes()]
        self._add_steps(self.steps)
        self.outputs = [self._nodes[value] for value in core.outputs()]

    @staticmethod
    def _staged(node: Node, stage: int) -> Node:
        node.meta["stage"] = stage
        return node

    def _add(self, stage: int, target: Any, *args: Any, **kwargs: Any) -> Node:
        return self._staged(self.graph.call_function(target, args, kwargs), stage)

    def _add_steps(self, steps: Sequence[Step]) -> None:
        groups: list[list[int]] = []
        for at, step in enumerate(steps):
            if at == 0 or step.run < 0 or step.run != steps[at - 1].run:
                groups.append([])
            groups[-1].append(at)
        # Find the values that are read outside their own run. Go backwards, because a needed view
        # needs its source.
        needed = set(self._core.outputs())
        for group in reversed(groups):
            own = {value for at in group for value in steps[at].results}
            for step in (steps[at] for at in reversed(group)):
                is_needed_view = step.is_view and step.results[0] in needed
                needed.update(v for v in step.tensors() if is_needed_view or v not in own)
        for group in groups:
            members = [steps[at] for at in group]
            if members[0].is_ours:
                self._add_run(group[0], members, needed)
            for step in members:
                if step.kind in (_OFFER, _HOST) or (step.is_view and step.results[0] in needed):
                    node = self._nodes[step.results[0]] = self._host_node(step)
                    node.meta["steps"] = [step]

    def _add_run(self, first: int, steps: Sequence[Step], needed: set[int]) -> None:
        steps = [step for step in steps if step.is_ours]
        made = [value for step in steps for value in step.results]
        written = {value for step in steps for value in step.written}
        matrices = {step.tensors()[1] for step in steps if step.name == "linear"}
        number = len(self.runs)
        self.runs.append(
            NativeRun(self._core, first, steps[0].stage, made, needed, written, matrices)
        )
        # A graph is full of cycles and lingers until Python's next full collection. It must not
        # keep the run's workspace meanwhile.
        run = weakref.proxy(self.runs[-1])
        stage, inputs = steps[0].stage, [self._nodes[value] for value in run.inputs]

        def native(runs: Sequence[NativeRun], arena: Any, *tensors: Any) -> Any:
            return runs[number](arena, *tensors)

        def as_operator(*tensors: Any) -> Any:
            return run.as_operator(*tensors)

        if stage == CALL and self._for_inductor:
            node = self._add(stage, as_operator, *inputs)
        else:
            arena = self.arena if stage == CALL else None
            node = self._add(stage, native, self.context[0], arena, *inputs)
        node.meta["steps"] = steps
        if stage != CALL:  # Then it is one operator.
            operands = [
                [run.inputs.index(o[0])] if isinstance(o, tuple) else o for o in steps[0].operands
            ]
            node.meta["meaning"] = steps[0].name, operands, _native.isa()
        for position, value in enumerate(run.results):
            if value in needed:
                self._nodes[value] = self._add(stage, operator.getitem, node, position)

    def _with_sizes(self, stage: int, arguments: Any) -> Any:
        def looked_up(value: Any) -> Any:
            if not varies(value):
                return value
            position = self.sizes.setdefault(value, len(self.sizes))
            return self._add(stage, operator.getitem, self.context[1], position)

        return map_aggregate(arguments, looked_up)

    def _host_node(self, step: Step) -> Node:
        tensors = (self._nodes[value] for value in step.tensors())
        if step.kind == _HOST:
            source = self._sources[step.results[0]]
            given = map_arg((source.args, source.kwargs), lambda _: next(tensors))
            args, kwargs = self._with_sizes(step.stage, given)
            return self._add(step.stage, source.target, *args, **kwargs)
        operands = [next(tensors) if isinstance(each, tuple) else each for each in step.operands]
        if step.kind == _PERMUTE:
            return self._add(step.stage, aten.permute.default, operands[0], operands[1:])
        if step.kind == _SLICE:
            return self._add(step.stage, aten.slice.Tensor, *operands)
        if step.kind == _RESHAPE:
            sizes = self._with_sizes(step.stage, shape(self._sources[step.results[0]]))
            return self._add(step.stage, aten.reshape.default, operands[0], sizes)
        target = getattr(_host, step.name)
        taken = inspect.signature(target).parameters
        pairs = zip(schema_of(step.name).inputs, operands, strict=True)
        kwargs = {a.name: bool(v) if a.role == "flag" else v for a, v in pairs if a.name in taken}
        return self._add(step.stage, target, **kwargs)
