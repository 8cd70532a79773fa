"""A rebuilt graph in three stages, of which the first two run only when their inputs change."""

import hashlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.optim.optimizer import register_optimizer_step_post_hook

from latentops.graph._arguments import has_plain_memory, storage_of
from latentops.graph._lock import TRACING
from latentops.graph._nodes import CALL, FIXED, WEIGHTS
from latentops.graph._rebuild import Rebuilt
from latentops.graph._samples import Samples

# Folded weights by what they are computed from, so that the plans of one model share them.
Memo = weakref.WeakValueDictionary[str, torch.Tensor]


def _extract(
    nodes: Iterable[Node],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    buffers: Mapping[Node, Any],
) -> GraphModule:
    graph, owner = Graph(), torch.nn.Module()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, value in buffers.items():
        if isinstance(value, torch.Tensor):
            owner.register_buffer(node.name, value.detach())
        else:
            setattr(owner, node.name, value)
        copies[node] = graph.get_attr(node.name)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule(owner, graph)


# torch's fused optimisers write weights without counting it. These are their steps, by address.
_fused_steps: Counter[int] = Counter()


def _count_fused_step(optimiser: torch.optim.Optimizer, *arguments: Any) -> None:
    weights = (each for g in optimiser.param_groups if g.get("fused") for each in g["params"])
    _fused_steps.update(storage_of(each) for each in weights if type(each) is torch.nn.Parameter)


register_optimizer_step_post_hook(_count_fused_step)


def _counted_writes(value: Any) -> int:
    if not isinstance(value, torch.Tensor) or value.is_inference():
        return 0
    return value._version + (_fused_steps[storage_of(value)] if _fused_steps else 0)


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """By bits, so that NaN is NaN, and -0 is not 0."""
    bits = (each.contiguous().reshape(-1).view(torch.uint8) for each in (a, b))
    return a.shape == b.shape and torch.equal(*bits)


class _Folded(NamedTuple):
    versions: list[int]
    weights: dict[Node, Any]
    last_stage: GraphModule
    run: Callable[..., Any]
    fixed_inputs: list[torch.Tensor] | None = None  # copies of those that `fixed` comes from
    fixed: Sequence[Any] = ()


class Stages:
    """`state` holds the model's tensors, and `inputs` the nodes for a call's.

    A `context` has the values of `Rebuilt.context` for one call.
    """

    def __init__(
        self,
        rebuilt: Rebuilt,
        state: Mapping[Node, Any],
        inputs: Sequence[Node],
        memo: Memo,
        samples: Samples,
        compiles: bool,
    ) -> None:
        self._state, self._memo, self._compiles = dict(state), memo, compiles
        self._outputs, self._runs, self._context = rebuilt.outputs, rebuilt.runs, rebuilt.context
        nodes = [node for node in rebuilt.graph.nodes if node not in rebuilt.context]
        self._steps = [
            [node for node in nodes if node.op != "placeholder" and node.meta["stage"] == stage]
            for stage in (WEIGHTS, FIXED, CALL)
        ]
        self._kept = [
            [node for node in nodes if node.meta["stage"] == stage and self._is_read_later(node)]
            for stage in (WEIGHTS, FIXED)
        ]
        self._fixed_positions = [i for i, node in enumerate(inputs) if node.meta["stage"] == FIXED]
        fixed_inputs = [inputs[i] for i in self._fixed_positions]
        self._kept[FIXED] = [node for node in self._kept[FIXED] if node not in fixed_inputs]
        self._fold_fixed = _extract(
            self._steps[FIXED],
            [*self._context, *fixed_inputs, *self._kept[WEIGHTS]],
            self._kept[FIXED],
            {},
        ).forward
        changing = [node for node in state if node.meta["stage"] == CALL]
        self._changing = [state[node] for node in changing]
        self._inputs = [
            *([] if compiles else [*self._context, rebuilt.arena]),
            *inputs,
            *changing,
            *self._kept[FIXED],
        ]
        # Inductor's code may hold a copy of any weight. Otherwise only what is folded goes stale.
        self._watched = [
            value
            for node, value in state.items()
            if any(compiles or user.meta["stage"] != CALL for user in node.users)
            and node.meta["stage"] == WEIGHTS
        ]
        self._uncounted_writes = samples.writes
        samples.add(self._watched)
        self._folded: _Folded | None = self._fold_weights()

    def release_folded(self) -> None:
        self._folded = None

    def folded_bytes(self) -> int:
        """Return the size of the weights that it keeps beside the model's."""
        own = {storage_of(each) for each in self._state.values() if isinstance(each, torch.Tensor)}
        weights = self._folded.weights.values() if self._folded else ()
        sizes = {
            storage_of(x): x.untyped_storage().nbytes() for x in weights if has_plain_memory(x)
        }
        return sum(size for storage, size in sizes.items() if storage not in own)

    def _version(self, value: Any) -> int:
        return _counted_writes(value) + self._uncounted_writes.get(id(value), 0)

    def _versions(self) -> list[int]:
        return list(map(self._version, self._watched))

    def _is_read_later(self, node: Node) -> bool:
        return node in self._outputs or any(
            user.meta["stage"] > node.meta["stage"] for user in node.users
        )

    def _keys(self) -> dict[Node, str]:
        keys = {node: f"{id(value)}.{self._version(value)}" for node, value in self._state.items()}
        keys |= dict.fromkeys(self._context, "")
        for node in self._steps[WEIGHTS]:
            arguments = torch.fx.node.map_arg((node.args, node.kwargs), lambda each: [keys[each]])
            meaning = repr((node.meta.get("meaning", node.target), arguments))
            keys[node] = hashlib.sha256(meaning.encode()).hexdigest()
        return keys

    def _fold_weights(self) -> _Folded:
        versions, keys = self._versions(), self._keys()
        found = {node: self._memo.get(keys[node]) for node in self._steps[WEIGHTS]}
        known = {
            **self._state,
            self._context[0]: self._runs,  # A step that reads a size is never folded.
            **{node: value for node, value in found.items() if value is not None},
        }
        missing = [node for node in self._kept[WEIGHTS] if node not in known]
        needed = set(missing)
        for node in reversed(self._steps[WEIGHTS]):
            if node in needed and node not in known:
                needed.update(node.all_input_nodes)
        steps = [node for node in self._steps[WEIGHTS] if node in needed and node not in known]
        given = [node for node in known if node in needed]
        with torch.inference_mode(False), torch.no_grad():
            results = _extract(steps, given, missing, {}).forward(*(known[node] for node in given))
        for node, value in zip(missing, results, strict=True):
            known[node] = value
            if isinstance(value, torch.Tensor):
                self._memo[keys[node]] = value
        weights = {node: known[node] for node in self._kept[WEIGHTS]}
        if self._compiles:
            module = _extract(self._steps[CALL], self._inputs, self._outputs, weights)
            return _Folded(versions, weights, module, _compile_at_first_call(module))
        module = _extract(self._steps[CALL], [*self._inputs, *weights], self._outputs, {})
        return _Folded(versions, weights, module, module.forward)

    def _current(self, context: Sequence[Any], tensors: Sequence[torch.Tensor]) -> _Folded:
        """A `_Folded` never changes, so each thread may go on with the one that it has read."""
        with TRACING:
            folded = self._folded
            if folded is None or folded.versions != self._versions():
                folded = self._folded = self._fold_weights()
        given, copies = [tensors[i] for i in self._fixed_positions], folded.fixed_inputs
        if self._kept[FIXED] and (copies is None or not all(map(_is_same, given, copies))):
            copies = [each.clone() for each in given]
            fixed = self._fold_fixed(*context, *copies, *folded.weights.values())
            folded = self._folded = folded._replace(fixed_inputs=copies, fixed=fixed)
        return folded

    def run(
        self,
        context: Sequence[Any],
        arena: torch.Tensor | None,
        tensors: Sequence[torch.Tensor],
        interpreter: Callable[[GraphModule], Interpreter] | None,
    ) -> Any:
        """An `interpreter` runs the last stage step by step, unless Inductor has made it one."""
        folded = self._current(context, tensors)
        given = *tensors, *self._changing, *folded.fixed
        if self._compiles:
            return folded.run(*given)
        run = interpreter(folded.last_stage).run if interpreter else folded.run
        return run(*context, arena, *given, *folded.weights.values())


def _compile_at_first_call(module: GraphModule) -> Callable[..., Any]:
    compiled: list[Callable[..., Any]] = []

    def run(*given: Any) -> Any:
        if not compiled:
            from torch._inductor import compile, config

            with TRACING, config.patch(freezing=True):
                if not compiled:
                    compiled.append(compile(module, list(given)))
        return compiled[0](*given)

    return run
