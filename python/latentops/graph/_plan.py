"""One kind of call, from the model to a function: capture, recognise, optimise and rebuild."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from latentops import _native
from latentops.graph import (
    _magnify,
    _spell_attention,
    _spell_rope,
    _spell_values,
    _spell_writes,
    _tidy,
)
from latentops.graph._arguments import Arguments, storage_of
from latentops.graph._capture import Captured, capture
from latentops.graph._editor import Editor
from latentops.graph._lower import CALL, FIXED, WEIGHTS, Lowered
from latentops.graph._names import Names
from latentops.graph._numbers import Numbers
from latentops.graph._precision import lower_precision
from latentops.graph._rebuild import Rebuilt
from latentops.graph._report import NearMiss, Report
from latentops.graph._samples import Samples
from latentops.graph._stages import Memo, Stages
from latentops.graph._state import State

_NORM_SPELLINGS = (
    _spell_values.activation,
    _spell_values.norm,
    _spell_values.scaled_rms_norm,
    _spell_values.plain_rms_norm,
)
_OTHER_SPELLINGS = (
    _spell_values.convolution,
    _spell_attention.attention,
    _spell_attention.written_out,
    _spell_rope.rotation,
    _spell_rope.complex_rotation,
    _spell_values.without_widening,
)


class Settings(NamedTuple):
    force: bool
    precision: torch.dtype | None
    inductor: bool
    passes: tuple[str, ...]
    constant: frozenset[str | int] = frozenset()
    exclude: frozenset[str] = frozenset()
    is_cut_short: bool = False  # Steps of the model that we cannot see will read the results.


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


def _recognise(captured: Captured, storages: Mapping[Node, int], settings: Settings) -> Editor:
    _tidy.inline_modes(captured.module)
    editor = Editor(captured.module.graph, settings.exclude)
    _tidy.tidy(editor, storages)
    for spelling in _NORM_SPELLINGS:
        editor.sweep(spelling)
    _magnify.mark(editor.graph, captured.state, settings.is_cut_short and not settings.force)
    for spelling in _OTHER_SPELLINGS:
        editor.sweep(spelling)
    editor.sweep(_spell_attention.unrecognised)
    if settings.precision is not None:
        lower_precision(editor, settings.precision)
    if "cache_write" not in settings.exclude:
        _spell_writes.cache_writes(editor)
    _tidy.merge_repeats(editor)
    return editor


def _stages_of(captured: Captured, arguments: Arguments, settings: Settings) -> dict[Node, int]:
    stages = {}
    for node, value in captured.state.items():
        # torch does not count the changes to an inference tensor, so only a parameter is trusted.
        is_counted = isinstance(value, torch.Tensor) and not value.is_inference()
        stages[node] = WEIGHTS if is_counted or isinstance(value, torch.nn.Parameter) else CALL
    for node, name in zip(captured.inputs, arguments.names, strict=True):
        stages[node] = FIXED if name in settings.constant else CALL
    return {node: CALL if _tidy.is_rigid(node) else stage for node, stage in stages.items()}


def _optimised(
    editor: Editor, stages: Mapping[Node, int], storages: Mapping[Node, int], settings: Settings
) -> tuple[Lowered, Report]:
    lowered = Lowered(editor.graph, stages)
    changing = [storage for node, storage in storages.items() if _tidy.is_rigid(node)]
    lowered.core.inputs_may_overlap = len(set(changing)) < len(changing)
    fields = lowered.core.optimize(
        settings.force, settings.inductor, settings.passes, editor.misses
    )
    if settings.exclude & fields["replaced"].keys() and "fuse" in settings.passes:
        # An excluded operator is never offered, so a pattern has brought this one in.
        passes = tuple(name for name in settings.passes if name != "fuse")
        return _optimised(editor, stages, storages, settings._replace(passes=passes))
    misses = [NearMiss(*each) for each in fields["near_misses"]]
    return lowered, Report(**{**fields, "near_misses": misses})


class Plan:
    def __init__(
        self, model: State, names: Names, arguments: Arguments, settings: Settings, shared: Shared
    ):
        self.numbers = Numbers(model.loose_tensors)
        with self.numbers.undoing_writes():
            captured = capture(model.module, arguments, self.numbers, names)
        self.numbers.record(captured.state)
        self.enables_gradients = _tidy.enables_gradients(captured.module)
        storages = _storages(captured, arguments)
        editor = _recognise(captured, storages, settings)
        stages = _stages_of(captured, arguments, settings)
        lowered, self.report = _optimised(editor, stages, storages, settings)
        rebuilt = Rebuilt(lowered, stages, settings.inductor, "fold" in settings.passes)
        state = {
            new: captured.state[old]
            if old in captured.state
            else getattr(captured.module, str(old.target))
            for old, new in rebuilt.placeholders.items()
            if old not in captured.inputs
        }
        inputs = [rebuilt.placeholders[node] for node in captured.inputs]
        self.stages = Stages(rebuilt, state, inputs, shared.memo, shared.samples, settings.inductor)
        self._assemble, self._shared = captured.assemble, shared
        self._device = lowered.device
        self._arena_size = 0 if settings.inductor else lowered.core.arena_size

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        size = self._arena_size
        if size == 0 or self._device.type != "cpu":
            # On a GPU, torch's allocator knows the streams and the graphs that are being captured.
            arena = torch.empty(size, dtype=torch.uint8, device=self._device) if size else None
            return self._assemble(self.stages(arena, tensors))
        arena = self._shared.take_arena(size)
        try:
            return self._assemble(self.stages(arena, tensors))
        finally:
            self._shared.spare_arenas.append(arena)
