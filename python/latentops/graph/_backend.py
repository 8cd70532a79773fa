"""The optimiser as a back end of torch.compile."""

import copy
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.fx import GraphModule

from latentops.graph._arguments import has_plain_memory
from latentops.graph._caches import Count, can_be_count
from latentops.graph._capture import CaptureError
from latentops.graph._planner import Planner, has_global_hooks, warn_of_original
from latentops.graph._settings import Settings, refuse, settings_for
from latentops.graph._sizes import varies
from latentops.torch import _compat


class _WithWeights(torch.nn.Module):
    """Dynamo passes a model's parameters as arguments. Here they are weights again.

    They are aliases, so that the model's own die with it.
    """

    def __init__(self, graph: Callable[..., Any], weights: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self.graph, self.positions = graph, list(weights)
        with torch.inference_mode(any(each.is_inference() for each in weights.values())):
            self.weights = torch.nn.ParameterList(
                torch.nn.Parameter(each.detach(), each.requires_grad) for each in weights.values()
            )
        self.training = False

    def forward(self, *others: Any) -> Any:
        arguments = list(others)
        for position, weight in zip(self.positions, self.weights, strict=True):
            arguments.insert(position, weight)
        return self.graph(*arguments)


def _with_plain_floats(
    module: GraphModule, examples: Sequence[Any]
) -> tuple[GraphModule, set[int]]:
    """Dynamo wraps a float that may change in a tensor. Return a graph that takes such floats."""
    graph, positions = copy.deepcopy(module.graph), set()
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        example = examples[position]
        is_float = type(example) is torch.Tensor and example.dtype == torch.float64
        if is_float and node.users and all(user.target == "item" for user in node.users):
            positions.add(position)
            for user in list(node.users):
                user.replace_all_uses_with(node)
                graph.erase_node(user)
    return GraphModule(module, graph), positions


def _is_dynamos(graph: GraphModule) -> bool:
    return getattr(graph, "compile_subgraph_reason", None) is not None


def _is_weight(value: object) -> bool:
    return type(value) is torch.nn.Parameter and has_plain_memory(value)


class _Layer(NamedTuple):
    aliases: list[torch.Tensor]
    planner: Planner
    watchers: list[weakref.ref[torch.Tensor]]


class _Compiled:
    """Dynamo shares a graph among layers of one class, and each has its own weights."""

    def __init__(self, graph: GraphModule, examples: Sequence[Any], settings: Settings) -> None:
        self._graph, self._floats = _with_plain_floats(graph, examples)
        self._weights = [i for i, each in enumerate(examples) if _is_weight(each)]
        self._others = sorted(set(range(len(examples))) - set(self._weights))
        # Dynamo has decided which sizes vary. It passes each of those as an int, too.
        traced = [
            each.meta.get("example_value") for each in graph.graph.find_nodes(op="placeholder")
        ]
        self._counts = {i for i, each in enumerate(traced) if isinstance(each, torch.SymInt)}
        dynamic: dict[str | int, Any] = {
            position: [varies(size) or None for size in getattr(traced[i], "shape", ())]
            for position, i in enumerate(self._others)
        }
        self._settings = settings._replace(dynamic=dynamic)
        self._layers: dict[tuple[int, ...], _Layer] = {}
        self._is_refused = False
        # Dynamo's graph has the modules' code inlined, and with it only the hooks of that time.
        self._lacks_global_hooks = _is_dynamos(graph) and not has_global_hooks()

    def _planner(self, weights: Mapping[int, torch.Tensor]) -> Planner:
        key = tuple(map(id, weights.values()))
        layer = self._layers.get(key)
        if layer is None or not all(map(torch.Tensor.is_set_to, weights.values(), layer.aliases)):
            module = _WithWeights(self._graph.forward, weights)
            planner = Planner(module, self._settings, is_fixed=True)
            watchers = [
                weakref.ref(each, lambda _: self._layers.pop(key, None))
                for each in weights.values()
            ]
            layer = self._layers[key] = _Layer(list(module.weights), planner, watchers)
        return layer.planner

    def call(self, *given: Any) -> Any:
        if self._lacks_global_hooks and has_global_hooks():
            raise RuntimeError(
                "[optimize] torch.compile would ignore the hook that was registered for all modules"
                " after it compiled this model. Call torch.compiler.reset() first."
            )
        arguments = [each.item() if i in self._floats else each for i, each in enumerate(given)]
        if not self._is_refused:
            planner = self._planner({i: arguments[i] for i in self._weights})
            others = [
                Count(arguments[i])
                if i in self._counts and can_be_count(arguments[i])
                else arguments[i]
                for i in self._others
            ]
            try:
                return planner.run(others, {}, lambda: self._graph.forward(*arguments))
            except CaptureError as error:
                self._is_refused = True
                warn_of_original(f"torch.export cannot follow a part of it: {error.reason}")
        return self._graph.forward(*arguments)


def backend(
    graph: GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` may hold `force`, `precision`, `inductor`, `passes`, `exclude` and `weights`."""
    if mode not in (None, "default"):
        refuse(ValueError, "mode", "none, as the modes are Inductor's", repr(mode))
    known = list(inspect.signature(settings_for).parameters)
    for name in (options or {}).keys() - known:
        refuse(ValueError, "options", f"some of {known}", repr(name))
    settings = settings_for(**(options or {}))
    _compat.guard_hooks()
    is_cut_short = _is_dynamos(graph) and cast(Any, graph).compile_subgraph_reason.graph_break
    return _Compiled(graph, examples, settings._replace(is_cut_short=is_cut_short)).call
