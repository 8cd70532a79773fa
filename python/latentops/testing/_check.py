"""The comparison of values and gradients, in valid calls and in mismatched ones."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import latentops as lo
from latentops import _native
from latentops._reference import Array
from latentops._results import short_name
from latentops._schema import Schema, unpack
from latentops.testing._backends import LAYOUTS, Setup, blank_outputs, has_gpu
from latentops.testing._cases import SIZES, Case, cases_of
from latentops.testing._mismatches import margin_for, mismatches_of

# A unit in the last place of the narrow types. The others leave room for the errors of a sum.
TOLERANCES = {
    "fp64": 1e-12,
    "fp32": 1e-5,
    "fp16": 2**-10,
    "bf16": 2**-7,
    "fp8_e4m3fn": 2**-3,
    "fp8_e5m2": 2**-2,
}
_STEP = 1e-6  # of a central difference, whose own error is then about 1e-9
_DIRECTIONS = 3


def _is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and short_name(value.dtype) in TOLERANCES


def _widened(values: Sequence[Any]) -> list[Any]:
    return [
        v.astype(np.float64 if _is_float(v) else v.dtype) if isinstance(v, np.ndarray) else v
        for v in values
    ]


def _rms(values: Array) -> float:
    finite = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(np.square(finite)))) if finite.size else 0


class _Check:
    def __init__(
        self, schema: Schema, reference: Callable[..., Any] | None, tolerances: Mapping[str, float]
    ) -> None:
        self.schema, self.reference, self.tolerances = schema, reference, tolerances

    def expected(self, inputs: Sequence[Any]) -> list[Any]:
        """Return every argument as it should be after the call."""
        count = len(self.schema.outputs)
        if self.reference is None:
            values = [v.copy() if isinstance(v, np.ndarray) else v for v in inputs]
            return [*values, *unpack(_native.reference(self.schema.name)(*values, *[None] * count))]
        values = _widened(inputs)
        results = unpack(self.reference(*values[: self.schema.count_for(self.reference, values)]))
        return [*values, *results, *[None] * (count - len(results))]

    def compare(self, name: str, got: Array, expected: Any, tolerance: float | None = None) -> None:
        """A value may be off by the tolerance times its size plus the tensor's typical size."""
        if expected is None or got.shape != np.shape(expected):
            shape = "nothing" if expected is None else f"shape {np.shape(expected)}"
            raise AssertionError(
                f"{name}: the reference gives {shape}, and the operator shape {got.shape}"
            )
        if not _is_float(got):
            return np.testing.assert_array_equal(got, expected, err_msg=name)
        exact = np.asarray(expected).astype(np.float64)
        tolerance = tolerance or self.tolerances[short_name(got.dtype)]
        return np.testing.assert_allclose(
            got.astype(np.float64), exact, tolerance, tolerance * _rms(exact), err_msg=name
        )

    def values(self, setup: Setup, inputs: Sequence[Any], expected: Sequence[Any]) -> list[Any]:
        after = setup.run(self.schema, inputs)
        for argument, got, exact in zip(self.schema.arguments, after, expected, strict=True):
            if argument.role in ("updated", "output") and got is not None:
                self.compare(argument.name, got, exact)
        return after

    def slope(
        self, inputs: Sequence[Any], grads: Sequence[Any], position: int, direction: Array
    ) -> float:
        """Return how fast the sum of outputs times their gradients changes as one input moves."""
        ends = []
        for step in (_STEP, -_STEP):
            moved = _widened(inputs)
            moved[position] = np.asarray(moved[position] + step * direction)
            ends.append(self.expected(moved))
        # An output that stays infinite, as the logsumexp of no values does, has not changed.
        changes = (
            g * np.subtract(up, down, out=np.zeros_like(g), where=up != down)
            for g, up, down in zip(_widened(grads), *ends, strict=True)
            if g is not None
        )
        return sum(float(np.sum(each)) for each in changes) / (2 * _STEP)


class _GradientCheck:
    """Compares the backward pass with central differences of the reference, along random lines."""

    def __init__(self, check: _Check, backward: Schema, case: Case, values: Sequence[Any]) -> None:
        self.check, self.backward = check, backward
        count = len(check.schema.inputs)
        self.tolerance = max(1e-7, check.tolerances.get(case.dtype, 0))
        self.grads = [
            case.normal(*value.shape, dtype=short_name(value.dtype))
            if i >= count and _is_float(value)
            else None
            for i, value in enumerate(values)
        ]
        sources = {output.source for output in backward.outputs}
        self.wanted = [i in sources and _is_float(values[i]) for i in range(count)]
        self.lines = [
            (i, direction, check.slope(values[:count], self.grads, i, direction))
            for i in range(count)
            if self.wanted[i]
            for direction in case.random.standard_normal((_DIRECTIONS, *values[i].shape))
        ]

    def run(self, setup: Setup, values: Sequence[Any]) -> None:
        names = [f"the gradient of {argument.name}" for argument in self.check.schema.inputs]
        together = setup.gradients(self.backward, values, self.grads, self.wanted)
        # Errors add up as a random walk. A gradient that cancels is judged by those that came in.
        incoming = max(
            float(np.linalg.norm(g.astype(np.float64))) for g in self.grads if g is not None
        )
        for i, direction, slope in self.lines:
            gradient = together[i].astype(np.float64)
            got = float(np.sum(gradient * direction))
            if not abs(got - slope) <= 4 * self.tolerance * (
                float(np.linalg.norm(gradient)) + incoming
            ):
                raise AssertionError(
                    f"{names[i]} gives a slope of {got:.8g}, and the reference {slope:.8g}"
                )
        for i in np.flatnonzero(self.wanted).tolist() if sum(self.wanted) > 1 else ():
            alone = setup.gradients(
                self.backward, values, self.grads, [j == i for j in range(len(names))]
            )
            self.check.compare(f"{names[i]}, asked for alone", alone[i], together[i])


def _check_mismatches(
    check: _Check, backends: Sequence[str], case: Case, inputs: Sequence[Any], with_shapes: bool
) -> None:
    """A call that is accepted must depend on no byte outside its tensors.

    Each tensor is followed by a margin, so a kernel that overruns it still stays in our memory.
    """
    schema = check.schema
    margin = margin_for([*inputs, *blank_outputs(schema, inputs)])
    isas = [backend for backend in backends if backend != "cuda"]
    for mismatch, backend in itertools.product(
        mismatches_of(schema, inputs, with_shapes), isas[-1:] + ["cuda"] * ("cuda" in backends)
    ):
        with _described(schema.name, case, backend, f"it accepts {mismatch.description}"):
            try:
                amid_nans = Setup(backend, margin=margin).run(schema, mismatch.inputs)
                amid_zeros = Setup(backend, margin=margin, filler=0).run(schema, mismatch.inputs)
            except (TypeError, ValueError, IndexError):
                continue
            except RuntimeError as error:  # A plug-in's own exception refuses; a GPU's fault not.
                if "the plug-in failed" not in str(error):
                    raise
                continue
            results = [
                (i, argument.name, amid_nans[i])
                for i, argument in enumerate(schema.arguments)
                if argument.role in ("updated", "output") and amid_nans[i] is not None
            ]
            for i, name, got in results:
                check.compare(f"{name} depends on memory outside the tensors", got, amid_zeros[i])
            if mismatch.new_type is None:
                continue
            # A type that is read as one of the same size or less shows only in the values.
            expected = check.expected(mismatch.inputs)
            for i, name, got in results:
                types = (case.dtype, mismatch.new_type, short_name(got.dtype))
                tolerance = max(check.tolerances.get(each, 0) for each in types)
                check.compare(name, got, expected[i], tolerance)


def _setups(schema: Schema, backends: Sequence[str], case: Case) -> Iterator[Setup]:
    tiles = lo.tiling(schema.name)
    for backend in backends:
        if backend == "cuda" and case.dtype == "fp64" and schema.fp64_by_reference:
            continue
        yield from (Setup(backend, layout, 1 if layout == "dense" else 3) for layout in LAYOUTS)
    best = [backend for backend in backends if backend != "cuda"][-1:]
    for name, tile in tiles.items():
        yield from (
            Setup(isa, "dense", 3, ((name, size),)) for isa in best for size in tile.candidates
        )


def _inputs_of(schema: Schema, given: Mapping[str, Any]) -> list[Any]:
    names = [argument.name for argument in schema.inputs]
    if unknown := [name for name in given if name not in names]:
        raise TypeError(schema.error("argument", f"one of {', '.join(names)}", repr(unknown[0])))
    return [given.get(argument.name, argument.default) for argument in schema.inputs]


def _accepts(schema: Schema, inputs: Sequence[Any]) -> bool:
    try:
        blank_outputs(schema, inputs)
    except ValueError:
        return False
    return True


@contextlib.contextmanager
def _described(*parts: object) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{'; '.join(map(str, parts))}: {error}") from None


def check_op(
    op: str,
    reference: Callable[..., Any] | None = None,
    *,
    arguments: Callable[[Case], Mapping[str, Any] | None] | None = None,
    options: Mapping[str, Any] | None = None,
    dtypes: Sequence[str] | None = None,
    sizes: Sequence[tuple[int, int]] = SIZES,
    backends: Sequence[str] | None = None,
    tolerances: Mapping[str, float] | None = None,
    gradients: bool = True,
    mismatches: bool = True,
) -> int:
    """Raise an AssertionError unless an operator agrees with a reference. Return the calls checked.

    Each type and size is tried on each back end, with several strides, threads and tile sizes.
    A kernel must fill its outputs, and change no input and no byte around its tensors. Given
    tensors that disagree in size or type, it must refuse, or stay within them and be right.

    Args:
        op: The operator's name.
        reference: Takes its arguments by position, with floats as float64, and returns its outputs
            or updates its arguments. By default, the reference in the operator's declaration.
        arguments: Makes NumPy arrays and options by name for a `Case`, or returns None to leave it
            out. By default, each tensor that is needed holds normal values, [rows, width], and
            once of rank 1 and 3 unless the operator refuses those.
        options: More arguments, the same in every case.
        dtypes: By default, the floating-point types of the first argument.
        sizes: Pairs of rows and width.
        backends: Instruction sets, and "cuda". By default, all that can run here.
        tolerances: Relative, by type, in place of those in `TOLERANCES`.
        gradients: Whether to check the backward pass, if there is one.
        mismatches: Whether to try one tensor at a time with a smaller shape or another float type.
            Those calls are not counted.
    """
    schema = Schema(op)
    if reference is None and not schema.has_reference:
        raise ValueError(
            f"[check_op] reference: expected a function, as {op} declares none, got None"
        )
    needed = [each for each in schema.inputs if each.is_tensor and not each.optional]
    make = arguments or (lambda c: {each.name: c.normal(*c.shape) for each in needed})
    usable = [*lo.info()["available_isas"], *["cuda"] * ("cuda" in lo.list_ops()[op] and has_gpu())]
    if lacking := [backend for backend in backends or () if backend not in usable]:
        raise ValueError(f"[check_op] backends: expected some of {usable}, got {lacking[0]!r}")
    check = _Check(schema, reference, TOLERANCES | dict(tolerances or {}))
    backward = schema.backward if gradients else None
    if backward and reference is None and "fp64" not in needed[0].types:
        raise ValueError(
            "[check_op] reference: expected a function, as gradients need float64, got None"
        )

    calls, with_shapes = 0, True
    for dtype in dtypes or [name for name in needed[0].types if name in TOLERANCES]:
        passed = []
        for case in cases_of(dtype, sizes, varies_rank=arguments is None):
            if (made := make(case)) is None:
                continue
            inputs = _inputs_of(schema, {**(options or {}), **made})
            if case.rank != 2 and not _accepts(schema, inputs):
                continue
            expected, slopes = check.expected(inputs), None
            for setup in _setups(schema, backends or usable, case):
                with _described(op, case, setup):
                    after = check.values(setup, inputs, expected)
                    if backward is not None:
                        slopes = slopes or _GradientCheck(check, backward, case, after)
                        slopes.run(setup, after)
                calls += 1
            passed.append((case, inputs))
        if mismatches and passed:
            # The first with three rows and columns: with two, one fewer would broadcast.
            case, inputs = max(passed, key=lambda each: min(each[0].rows, each[0].width, 3))
            _check_mismatches(check, backends or usable, case, inputs, with_shapes)
            with_shapes = False  # Checks of shapes do not depend on the type.
    if calls == 0:
        raise ValueError(
            "[check_op] dtypes, sizes and arguments: expected a case to check, got none"
        )
    return calls
