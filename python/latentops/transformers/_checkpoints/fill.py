"""Makes a model with no weights, and fills it from a checkpoint."""

import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers.utils.logging import tqdm

from latentops._models.floats import FLOAT_FORMATS
from latentops._models.kv_b import SplitKvB
from latentops._models.stored import Weight
from latentops.transformers._checkpoints.checkpoint import Checkpoint, refuse
from latentops.transformers._families import family_named
from latentops.transformers._packing import Slot, groups_of, install, joined, warn_of_floats
from latentops.transformers._tensor import as_parameter


class Item(NamedTuple):
    """What is read at once, and the parameters that it becomes."""

    slots: list[Slot]
    weights: list[Weight]  # one, or the halves of a kv_b_proj
    formats: list[str]  # to pack each in; empty for a plain tensor

    @property
    def nbytes(self) -> int:
        if not self.formats:
            return int(self.slots[0].tensor.nbytes)
        return sum(map(Weight.bytes_in, self.weights, self.formats))


def _maker_of(config: Any) -> Any:
    auto: Any = transformers.AutoModelForCausalLM
    if (family := family_named(config.model_type)) is None:
        return auto.from_config
    # The automatic class lacks some families, and some come only with a vision tower.
    head = "ForConditionalGeneration" if config.sub_configs else "ForCausalLM"
    name = family.prefix.removesuffix("Text") + head
    if not hasattr(transformers, name):
        refuse("model_type", "that of a whole model, with its head", repr(config.model_type))
    return getattr(transformers, name)._from_config


def _compute_buffers(module: Any, owner: Any) -> None:
    """Those that no checkpoint has, such as the rotation's frequencies."""
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    names = [n for n in module._non_persistent_buffers_set if module._buffers[n] is not None]
    for name in names:
        module._buffers[name] = torch.zeros_like(module._buffers[name], device="cpu")
    if names:
        owner._init_weights(module)
    for child in module.children():
        _compute_buffers(child, owner)


def empty_model(config: Any, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        model = _maker_of(config)(config, dtype=dtype)
    _compute_buffers(model, model)
    for pattern in model._keep_in_fp32_modules_strict or ():
        for slot in _slots_of(model):
            if re.search(pattern, slot.name) and slot.tensor.is_floating_point():
                slot.tensor.data = slot.tensor.data.float()
    return model.eval()


def _slots_of(model: nn.Module) -> list[Slot]:
    places = ((name, *name.rpartition(".")[::2]) for name in model.state_dict())
    return [Slot(model.get_submodule(path), attribute, name) for name, path, attribute in places]


class Plan:
    """Every tensor is found and checked before any is read."""

    def __init__(self, model: Any, checkpoint: Checkpoint, weights: str | None) -> None:
        self._checkpoint, self._wanted = checkpoint, weights
        checkpoint.name_as_in(model)
        slots = _slots_of(model)
        self._aliases: dict[int, list[str]] = {}  # Tied parameters are stored once.
        for slot in slots:
            self._aliases.setdefault(id(slot.tensor), []).append(slot.name)
        self._shared: dict[str, Slot] = {}  # an embedding, and the layer that has its bytes
        self.items = [item for group in groups_of(model) for item in self._packed(group)]
        packed = {slot.name for item in self.items for slot in item.slots}
        self._kept = [self._kept_as_it_is(slot) for slot in slots if slot.name not in packed]
        checkpoint.check_nothing_is_left()

    def _weight(self, slot: Slot) -> Weight:
        shape, checkpoint = tuple(slot.tensor.shape), self._checkpoint
        if slot.tensor.numel() == 0:
            return Weight([], shape)
        names = [slot.name, *self._aliases[id(slot.tensor)]]
        return checkpoint.weight(next((n for n in names if checkpoint.find(n)), slot.name), shape)

    def _packed(self, slots: list[Slot]) -> list[Item]:
        halves = self._checkpoint.halves(slots[0].name, tuple(slots[0].tensor.shape))
        weights = list(halves) if halves else [self._weight(slot) for slot in slots]
        formats = [each.format_for(self._wanted) for each in weights]
        if len(slots) == 1:
            return [Item(slots, weights, formats)]
        if formats[0] == formats[1]:
            return [Item(slots, [joined(weights)], formats[:1])]
        return [Item([slots[i]], [weights[i]], [formats[i]]) for i in range(2)]

    def _kept_as_it_is(self, slot: Slot) -> Item:
        """Embeddings stay in their published format, unless that is the model's own type."""
        weight = self._weight(slot)
        is_table = isinstance(slot.module, nn.Embedding) and slot.module.max_norm is None
        if not (is_table and weight.parts):
            return Item([slot], [weight], [])
        format = weight.format_for(None)
        for item in self.items:  # A tied output layer in the same format has the bytes already.
            is_tied = item.weights[0].parts[0].stored.name == weight.parts[0].stored.name
            if is_tied and item.formats == [format]:
                self._shared[slot.name] = item.slots[0]
                return Item([slot], [], [format])
        return Item(
            [slot], [weight], [] if format == FLOAT_FORMATS[slot.tensor.dtype] else [format]
        )

    @property
    def nbytes(self) -> int:
        return sum(item.nbytes for item in self.items + self._kept)

    def warn_of_changes(self) -> None:
        wanted = self._wanted
        missed = [item for item in self.items if wanted and set(item.formats) != {wanted}]
        warn_of_floats([item.slots[0].name for item in missed], wanted)
        changed = [
            weight
            for item in self._kept + ([] if wanted else self.items)
            for weight, format in zip(item.weights, item.formats, strict=False)
            if format == "q8_0" and weight.own_formats != {format}
        ]
        if not changed:
            return
        before = sum(each.nbytes for each in {part.stored for w in changed for part in w.parts})
        after = sum(weight.bytes_in("q8_0") for weight in changed)
        reasons = Counter(weight.why_changed() for weight in changed)
        counts = "; ".join(f"{count} with {reason}" for reason, count in reasons.items())
        warnings.warn(
            f"Some weights are repacked as q8_0 ({counts}). They take {after / 1e6:,.1f} MB in"
            f" place of {before / 1e6:,.1f}, and a decode step has that much more to read.",
            stacklevel=5,
        )

    def run(self) -> None:
        with tqdm(total=self.nbytes, desc="Loading weights", unit="B", unit_scale=True) as bar:
            for item in self.items + self._kept:
                size = item.nbytes
                self._read(item)
                bar.update(size)

    def _read(self, item: Item) -> None:
        slot = item.slots[0]
        if (owner := self._shared.get(slot.name)) is not None:
            value = as_parameter(owner.tensor.whole, slot.tensor.dtype)
        elif item.formats:
            packed = list(map(Weight.packed, item.weights, item.formats))
            return install(item.slots, SplitKvB(*packed) if len(packed) == 2 else packed[0])
        else:
            value = item.weights[0].unpacked(slot.tensor.dtype)
            if isinstance(slot.tensor, nn.Parameter):
                value = nn.Parameter(value, requires_grad=False)
        return setattr(slot.module, slot.attribute, value)


def check_memory(path: Path, needed: int) -> None:
    if needed > (free := _available_bytes()):
        expected = f"a model that fits in the {free / 1e9:,.1f} GB of memory that is available"
        refuse(path, expected, f"one of {needed / 1e9:,.1f} GB", MemoryError)


def _available_bytes() -> int:
    """What the system can give without swapping, or a container's whole limit if that is less."""
    import psutil  # Only here, as `patch` works without it.

    limits = (each.read_text().strip() for each in Path("/sys/fs/cgroup").glob("memory.max"))
    return min([int(psutil.virtual_memory().available), *(int(n) for n in limits if n.isdigit())])
