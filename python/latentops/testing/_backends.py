"""Runs a call on each back end, with its tensors laid out in memory in several ways."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

import latentops as lo
from latentops import _dispatch
from latentops._devices import Cuda, UnavailableError
from latentops._reference import Array
from latentops._results import numpy_type, short_name
from latentops._schema import Argument, Schema, pack

# In the last two, each argument has another of the first four.
Layout = Literal["dense", "gaps", "scattered", "reversed", "mixed", "remixed"]
LAYOUTS: tuple[Layout, ...] = ("dense", "gaps", "scattered", "mixed", "remixed")
_MIXTURE: tuple[Layout, ...] = ("reversed", "dense", "scattered", "gaps")
# A NaN in every float type, so that an output that is not filled shows.
_FILLER = 0xFF


def has_gpu() -> bool:
    try:
        Cuda()
    except UnavailableError:
        return False
    return True


class _Placed:
    """A tensor's copy, within a larger buffer whose other bytes must not change."""

    def __init__(self, array: Array, argument: Argument, layout: Layout, setup: "Setup") -> None:
        self.argument, self.array, on_cuda = argument, array, setup.backend == "cuda"
        # What is written needs a dense last axis, and a cache may need dense pages too.
        is_scattered = layout == "scattered" and argument.role == "input"
        self.strides, span = [0] * array.ndim, 2 if is_scattered else 1
        for axis in range(array.ndim) if is_scattered else reversed(range(array.ndim)):
            span += 3 if layout != "dense" and axis == 0 and array.ndim > 1 else 0
            self.strides[axis], span = span, span * max(1, array.shape[axis])
        self.start = 16 if layout == "dense" else 17
        size = (self.start + span + 16) * array.itemsize + setup.margin
        self.memory = np.full(size, setup.filler, np.uint8)
        if array.ndim > 1 and array.size and layout == "reversed" and not on_cuda:  # torch cannot
            self.start += self.strides[0] * (len(array) - 1)
            self.strides[0] *= -1
        if array.ndim > 1 and array.strides[0] == 0 and argument.role == "input":
            self.strides[0] = 0
        if argument.role != "output":
            self._view(self.memory)[...] = array
        self.before = self.memory.copy()
        self.on_device: Any = None
        self.tensor: Any = self._view(self.memory)
        if on_cuda:
            device = Cuda()
            self.on_device = device.put(self.memory, "uint8")
            typed = self.on_device.view(getattr(device.torch, array.dtype.name))
            self.tensor = typed.as_strided(array.shape, self.strides, self.start)

    def _view(self, memory: Array) -> Array:
        size = self.array.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.array.shape, self.array.dtype, memory, self.start * size, strides)

    def result(self) -> Array:
        after = self.memory if self.on_device is None else self.on_device.cpu().numpy()
        if self.argument.role != "input":
            self._view(self.before)[...] = self._view(after)
        if not np.array_equal(after, self.before):
            place = "to it" if self.argument.role == "input" else "outside it"
            raise AssertionError(f"{self.argument.name}: the kernel has written {place}")
        return self._view(after)


def blank_outputs(schema: Schema, values: Sequence[Any]) -> list[Array | None]:
    """Return arrays of the outputs' types and shapes."""
    described = [(v.dtype.name, v.shape) if isinstance(v, np.ndarray) else v for v in values]
    schema.check(described)

    def blank(output: Argument) -> Array:
        like = values[output.like]
        dtype = output.dtype or (like.lower() if isinstance(like, str) else short_name(like.dtype))
        shapes = [getattr(value, "shape", None) for value in values]
        return np.empty(
            output.shape(shapes, schema.computed_sizes(output, described)), numpy_type(dtype)
        )

    return [blank(output) if output.is_wanted(values) else None for output in schema.outputs]


@dataclass(frozen=True)
class Setup:
    """One way to run a call. `backend` is "cuda" or an instruction set."""

    backend: str
    layout: Layout = "dense"
    threads: int = 1
    tiles: tuple[tuple[str, int], ...] = ()
    margin: int = 0  # further bytes after each tensor
    filler: int = _FILLER  # the byte around the tensors, and in the outputs

    def __str__(self) -> str:
        tiles = "".join(f", {name}={size}" for name, size in self.tiles)
        return f"{self.backend}, {self.layout} memory, threads={self.threads}{tiles}"

    @contextlib.contextmanager
    def _settings(self, op: str) -> Iterator[None]:
        before = lo.info()
        tiles = {name: t.size if t.source == "set" else None for name, t in lo.tiling(op).items()}
        try:
            lo.set_max_isa(before["isa"] if self.backend == "cuda" else self.backend)
            lo.set_num_threads(self.threads)
            lo.set_tiling(op, **dict(self.tiles))
            yield
        finally:
            lo.set_max_isa(before["isa"])
            lo.set_num_threads(before["threads"])
            lo.set_tiling(op, **tiles)

    def run(self, schema: Schema, inputs: Sequence[Any]) -> list[Any]:
        """Return every argument as it is after the call, outputs included."""
        values = [*inputs, *blank_outputs(schema, inputs)]
        placed = []
        for i, (argument, value) in enumerate(zip(schema.arguments, values, strict=True)):
            layout = {"mixed": _MIXTURE[i % 4], "remixed": _MIXTURE[(i + 1) % 4]}.get(
                self.layout, self.layout
            )
            placed.append(
                _Placed(value, argument, layout, self) if isinstance(value, np.ndarray) else value
            )
        with self._settings(schema.name):
            _dispatch.operator(schema.name)(
                *(v.tensor if isinstance(v, _Placed) else v for v in placed)
            )
        lo.check_device_errors()
        return [value.result() if isinstance(value, _Placed) else value for value in placed]

    def gradients(
        self, schema: Schema, values: Sequence[Any], grads: Sequence[Any], wanted: Sequence[bool]
    ) -> list[Any]:
        """Return a gradient or None for each input, by `schema`, which is a backward operator."""
        count = len(schema.inputs)
        return schema.gradients(
            lambda *given: pack(self.run(schema, given[:count])[count:]), values, grads, wanted
        )
