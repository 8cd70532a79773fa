"""Says which of a model's parameters are packed, and packs those of a model in memory."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from latentops._models.floats import FLOAT_FORMATS
from latentops._models.stored import BLOCK_COLUMNS, InMemory, Weight
from latentops._packed import PANEL_ROWS
from latentops.transformers._modules import (
    are_plain_experts,
    is_gated_mlp,
    is_grouped_linear,
    mix_in,
    stock_class,
)
from latentops.transformers._tensor import PackedTensor, as_parameter

WEIGHT_FORMATS = "q4_0", "q8_0", "bf16", "fp16", "fp32"

# These choose experts or tokens. They are small, and a rounded one would choose differently.
_ROUTERS = {"gate", "router", "shared_expert_gate", "weights_proj"}


class Slot(NamedTuple):
    """A parameter's place."""

    module: Any
    attribute: str
    name: str  # as in the state_dict

    @property
    def tensor(self) -> Any:
        return getattr(self.module, self.attribute)


def _is_packed_linear(path: str, module: Any) -> bool:
    names = path.split(".")
    is_spared = any(name in _ROUTERS or name.startswith("lora_") for name in names[-2:])
    is_linear = stock_class(module) is nn.Linear or is_grouped_linear(module)
    return is_linear and not is_spared and "weight" in module._parameters


def groups_of(model: nn.Module) -> Iterator[list[Slot]]:
    """Yield the parameters to pack. An MLP's gate and up come together, to become one weight."""
    taken = set()
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if are_plain_experts(module):
            yield from ([Slot(module, n, prefix + n)] for n in ("gate_up_proj", "down_proj"))
        elif is_gated_mlp(module):
            pair = {name: getattr(module, name) for name in ("gate_proj", "up_proj")}
            if all(_is_packed_linear("", each) for each in pair.values()):
                slots = [Slot(each, "weight", f"{prefix}{n}.weight") for n, each in pair.items()]
                taken |= set(pair.values())
                rows = len(slots[0].tensor)
                if rows and rows % PANEL_ROWS == 0:
                    yield slots
                elif rows:
                    yield from ([slot] for slot in slots)
        elif _is_packed_linear(path, module) and module not in taken and module.weight.numel():
            yield [Slot(module, "weight", f"{prefix}weight")]


def joined(weights: list[Weight]) -> Weight:
    rows = sum(each.shape[-2] for each in weights)
    *matrices, _, columns = weights[0].shape
    return Weight([part for each in weights for part in each.parts], (*matrices, rows, columns))


def install(slots: list[Slot], packed: Any) -> None:
    for number, slot in enumerate(slots):
        count = len(slot.tensor)
        rows = (number * count, (number + 1) * count) if len(slots) > 1 else None
        setattr(slot.module, slot.attribute, as_parameter(packed, slot.tensor.dtype, rows))


def check_format(caller: str, weights: object) -> None:
    if weights not in WEIGHT_FORMATS:
        known = ", ".join(WEIGHT_FORMATS)
        raise ValueError(f"[{caller}] weights: expected one of {known}, got {weights!r}")


def check_packable(caller: str, model: nn.Module, weights: str) -> None:
    check_format(caller, weights)
    for slot in (slot for group in groups_of(model) for slot in group):
        tensor = slot.tensor
        if isinstance(tensor, PackedTensor):
            if tensor.packed.format == weights or tensor.shape[-1] % BLOCK_COLUMNS:
                continue
            got = f"one already packed as {tensor.packed.format}; give `weights` to load"
        elif type(tensor) is not nn.Parameter:
            got = f"a {type(tensor).__name__}"
        elif tensor.is_cpu and tensor.dtype in FLOAT_FORMATS:
            continue
        else:
            got = f"{tensor.dtype} on {tensor.device}"
        expected = "a plain weight on the CPU, in fp32, bf16 or fp16"
        raise TypeError(f"[{caller}] {slot.name}: expected {expected}, got {got}")


def _turn_into_linear(conv: Any) -> None:
    """GPT-2's Conv1D is a linear layer that keeps its weight transposed."""
    conv.weight = nn.Parameter(conv.weight.T, requires_grad=False)
    conv.out_features, conv.in_features = conv.weight.shape
    conv.__class__ = nn.Linear


def warn_of_floats(names: list[str], weights: str | None) -> None:
    if names:
        warnings.warn(
            f"{len(names)} weights, such as {names[0]}, stay in floats: {weights} needs a width"
            f" that is a multiple of {BLOCK_COLUMNS}, and experts of transformers' usual kind",
            stacklevel=4,
        )


def _refuse_saving(*arguments: Any, **options: Any) -> NoReturn:
    raise TypeError(
        "[save_pretrained] model: expected float weights, got packed ones, which safetensors cannot"
        " hold. Keep the checkpoint that they came from, or use torch.save(model)."
    )


@torch.no_grad()
def pack_in_place(model: nn.Module, weights: str | None) -> None:
    """One weight at a time, so that the model works, and hardly grows, throughout."""
    for module in model.modules():
        if type(module) is Conv1D:
            _turn_into_linear(module)
        elif isinstance(module, PreTrainedModel):  # It would fail with half of its files written.
            vars(module)["save_pretrained"] = _refuse_saving
    left = []
    for slots in groups_of(model):
        if any(isinstance(slot.tensor, PackedTensor) for slot in slots):
            continue
        stored = [InMemory(slot.name, slot.tensor) for slot in slots]
        weight = joined([Weight(each.matrices(), each.shape) for each in stored])
        format = weight.format_for(weights)
        left += [slot.name for slot in slots if weights not in (None, format)]
        install(slots, weight.packed(format))
    for name, tensor in model.named_parameters() if weights is not None else ():
        if "experts" in name and tensor.ndim == 3 and not isinstance(tensor, PackedTensor):
            left.append(name)
    mix_in(model)
    warn_of_floats(left, weights)
