"""Records calls of operators as a native graph, which then runs them all at once."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch

from latentops import _native
from latentops._cache import LatentCache
from latentops._packed import PackedWeight
from latentops._results import zeros
from latentops._weights import operands_of

Value = tuple[int]  # as the native graph spells one

# In a call with more tokens, the layers' Python is a small part of the time.
MOST_TOKENS = 64
# A server's steps come in many sizes. A recording holds no weights, and only a small arena.
_MOST_RECORDINGS = MOST_TOKENS

_EACH_CALL = 2  # graph::Stage::call


class Recorder:
    def __init__(self) -> None:
        self.graph = _native.Graph(None)
        self.graph.inputs_may_overlap = False
        self.names: dict[int, Hashable] = {}  # of the values that each call brings
        self.constants: dict[int, Any] = {}
        # A vector of weights and its fp32 copy, which each call renews.
        self.widened: list[tuple[torch.Tensor, torch.Tensor]] = []

    def input(self, name: Hashable, like: Any) -> Value:
        number = self._add(like)
        self.names[number] = name
        return (number,)

    def cache(self, name: Hashable, like: LatentCache) -> dict[str, Any]:
        """Return the keywords for a cache of one buffer, which each call brings."""
        fields = like.fields
        options = {"cache_latent_dim": fields.latent_dim, "cache_format": fields.format}
        if fields.dequant_scale is not None:
            options["cache_dequant_scale"] = self._constant(fields.dequant_scale)
        return options | {"cache_latent": self.input(name, fields.latent)}

    def __call__(self, op: str, **arguments: Any) -> list[Value]:
        """Add a call, with the schema's names. A weight stands for its four arguments."""
        operands: dict[str, Any] = {}
        for name, value in arguments.items():
            if isinstance(value, PackedWeight) or getattr(value, "ndim", 0) > 1:
                # Each call views every weight, which for an array costs less than for a tensor.
                data, *options = operands_of(op, name, value, np.empty(0))
                names = f"{name}_format", f"{name}_rows", f"{name}_columns"
                operands |= {name: self._constant(data), **dict(zip(names, options, strict=True))}
            elif isinstance(value, torch.Tensor):
                operands[name] = self._constant(self._in_fp32(value))
            else:
                operands[name] = value
        return [(number,) for number in self.graph.operator(op, operands, False)]

    def finish(self, result: Value) -> "Recording":
        self.graph.output(*result)
        self.graph = self.graph.optimized(False, False, [], ["sink", "reuse_memory"], [])
        return Recording(self)

    def _add(self, like: Any) -> int:
        dtype = str(like.dtype).removeprefix("torch.")
        return self.graph.input(dtype, list(like.shape), _EACH_CALL)

    def _constant(self, tensor: Any) -> Value:
        number = self._add(tensor)
        self.constants[number] = tensor
        return (number,)

    def _in_fp32(self, vector: torch.Tensor) -> torch.Tensor:
        if vector.dtype == torch.float32:
            return vector
        with torch.inference_mode(False):
            self.widened.append((vector, torch.empty_like(vector, dtype=torch.float32)))
        return self.widened[-1][1]


class Recording:
    """Takes tensors of the sizes that it was recorded with, and returns one in fp32."""

    def __init__(self, recorded: Recorder) -> None:
        self._run = _native.Run(recorded.graph, 0)
        inputs = self._run.inputs()
        self._tensors = [recorded.constants.get(value) for value in inputs]
        self._places = [(i, recorded.names[v]) for i, v in enumerate(inputs) if v in recorded.names]
        self._vectors = [vector for vector, _ in recorded.widened]
        self._copies = [copy for _, copy in recorded.widened]
        self._arena_size = recorded.graph.arena_size
        self._arenas: list[Any] = []  # that no call is using
        self._shape = recorded.graph.value(*self._run.results())[1]

    def __call__(self, inputs: Mapping[Any, Any]) -> torch.Tensor:
        tensors = self._tensors.copy()
        for place, name in self._places:
            tensors[place] = inputs[name]
        if self._vectors:
            torch._foreach_copy_(self._copies, self._vectors)
        try:
            arena = self._arenas.pop()
        except IndexError:
            arena = zeros(None, [self._arena_size], "uint8")
        result = torch.empty(self._shape, dtype=torch.float32, device="cpu")
        self._run(arena, *tensors, result)
        self._arenas.append(arena)
        return result


class Recordings:
    """A model's recordings, one for each set of sizes that its steps have had of late."""

    def __init__(self) -> None:
        self._by_sizes: dict[Hashable, Recording] = {}

    def __call__(
        self,
        inputs: dict[Any, Any],
        caches: list[LatentCache],
        layers: Callable[[Recorder, dict[str, Value], list[LatentCache]], Value],
    ) -> torch.Tensor:
        """Run a step. If its sizes are new, `layers` records it first."""
        # With its width rounded up, a block table seldom changes the sizes.
        table = inputs["block_table"]
        inputs["block_table"] = wide = np.zeros((len(table), 1 << table.shape[1].bit_length()), int)
        wide[:, : table.shape[1]] = table
        buffers = [each.fields.latent for each in caches]
        tokens = inputs["slots"].shape[0]
        key = "ids" in inputs, tokens, wide.shape, buffers[0].shape, buffers[0].dtype
        if (recording := self._by_sizes.get(key)) is None:
            if len(self._by_sizes) >= _MOST_RECORDINGS:  # The oldest goes.
                self._by_sizes = dict(list(self._by_sizes.items())[1:])
            record = Recorder()
            values = {name: record.input(name, tensor) for name, tensor in inputs.items()}
            recording = self._by_sizes[key] = record.finish(layers(record, values, caches))
        return recording(inputs | dict(enumerate(buffers)))
