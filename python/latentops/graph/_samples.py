"""Notices the writes to folded weights that torch does not count, as through `.data` or NumPy.

Reading all weights at each call would cost about as much as folding saves. So the smallest are
compared whole. Of each other one, a sample is compared that meets every index of every axis: a
write that changes a whole row, column or channel cannot miss it. A call may read a matrix only
once, so that even such samples would be dear; past a budget, matrices get the least sample.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentops.graph._arguments import has_plain_memory

_MOST_WHOLE_BYTES = 1 << 18
_MOST_MATRIX_SAMPLES = 1 << 12
_LEAST_SAMPLE = 64


def _memory_of(weight: Tensor) -> Tensor:
    """Return a vector from its first value in memory to its last."""
    axes = zip(weight.shape, weight.stride(), strict=True)
    return weight.data.as_strided([1 + sum((size - 1) * stride for size, stride in axes)], [1])


def _sample_of(weight: Tensor, count: int) -> Tensor:
    """Return positions in `_memory_of(weight)`."""
    generator = torch.Generator().manual_seed(0)
    positions = torch.zeros(count, dtype=torch.int64, device="cpu")
    for size, stride in zip(weight.shape, weight.stride(), strict=True):
        order = torch.randperm(max(count, size), generator=generator, device="cpu")
        positions += order[:count] % size * stride
    return positions.sort().values.to(weight.device)


class _Sample(NamedTuple):
    weight: Tensor
    memory: Tensor
    positions: Tensor | None  # None takes all.

    def read(self) -> Tensor:
        return (
            self.memory if self.positions is None else self.memory.index_select(0, self.positions)
        )


def _bytes_of(samples: Sequence[_Sample]) -> bytes:
    return torch.cat([each.read() for each in samples]).view(torch.uint8).cpu().numpy().tobytes()


class Samples:
    """`writes` counts the changes that have been seen, by the id of each weight."""

    def __init__(self) -> None:
        self.writes: dict[int, int] = {}
        self._whole_bytes = self._matrix_samples = 0
        # By device and type, so that a group can be concatenated and compared at once.
        self._groups: dict[tuple[torch.device, torch.dtype], list[_Sample]] = {}
        self._values: dict[tuple[torch.device, torch.dtype], bytes] = {}

    def add(self, weights: Iterable[Any]) -> None:
        """Call right after `compare`, as it takes every sample anew."""
        for weight in sorted(filter(has_plain_memory, weights), key=Tensor.numel):
            if id(weight) in self.writes or weight.numel() == 0:
                continue
            self.writes[id(weight)] = 0
            group = self._groups.setdefault((weight.device, weight.dtype), [])
            group.append(_Sample(weight, _memory_of(weight), self._positions(weight)))
        self._values = {kind: _bytes_of(group) for kind, group in self._groups.items()}

    def _positions(self, weight: Tensor) -> Tensor | None:
        if weight.ndim < 2:
            return None
        self._whole_bytes += _memory_of(weight).nbytes
        if self._whole_bytes <= _MOST_WHOLE_BYTES:
            return None
        count = max(*weight.shape, _LEAST_SAMPLE)
        if weight.ndim == 2:
            self._matrix_samples += count
            count = count if self._matrix_samples <= _MOST_MATRIX_SAMPLES else _LEAST_SAMPLE
        return _sample_of(weight, count)

    def assume_written(self) -> None:
        for weight in self.writes:
            self.writes[weight] += 1

    def compare(self) -> None:
        """Count a write for each weight whose sample has changed."""
        for kind, group in self._groups.items():
            if kind[0].type == "cuda" and torch.cuda.is_current_stream_capturing():
                continue  # Nothing may be read back while a CUDA graph is captured.
            before, now, end = self._values[kind], _bytes_of(group), 0
            for sample in group if now != before else ():
                begin, end = end, end + sample.read().nbytes
                self.writes[id(sample.weight)] += now[begin:end] != before[begin:end]
            self._values[kind] = now
