"""The optimiser as a back end of torch.compile."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from latentops.graph._optimized import Optimized, settings_for

# Dynamo shares a graph among layers of one class, and each has its own weights.
_MOST_LAYERS = 256


class _WithWeights(torch.nn.Module):
    """Dynamo passes a model's parameters as arguments. Here they are weights again."""

    def __init__(self, graph: Callable[..., Any], weights: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self.graph, self.positions = graph, list(weights)
        self.weights = torch.nn.ParameterList(weights.values())
        self.training = False

    def forward(self, *others: Any) -> Any:
        arguments = list(others)
        for position, weight in zip(self.positions, self.weights, strict=True):
            arguments.insert(position, weight)
        return self.graph(*arguments)


def backend(
    graph: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` may hold `force`, `precision`, `inductor` and `passes`, as for `optimize`."""
    settings = settings_for(**(options or {}))
    positions = [i for i, each in enumerate(examples) if isinstance(each, torch.nn.Parameter)]
    others = sorted(set(range(len(examples))) - set(positions))

    # A tensor's hash is its identity, so equal keys hold the same objects.
    @functools.lru_cache(_MOST_LAYERS)
    def optimized(*weights: torch.Tensor) -> Optimized:
        named = dict(zip(positions, weights, strict=True))
        return Optimized(_WithWeights(graph.forward, named), settings)

    def call(*arguments: Any) -> Any:
        return optimized(*(arguments[i] for i in positions))(*(arguments[i] for i in others))

    return call
