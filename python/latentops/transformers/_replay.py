"""Runs all the layers of a decode step as one native call.

Each product empties the CPU's caches, so the Python between two of them runs several times as
slowly as it otherwise would. A replay runs no Python between products. It records the layers once,
as a graph of our operators, and checks at each call that no module has changed.
"""

import inspect
import weakref
from collections import OrderedDict
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import nn

from latentops._cache import LatentCache
from latentops._models.plain_layers import norm_of, record_layers
from latentops._models.recording import MOST_TOKENS, Recorder, Recordings, Value
from latentops._pages import PagedBatch
from latentops.graph._containers import Watch
from latentops.transformers._cache import PagedCache
from latentops.transformers._modules import (
    has_own_hooks,
    is_bare_norm,
)
from latentops.transformers._plain_layers import is_replayable, plain_layer, table_of
from latentops.transformers._stand_in import angles_of
from latentops.transformers._step import Step
from latentops.transformers._storage import Storage

_ANGLES_AHEAD = 256

_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache"}
_INPUTS |= {"cache", "past_key_values"}
_ONE_QUERY = np.ones(1, np.int64)
_HOOKS, _MEMBERS = ("_forward_hooks", "_forward_pre_hooks"), ("_modules", "_parameters", "_buffers")


def _is_one_index(ids: Any) -> TypeGuard[torch.Tensor]:
    return type(ids) is torch.Tensor and ids.shape == (1, 1) and ids.dtype is torch.int64


def _hides_nothing(mask: Any, pages: PagedBatch) -> bool:
    is_whole = type(mask) is torch.Tensor and mask.shape == (1, pages.columns + 1)
    return is_whole and bool(mask.all()) and bool(pages.real.all())


class Replay:
    """Stands in for a decoder's forward, until `is_current` finds that the decoder has changed."""

    def __init__(self, decoder: Any, storage: Storage, cache_name: str) -> None:
        self._decoder, self.storage, self._cache_name = weakref.ref(decoder), storage, cache_name
        modules, prefix = list(decoder.modules()), type(decoder).__name__.removesuffix("Model")
        tables = [vars(module)[name] for module in modules[1:] for name in _HOOKS]
        # A first member of a kind would be new to the module, whose forward would not use it.
        tables += filter(None, (vars(module)[name] for module in modules[1:] for name in _MEMBERS))
        global_hooks = (
            nn.modules.module._global_forward_hooks,
            nn.modules.module._global_forward_pre_hooks,
        )
        # The decoder's own attributes lead back here, and a cycle would keep the weights alive.
        self._watch = Watch(
            [
                *map(vars, modules[1:]),
                *tables,
                decoder._modules,
                vars(decoder.config),
                *global_hooks,
            ]
        )
        config, skipped = decoder.config, set(modules[1:]) - {decoder.embed_tokens}
        self._is_possible = (
            storage.format != "fp16"  # Only `absorbed` guards fp16 queries against overflow.
            and not any(global_hooks)
            and not any(map(has_own_hooks, skipped))
            and not (config.output_hidden_states or getattr(config, "output_router_logits", False))
            and config.return_dict
            and not config.output_attentions
            and getattr(config, "is_causal", True)
            and is_bare_norm(decoder.norm)
            and all(is_replayable(layer, prefix) for layer in decoder.layers)
        )
        self._has_table, self._dtype = table_of(decoder) is not None, decoder.norm.weight.dtype
        self._parameters = list(decoder.parameters())
        self._output = inspect.signature(type(decoder).forward).return_annotation
        self._no_outputs = dict.fromkeys(self._output.__dataclass_fields__)
        self._recordings = Recordings()
        rope_type = decoder.rotary_emb.rope_type
        self._has_fixed_angles = "dynamic" not in rope_type and rope_type != "longrope"
        self._angles: dict[int, tuple[Any, Any]] = {}
        # The rotation's frequencies, and their bytes when those angles were computed.
        self._frequencies = decoder.rotary_emb.inv_freq.detach().view(torch.uint8).numpy()
        self._known_frequencies = b""

    def is_current(self) -> bool:
        return self._watch.are_same()

    def allows_options(self, call: dict[str, Any]) -> bool:
        if not self._is_possible or torch.is_autocast_enabled("cpu"):
            return False
        for name in call.keys() - _INPUTS:
            harmless = name == "return_dict"  # Every other option must be off.
            if call[name] is not None and call[name] is not harmless:
                return False
        if not torch.is_grad_enabled():
            return True
        tensors = [call.get("inputs_embeds"), *self._parameters]
        return not any(getattr(each, "requires_grad", False) for each in tensors)

    def allows_tokens(self, step: Step) -> bool:
        span = step.only_span
        return span is not None and span.causal and span.queries.stop <= MOST_TOKENS

    def __call__(self, call: dict[str, Any], step: Step) -> Any:
        if (embeds := call.get("inputs_embeds")) is None:
            embeds = self._module.embed_tokens(call["input_ids"])
        cos, sin = self._computed_angles(call["position_ids"], len(embeds))
        (span,) = step.absorbed
        inputs = {"x": embeds.flatten(0, 1).float(), "cos": cos, "sin": sin, "slots": step.slots}
        inputs |= {"block_table": span.block_table.numpy(), "seq_lens": span.seq_lens}
        inputs |= {"query_lens": span.query_lens}
        caches = [step.cache(layer) for layer in range(self.storage.layers)]
        return self._result(inputs, caches, embeds.shape[:2], call.get(self._cache_name))

    def next_token(self, call: dict[str, Any]) -> Any:
        """Take the usual step of a lone sequence, which needs no plan. None for any other call."""
        ids, positions, mask = map(call.get, ("input_ids", "position_ids", "attention_mask"))
        cache = call.get(self._cache_name)
        if not (
            self._has_table
            and type(cache) is PagedCache
            and cache.storage == self.storage
            and call.get("inputs_embeds") is None
            and _is_one_index(ids)
            and (positions is None or _is_one_index(positions))
        ):
            return None
        pages = cache.pages
        past = pages.columns
        if mask is not None and not _hides_nothing(mask, pages):
            return None
        if (slot := pages.append_to_last_page()) is None:
            return None
        try:
            cos, sin = self._angles_at(past if positions is None else int(positions))
            inputs = {
                "ids": np.array([ids.item()]),
                "cos": cos,
                "sin": sin,
                "slots": np.array([slot]),
            }
            inputs |= {
                "block_table": pages.table,
                "seq_lens": pages.lengths,
                "query_lens": _ONE_QUERY,
            }
            caches = [self.storage.cache(pages, layer) for layer in range(self.storage.layers)]
            return self._result(inputs, caches, (1, 1), cache)
        except BaseException:
            pages.truncate(past)
            raise

    @property
    def _module(self) -> Any:
        return self._decoder()

    def _result(
        self, inputs: dict[Any, Any], caches: list[LatentCache], shape: tuple[int, ...], cache: Any
    ) -> Any:
        hidden = self._recordings(inputs, caches, self._record).view(*shape, -1)
        hidden = hidden if self._dtype is torch.float32 else hidden.to(self._dtype)
        fields = {"last_hidden_state": hidden} | (
            {} if cache is None else {self._cache_name: cache}
        )
        # A ModelOutput is a dict with its items as attributes too. Its constructor would take as
        # long as all else here.
        output = OrderedDict.__new__(self._output)
        vars(output).update(self._no_outputs | fields)
        for name, value in fields.items():
            OrderedDict.__setitem__(output, name, value)
        return output

    def _record(
        self, record: Recorder, inputs: dict[str, Value], caches: list[LatentCache]
    ) -> Value:
        decoder = self._module
        if "ids" in inputs:
            (x,) = record("embedding", ids=inputs["ids"], weight=table_of(decoder))
        else:
            x = inputs["x"]
        layers = [plain_layer(each) for each in decoder.layers[: decoder.config.num_hidden_layers]]
        return record_layers(record, x, layers, norm_of(decoder.norm), inputs, caches)[0]

    def _angles_at(self, position: int) -> tuple[Any, Any]:
        """The next call most likely brings the next position, so look ahead."""
        if (frequencies := self._frequencies.tobytes()) != self._known_frequencies:
            self._angles, self._known_frequencies = {}, frequencies
        if (angles := self._angles.get(position)) is None:
            count = _ANGLES_AHEAD if self._has_fixed_angles else 1
            positions = torch.arange(position, position + count, device="cpu")
            cos, sin = (each.numpy()[:, None] for each in self._computed_angles(positions[None], 1))
            angles = cos[0], sin[0]
            if self._has_fixed_angles:
                self._angles = dict(enumerate(zip(cos, sin, strict=True), position))
        return angles

    def _computed_angles(self, positions: torch.Tensor, batch: int) -> tuple[Any, Any]:
        like = torch.empty(0, dtype=torch.float32, device="cpu")
        cos, sin = angles_of(self._module.rotary_emb(like, positions), batch)
        return cos[:, 0], sin[:, 0]
