"""Gives a checkpoint's tensors the names that they have in a model, by transformers' own tables."""

import copy
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

# transformers would stack these in floats. We pack them one by one.
_ONE_EXPERT = re.compile(r"(\.experts\.\d+\.)(w[123]|\w+_proj)\.")
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Renaming:
    def __init__(self, model: Any) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [each for each in rules if isinstance(each, WeightRenaming)]
        self._converters = [each for each in rules if isinstance(each, WeightConverter)]
        self._model, self._known = model, set(model.state_dict())
        self._unprefixed = {name for name, _ in model.base_model.named_children()}

    def renamed(self, name: str) -> str:
        if name in self._known:
            return name
        for rule in self._renamings:
            name, _ = rule.rename_source_key(name)
        if name.partition(".")[0] in self._unprefixed:
            name = f"{self._model.base_model_prefix}.{name}"
        return _ONE_EXPERT.sub(lambda m: f"{m[1]}{_PROJECTIONS.get(m[2], m[2])}.", name)

    def converted(
        self, names: Iterable[str], take: Callable[[str], torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Return the tensors that are joined, cut or permuted from those with these new names.

        They are few: a linear layer's convolutions, and some of a vision tower's projections.
        """
        jobs: dict[str, Any] = {}
        for name in names:
            for rule in () if name in self._known or _ONE_EXPERT.search(name) else self._converters:
                target, pattern = rule.rename_source_key(name)
                if pattern is not None and target in self._known:
                    job = jobs.setdefault(target, copy.deepcopy(rule))
                    job.add_tensor(target, name, pattern, take(name))
                    break
        results = [
            job.convert(target, self._model, self._model.config) for target, job in jobs.items()
        ]
        return {
            name: tensor[0] if isinstance(tensor, list) else tensor
            for result in results
            for name, tensor in result.items()
        }
