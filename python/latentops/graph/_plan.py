"""One kind of call, from the model to a function.

Each level is made far less often than the next:

- A `Plan` is a trace with its operators recognised. It serves all sizes that pass its guards.
- A `Variant` is that graph after the core's passes. A plan needs another only for sizes at which
  an operator's rule decides otherwise.
- A `Layout` has the sizes of one call, and the places of its values in the arena.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from latentops import _native
from latentops.graph import _tidy
from latentops.graph._arguments import Arguments, storage_of
from latentops.graph._capture import Captured, capture
from latentops.graph._editor import Editor
from latentops.graph._lower import Lowered
from latentops.graph._names import Names
from latentops.graph._nodes import CALL, FIXED, WEIGHTS, fake
from latentops.graph._numbers import Numbers
from latentops.graph._rebuild import Rebuilt
from latentops.graph._recognise import recognise
from latentops.graph._report import Report, report_of
from latentops.graph._samples import Samples
from latentops.graph._settings import Settings
from latentops.graph._sizes import Symbols, Values
from latentops.graph._stages import Memo, Stages
from latentops.graph._state import State
from latentops.graph._varying import Axes

_MOST_VARIANTS = 8
_MOST_LAYOUTS = 8  # One takes a few milliseconds to make again.


class Shared:
    """What the plans of one model share: folded weights, and an arena for each call in progress."""

    def __init__(self) -> None:
        self.memo, self.samples = Memo(), Samples()
        self.spare_arenas: list[torch.Tensor] = []

    def take_arena(self, size: int) -> torch.Tensor:
        try:
            if (arena := self.spare_arenas.pop()).numel() >= size:
                return arena
            del arena
        except IndexError:
            pass
        with torch.inference_mode(False):
            return torch.from_numpy(_native.new_pages(size))


def _storages(captured: Captured, arguments: Arguments) -> dict[Node, int]:
    given = {**captured.state, **dict(zip(captured.inputs, arguments.tensors, strict=True))}
    return {node: storage_of(t) for node, t in given.items() if isinstance(t, torch.Tensor)}


def _stages_of(captured: Captured, arguments: Arguments, settings: Settings) -> dict[Node, int]:
    stages = {}
    for node, value in captured.state.items():
        # torch does not count the changes to an inference tensor, so only a parameter is trusted.
        is_counted = isinstance(value, torch.Tensor) and not value.is_inference()
        stages[node] = WEIGHTS if is_counted or isinstance(value, torch.nn.Parameter) else CALL
    for node, name in zip(captured.inputs, arguments.names, strict=True):
        stages[node] = FIXED if name in settings.constant else CALL
    return stages


class Recognised:
    """What every variant of a plan starts from."""

    def __init__(
        self, captured: Captured, arguments: Arguments, settings: Settings, shared: Shared
    ) -> None:
        self.captured, self.settings, self.shared = captured, settings, shared
        _tidy.inline_modes(captured.module)
        graph, storages = captured.module.graph, _storages(captured, arguments)
        self.symbols = Symbols(graph, list(map(fake, captured.inputs)), arguments.tensors)
        editor = Editor(graph, self.symbols, settings.exclude)
        with editor.without_guards():
            stages = _stages_of(captured, arguments, settings)
            recognise(editor, captured.state, stages, storages, settings)
            self.lowered, self._misses = Lowered(editor), editor.misses
        changing = [storage for node, storage in storages.items() if _tidy.is_rigid(node)]
        self.lowered.core.inputs_may_overlap = len(set(changing)) < len(changing)

    def optimised(self, core: _native.Graph) -> _native.Graph:
        options = self.settings.force, self.settings.inductor, list(self.settings.exclude)
        return core.optimized(*options, self.settings.passes, self._misses)


class Variant:
    """`core` is the recognised graph, with the sizes of the first call that needs this variant."""

    def __init__(self, source: Recognised, core: _native.Graph) -> None:
        captured, settings, shared = source.captured, source.settings, source.shared
        self.source, self.core = source, source.optimised(core)
        rebuilt = Rebuilt(source.lowered, self.core, settings.inductor)
        self.runs, self.steps = rebuilt.runs, rebuilt.steps
        self.sizes_for = source.symbols.compile(list(rebuilt.sizes))
        state = {
            new: captured.state[old]
            if old in captured.state
            else getattr(captured.module, str(old.target))
            for old, new in rebuilt.placeholders.items()
            if old not in captured.inputs
        }
        inputs = [rebuilt.placeholders[node] for node in captured.inputs]
        self.stages = Stages(rebuilt, state, inputs, shared.memo, shared.samples, settings.inductor)


class Layout:
    """`core` is the variant's graph, at the sizes that the symbols' `values` give."""

    def __init__(self, variant: Variant, core: _native.Graph, values: Values) -> None:
        self._variant, self._core, self._values = variant, core, values
        runs = variant.runs
        if core is not variant.core:
            runs = [run if run.stage == WEIGHTS else run.resized(core) for run in runs]
        self._context = runs, variant.sizes_for(*values)
        self._arena_size = 0 if variant.source.settings.inductor else core.arena_size

    @functools.cached_property
    def report(self) -> Report:
        variant, source = self._variant, self._variant.source
        operations = {True: 0, False: 0}  # ours, and torch's
        for step in (step for step in variant.steps if step.stage == CALL):
            count = sum(source.lowered.operations.get(value, 0) for value in step.results)
            operations[step.is_ours] += source.symbols.evaluate(count, self._values)
        share = operations[True] / max(sum(operations.values()), 1)
        return report_of(self._core, share, variant.stages.folded_bytes())

    def run(
        self, arguments: Arguments, interpreter: Callable[[GraphModule], Interpreter] | None = None
    ) -> Any:
        source, size = self._variant.source, self._arena_size
        device = source.lowered.device
        is_kept = size > 0 and device.type == "cpu"
        if is_kept:
            arena = source.shared.take_arena(size)
        else:  # On a GPU, torch's allocator knows the streams and the graphs being captured.
            arena = torch.empty(size, dtype=torch.uint8, device=device)
        try:
            results = self._variant.stages.run(self._context, arena, arguments.tensors, interpreter)
        finally:
            if is_kept:
                source.shared.spare_arenas.append(arena)
        return source.captured.assemble(results, arguments.caches)


class Plan:
    def __init__(
        self,
        model: State,
        names: Names,
        arguments: Arguments,
        varying: Axes,
        settings: Settings,
        shared: Shared,
    ) -> None:
        self.numbers = Numbers(model.loose_tensors)
        with self.numbers.undoing_writes():
            captured = capture(model.module, arguments, varying, self.numbers, names)
        self.numbers.record(captured.state)
        self.enables_gradients = _tidy.enables_gradients(captured.module)
        self._source = Recognised(captured, arguments, settings, shared)
        self.variants: deque[Variant] = deque(maxlen=_MOST_VARIANTS)
        self._layouts: dict[Values, Layout] = {}  # in the order of their last use

    def layout_for(self, arguments: Arguments) -> Layout | None:
        """Return None if the plan does not hold at the call's sizes."""
        if (values := self._source.symbols.match(arguments.measures)) is None:
            return None
        if (layout := self._layouts.pop(values, None) or self._new_layout(values)) is not None:
            self._layouts[values] = layout
        if len(self._layouts) > _MOST_LAYOUTS:
            del self._layouts[next(iter(self._layouts))]
        return layout

    def _new_layout(self, values: Values) -> Layout | None:
        shapes = self._source.lowered.shapes(*values)
        for variant in self.variants:
            if (core := _resized(variant.core, shapes)) is not None and core.decisions_hold():
                return Layout(variant, core, values)
        if (core := _resized(self._source.lowered.core, shapes)) is None:
            return None
        if len(self.variants) == _MOST_VARIANTS:
            self._layouts.clear()  # which may be the oldest variant's
        self.variants.append(variant := Variant(self._source, core))
        return Layout(variant, variant.core, values)


def _resized(core: _native.Graph, shapes: Any) -> _native.Graph | None:
    try:
        return core.resized(shapes)
    except ValueError:  # One of our operators does not take these sizes.
        return None
