"""A run of our operators, as a function of torch tensors."""

import itertools
import weakref
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentops import _native
from latentops._results import long_name
from latentops.torch._eager import increment_versions


class _Result(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    strides: Sequence[int]
    offset: int  # in the arena, in elements


def _describe(core: _native.Graph, value: int) -> _Result:
    name, sizes, offset = core.value(value)
    dtype = getattr(torch, long_name(name))
    return _Result(
        dtype, sizes, torch.empty(sizes, device="meta").stride(), offset // dtype.itemsize
    )


class NativeRun:
    """`results` are the values that a call returns: new tensors, then views of the arena."""

    def __init__(
        self, core: _native.Graph, first: int, read_later: Sequence[int], written: Container[int]
    ):
        self._run = _native.Run(core, first)
        self.inputs, fresh = self._run.inputs(), self._run.results()
        placed = [value for value in read_later if value not in fresh]
        self.results = fresh + placed
        self.written = [i for i, value in enumerate(self.inputs) if value in written]
        self.arena_size = core.arena_size
        self._fresh = [_describe(core, value) for value in fresh]
        self._placed = [_describe(core, value) for value in placed]
        self.number = next(_NUMBERS)
        _RUNS[self.number] = self

    def new_results(self, like: Tensor) -> list[Tensor]:
        return [like.new_empty(each.shape, dtype=each.dtype) for each in self._fresh]

    def __call__(self, arena: Tensor | None, *inputs: Tensor) -> list[Tensor]:
        results = self.new_results(inputs[0])
        given = [
            each
            if i in self.written or each.ndim < 2 or each.stride(-1) <= 1
            else each.contiguous()
            for i, each in enumerate(inputs)
        ]
        self._run(arena, *given, *results)
        if self.written:
            increment_versions([inputs[i] for i in self.written])
        if arena is not None:
            results += [arena.view(each.dtype).as_strided(*each[1:]) for each in self._placed]
        return results


# For Inductor a run is an operator, which names it by number.
_NUMBERS = itertools.count()
_RUNS: weakref.WeakValueDictionary[int, NativeRun] = weakref.WeakValueDictionary()


def _call(number: int, sizes: str, read: list[Tensor], written: list[Tensor]) -> list[Tensor]:
    run, inputs = _RUNS[number], list(read)
    for position, tensor in zip(run.written, written, strict=True):
        inputs.insert(position, tensor)
    arena = inputs[0].new_empty(run.arena_size, dtype=torch.uint8) if run.arena_size else None
    return run(arena, *inputs)


def _fake(number: int, sizes: str, read: list[Tensor], written: list[Tensor]) -> list[Tensor]:
    return _RUNS[number].new_results([*read, *written][0])


_LIBRARY = torch.library.Library("latentops", "FRAGMENT")
_LIBRARY.define("_run(int number, str sizes, Tensor[] read, Tensor(a!)[] written) -> Tensor[]")
_LIBRARY.impl("_run", _call, "CompositeExplicitAutograd")
torch.library.register_fake("latentops::_run", _fake, lib=_LIBRARY)


def operator_arguments(run: NativeRun, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """`sizes` is there for Inductor's cache, which outlives the numbers."""
    read = [each for i, each in enumerate(inputs) if i not in run.written]
    return run.number, repr(run._fresh), read, [inputs[i] for i in run.written]
