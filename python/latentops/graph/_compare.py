"""Times an optimised model beside its original, as a whole and module by module."""

import contextlib
import copy
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.utils import _pytree as pytree

from latentops._profile import profile
from latentops.graph._arguments import Arguments
from latentops.graph._caches import is_cache
from latentops.graph._optimized import Optimized, example_of
from latentops.graph._settings import refuse

_LEAST_SHOWN = 0.005  # of the original's time


class StepTime(NamedTuple):
    """The seconds of a call that go to the modules `where`, without their submodules.

    A `*` stands for any number. `operators` are those of ours that run there.
    """

    where: str
    original: float
    optimized: float
    operators: tuple[str, ...]


@dataclass(frozen=True)
class Comparison:
    """The median seconds of a whole call, and where they go, the dearest step first."""

    original: float
    optimized: float
    steps: list[StepTime]

    @property
    def speedup(self) -> float:
        return self.original / self.optimized

    def __str__(self) -> str:
        least = _LEAST_SHOWN * self.original
        shown = [each for each in self.steps if max(each.original, each.optimized) >= least]
        rest = [each for each in self.steps if each not in shown]
        others = StepTime(
            "others", sum(s.original for s in rest), sum(s.optimized for s in rest), ()
        )
        whole = StepTime(
            f"a whole call: {self.speedup:.2f} times as fast", self.original, self.optimized, ()
        )
        lines = [
            f"{1e3 * before:12.2f}{1e3 * after:12.2f}  {where or 'the model itself'}"
            + (f" ({', '.join(operators)})" if operators else "")
            for where, before, after, operators in (*shown, *[others] * bool(rest), whole)
        ]
        return "\n".join(["original, ms  ours, ms".rjust(24), *lines])


def _kind_of(label: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", label)


@contextlib.contextmanager
def _timing_modules(model: torch.nn.Module, seconds: dict[str, float]) -> Iterator[None]:
    """Add each stretch of time to the innermost module that is running."""
    running, since = [""], time.perf_counter()

    def switch(entered: str | None) -> None:
        nonlocal since
        seconds[running[-1]] += time.perf_counter() - since
        running.pop() if entered is None else running.append(entered)
        since = time.perf_counter()

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            kind = _kind_of(name)
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, k=kind: switch(k)))
            hooks.enter_context(module.register_forward_hook(lambda *_: switch(None)))
        since = time.perf_counter()
        yield
        switch(None)


class _Stopwatch(Interpreter):
    def __init__(
        self, module: GraphModule, seconds: dict[str, float], operators: dict[str, set[str]]
    ) -> None:
        super().__init__(module)
        self._seconds, self._operators = seconds, operators
        self.extra_traceback = False

    def run_node(self, n: Node) -> Any:
        steps = n.meta.get("steps", ())
        if not steps:
            return super().run_node(n)
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        with profile() if steps[0].is_ours else contextlib.nullcontext() as calls:
            start = time.perf_counter()
            result = self.call_function(n.target, args, kwargs)
            seconds = time.perf_counter() - start
        times = [each.seconds for each in calls.calls] if calls else [seconds]
        for step, each in zip(steps, times, strict=False):
            self._seconds[_kind_of(step.label)] += each
            self._operators[_kind_of(step.label)].update([step.name] * step.is_ours)
        return result


def compare(
    fast: Optimized,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    rounds: int = 5,
) -> Comparison:
    """Time a call of an optimised model and of its original, in turn, on the CPU.

    Each call gets copies of the arguments. Buffers that the model writes are written by every call.

    Args:
        fast: What `optimize` has returned.
        example_inputs: The positional arguments of the call: a tuple, or one tensor.
        example_kwargs: Its keyword arguments.
        rounds: How often each is timed, after a first call that is not.
    """
    if not isinstance(fast, Optimized):
        refuse(TypeError, "fast", "a result of optimize", type(fast).__name__)
    if type(rounds) is not int or rounds < 1:
        refuse(ValueError, "rounds", "a whole number from 1", repr(rounds))
    if fast._planner.state.is_training():
        refuse(ValueError, "fast", "one in eval() mode", "one in training mode")
    example = pytree.tree_map_only(
        torch.Tensor, torch.Tensor.detach, example_of(example_inputs, example_kwargs), is_cache
    )
    for tensor in Arguments(*example).tensors:
        if not tensor.is_cpu:
            refuse(ValueError, "example_inputs", "tensors on the CPU", f"one on {tensor.device}")

    def seconds_of(model: Callable[..., Any], around: Any = None) -> float:
        args, kwargs = copy.deepcopy(example)
        with around or contextlib.nullcontext():
            start = time.perf_counter()
            model(*args, **kwargs)
            return time.perf_counter() - start

    before: dict[str, float] = defaultdict(float)
    after: dict[str, float] = defaultdict(float)
    operators: dict[str, set[str]] = defaultdict(set)

    def step_by_step(*args: Any, **kwargs: Any) -> None:
        arguments = Arguments(args, kwargs)
        if (layout := fast._planner.plan_for(arguments)[1]) is not None:
            layout.run(arguments, lambda module: _Stopwatch(module, after, operators))

    with torch.no_grad():
        whole = [(seconds_of(fast.original), seconds_of(fast)) for _ in range(rounds + 1)][1:]
        for _ in range(rounds):
            seconds_of(step_by_step)
        for _ in range(rounds):
            seconds_of(fast.original, _timing_modules(fast._planner.state.module, before))
    steps = [
        StepTime(
            where, before[where] / rounds, after[where] / rounds, tuple(sorted(operators[where]))
        )
        for where in before | after
    ]
    original, optimized = map(statistics.median, zip(*whole, strict=True))
    return Comparison(original, optimized, sorted(steps, key=lambda each: -max(each[1:3])))
