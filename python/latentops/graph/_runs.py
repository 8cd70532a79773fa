"""A run of our operators, as a function of torch tensors."""

import copy
import itertools
import math
import weakref
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from latentops import _native
from latentops._results import long_name
from latentops.torch import _compat
from latentops.torch._eager import aligned, increment_versions


class _Result(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    strides: Sequence[int]
    offset: int  # in the arena, in elements


def _describe(core: _native.Graph, value: int) -> _Result:
    name, sizes, offset = core.value(value)
    dtype = getattr(torch, long_name(name))
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    return _Result(dtype, sizes, strides, offset // dtype.itemsize)


def _fit_to_read(x: Tensor) -> Tensor:
    """Kernels are slow on a last axis with gaps, so such an input is copied."""
    return aligned(x if x.ndim < 2 or x.stride(-1) <= 1 else x.contiguous())


def _fit_to_multiply(weight: Tensor) -> Tensor:
    """`linear` reads a weight by its rows or by its columns, at any address."""
    return weight if 1 in weight.stride() else weight.contiguous()


class NativeRun:
    """`results` are the values that a call returns: new tensors, then views of the arena.

    `made` are its operators' results, and `matrices` the weights of its products.
    """

    def __init__(
        self,
        core: _native.Graph,
        first: int,
        stage: int,
        made: Sequence[int],
        needed: Container[int],
        written: Container[int],
        matrices: Container[int],
    ):
        self._first, self.stage, self._run = first, stage, _native.Run(core, first)
        self.inputs, fresh = self._run.inputs(), self._run.results()
        new = set(fresh)
        self._values = fresh, [value for value in made if value in needed and value not in new]
        self.results = [*fresh, *self._values[1]]
        self.written = [i for i, value in enumerate(self.inputs) if value in written]
        self._fitters = [
            None if value in written else _fit_to_multiply if value in matrices else _fit_to_read
            for value in self.inputs
        ]
        self.arena_size = core.arena_size if any(core.value(v)[2] >= 0 for v in made) else 0
        self._fresh, self._placed = ([_describe(core, v) for v in each] for each in self._values)
        self.number = next(_NUMBERS)
        _RUNS[self.number] = self

    def resized(self, core: _native.Graph) -> "NativeRun":
        """Return the same steps for the same graph at other sizes. It is not for Inductor."""
        run = copy.copy(self)
        run._run = _native.Run(core, self._first)
        run._fresh, run._placed = ([_describe(core, v) for v in each] for each in self._values)
        return run

    def new_results(self, like: Tensor) -> list[Tensor]:
        return [like.new_empty(each.shape, dtype=each.dtype) for each in self._fresh]

    def fill(
        self, arena: Tensor | None, inputs: Sequence[Tensor], results: Sequence[Tensor]
    ) -> None:
        given = [fit(x) if fit else x for fit, x in zip(self._fitters, inputs, strict=True)]
        try:
            self._run(arena, *given, *results)
        finally:  # The steps before a failure have written too.
            if self.written:
                increment_versions([inputs[i] for i in self.written])

    def __call__(self, arena: Tensor | None, *inputs: Tensor) -> list[Tensor]:
        results = self.new_results(inputs[0])
        self.fill(arena, inputs, results)
        if arena is not None:
            results += [arena.view(each.dtype).as_strided(*each[1:]) for each in self._placed]
        return results

    def as_operator(self, *inputs: Tensor) -> list[Tensor]:
        """The same, for Inductor.

        Its cache on disk is keyed on the arguments, and runs' numbers repeat between processes. So
        the results' shapes are passed too.
        """
        read = [x for i, x in enumerate(inputs) if i not in self.written]
        if not self.written:
            return list(torch.ops.latentops._run(self.number, repr(self._fresh), read))
        results = self.new_results(inputs[0])
        torch.ops.latentops._fill(self.number, read, [*(inputs[i] for i in self.written), *results])
        return results


# For Inductor a run is an operator, which names it by number.
_NUMBERS = itertools.count()
_RUNS: weakref.WeakValueDictionary[int, NativeRun] = weakref.WeakValueDictionary()


def _fill(number: int, read: list[Tensor], written: list[Tensor]) -> None:
    run, inputs = _RUNS[number], list(read)
    for position, tensor in zip(run.written, written, strict=False):
        inputs.insert(position, tensor)
    arena = inputs[0].new_empty(run.arena_size, dtype=torch.uint8) if run.arena_size else None
    run.fill(arena, inputs, written[len(run.written) :])


def _new_results(number: int, sizes: str, read: list[Tensor]) -> list[Tensor]:
    return _RUNS[number].new_results(read[0])


def _run(number: int, sizes: str, read: list[Tensor]) -> list[Tensor]:
    results = _new_results(number, sizes, read)
    _fill(number, read, results)
    return results


def _check_fill(number: int, read: list[Tensor], written: list[Tensor]) -> None:
    for tensor in written[: len(_RUNS[number].written)]:
        _compat.check_writes("optimize", {"inductor": tensor})


# An operator that writes may return no list.
_LIBRARY = torch.library.Library("latentops", "FRAGMENT")
_LIBRARY.define("_run(int number, str sizes, Tensor[] read) -> Tensor[]")
_LIBRARY.impl("_run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("latentops::_run", _new_results, lib=_LIBRARY)
_LIBRARY.define("_fill(int number, Tensor[] read, Tensor(a!)[] written) -> ()")
_LIBRARY.impl("_fill", _fill, "CompositeExplicitAutograd")
torch.library.register_fake("latentops::_fill", _check_fill, lib=_LIBRARY)
