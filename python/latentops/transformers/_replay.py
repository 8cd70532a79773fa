"""Runs all the layers of a decode step as one native call.

Each product empties the CPU's caches, so the Python between two of them runs several times as
slowly as it otherwise would. A replay has none. It describes the layers once, as a graph of our
operators, and checks at each call that no module has changed. Its values are all fp32.
"""

import inspect
import weakref
from typing import Any

import torch
from torch import nn

from latentops._layer import query_type
from latentops.graph._containers import Watch
from latentops.transformers._attention import angles_of
from latentops.transformers._cache import Storage
from latentops.transformers._modules import (
    are_plain_experts,
    has_own_hooks,
    is_bare_norm,
    mlp_weights,
    native_weight,
)
from latentops.transformers._recording import Recorder, Recording, Value
from latentops.transformers._step import Step

# With more, the layers' Python is a small part of the step.
_MOST_TOKENS = 64
_MOST_RECORDINGS = 8
_ANGLES_AHEAD = 256

_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache"}
_CACHES = {"cache", "past_key_values"}
_TABLES = "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"


def _routing(router: Any) -> dict[str, Any] | None:
    """Return a router's keywords for `route`. V2's has no bias, and never normalises."""
    options = {"top_k": router.top_k, "scale": float(router.routed_scaling_factor)}
    groups = {"groups": router.num_group, "top_groups": router.topk_group}
    if (method := getattr(router, "topk_method", None)) is None:
        options |= {"bias": router.e_score_correction_bias, "scoring": "sigmoid"}
        return options | groups | {"normalize": bool(router.norm_topk_prob)}
    limited = options | groups | {"group_score": "max"}
    return {"greedy": options, "group_limited_greedy": limited}.get(method)


def _is_replayable(layer: Any, prefix: str) -> bool:
    mlp = layer.mlp
    if not (
        type(layer).__name__ == f"{prefix}DecoderLayer"
        and is_bare_norm(layer.input_layernorm)
        and is_bare_norm(layer.post_attention_layernorm)
        and layer.self_attn.fused_operands() is not None
    ):
        return False
    if type(mlp).__name__.lower() != f"{prefix}MoE".lower():
        return mlp_weights(mlp) is not None
    experts = mlp.experts
    return (
        type(mlp.gate).__name__ == f"{prefix}TopkRouter"
        and are_plain_experts(experts)
        and mlp_weights(mlp.shared_experts) is not None
        and _routing(mlp.gate) is not None
        and all(native_weight(each) is not None for each in (mlp.gate.weight, *experts.parameters()))
    )


def _record_layers(decoder: Any, record: Recorder, step: Step, inputs: dict[str, Value]) -> Value:
    def norm_of(module: Any) -> dict[str, Any]:
        return {"gamma": module.weight, "epsilon": module.variance_epsilon}

    def add_and_normalise(x: Value, residual: Value, module: Any) -> list[Value]:
        return record("add_rms_norm", x=x, residual=residual, **norm_of(module))

    layers = decoder.layers[: decoder.config.num_hidden_layers]
    next_norms = [layer.input_layernorm for layer in layers[1:]] + [decoder.norm]
    writing = {name: inputs[name] for name in ("cos", "sin", "slots")}
    sequences = {name: inputs[name] for name in ("block_table", "seq_lens", "query_lens")}
    residual = inputs["x"]
    (x,) = record("rms_norm", x=residual, **norm_of(layers[0].input_layernorm))
    for layer, next_norm in zip(layers, next_norms, strict=True):
        attention, mlp = layer.self_attn, layer.mlp
        prolog, epilog = attention.fused_operands()
        cache = step.cache(attention.layer_idx)
        stored = record.cache(attention.layer_idx, cache)
        prolog |= {"is_split": len(prolog["kv_b"].shape) == 3, "dtype": query_type(cache, "fp32")}
        q_latent, q_rope = record("mla_prolog", x=x, **writing, **stored, **prolog)
        queries = {"q_latent": q_latent, "q_rope": q_rope, "scale": attention.scaling}
        x, _ = record("mla_attention", **queries, **stored, **sequences)
        (x,) = record("mla_epilog", x=x, **epilog)
        x, residual = add_and_normalise(x, residual, layer.post_attention_layernorm)

        if hasattr(mlp, "experts"):
            (logits,) = record("linear", x=x, weight=mlp.gate.weight)
            ids, factors = record("route", logits=logits, **_routing(mlp.gate) or {})
            gate_up, down = map(native_weight, (mlp.experts.gate_up_proj, mlp.experts.down_proj))
            chosen = {"expert_ids": ids, "expert_weights": factors}
            (routed,) = record("moe", x=x, gate_up=gate_up, down=down, **chosen)
            _, residual = add_and_normalise(routed, residual, next_norm)  # for its sum alone
            mlp = mlp.shared_experts
        (x,) = record("gated_mlp", x=x, **mlp_weights(mlp) or {})
        x, residual = add_and_normalise(x, residual, next_norm)
    return x


class Replay:
    """For a decoder as it is now. If that has parts that it cannot stand for, it suits no call."""

    def __init__(self, decoder: Any, storage: Storage) -> None:
        self._decoder, self.storage = weakref.ref(decoder), storage
        modules, prefix = list(decoder.modules()), type(decoder).__name__.removesuffix("Model")
        tables = [vars(module)[name] for module in modules[1:] for name in _TABLES]
        global_hooks = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
        # The decoder's own attributes lead back here, and a cycle would keep the weights alive.
        self._watch = Watch(
            [*map(vars, modules[1:]), *tables, decoder._modules, vars(decoder.config), *global_hooks]
        )
        config, skipped = decoder.config, set(modules[1:]) - {decoder.embed_tokens}
        self._is_possible = (
            storage.format != "fp16"  # Only `absorbed` guards fp16 queries against overflow.
            and not any(global_hooks)
            and not any(map(has_own_hooks, skipped))
            and not (config.output_hidden_states or getattr(config, "output_router_logits", False))
            and config.return_dict
            and is_bare_norm(decoder.norm)
            and all(_is_replayable(layer, prefix) for layer in decoder.layers)
        )
        self._parameters = list(decoder.parameters())
        self._output = inspect.signature(type(decoder).forward).return_annotation
        self._recordings: dict[Any, Recording] = {}
        rope_type = decoder.rotary_emb.rope_type
        self._has_fixed_angles = "dynamic" not in rope_type and rope_type != "longrope"
        self._angles: dict[int, tuple[Any, Any]] = {}

    def is_current(self) -> bool:
        return self._watch.are_same()

    def suits(self, call: dict[str, Any]) -> bool:
        if not self._is_possible or torch.is_autocast_enabled("cpu"):
            return False
        for name in call.keys() - _INPUTS - _CACHES:
            if call[name] is not None and call[name] is not (name == "return_dict"):
                return False
        if not torch.is_grad_enabled():
            return True
        tensors = [call.get("inputs_embeds"), *self._parameters]
        return not any(getattr(each, "requires_grad", False) for each in tensors)

    def takes(self, step: Step) -> bool:
        span = step.only_span
        return span is not None and span.causal and span.queries.stop <= _MOST_TOKENS

    def __call__(self, call: dict[str, Any], step: Step, cache_name: str) -> Any:
        decoder: Any = self._decoder()
        if (embeds := call.get("inputs_embeds")) is None:
            embeds = decoder.embed_tokens(call["input_ids"])
        shape, dtype = embeds.shape, embeds.dtype
        cos, sin = self._angles_at(call["position_ids"], shape[0])
        (span,) = step.absorbed
        inputs = {"x": embeds.reshape(-1, shape[2]).float(), "cos": cos, "sin": sin}
        inputs |= {"slots": step.slots, "block_table": span.block_table}
        inputs |= {"seq_lens": span.seq_lens, "query_lens": span.query_lens}
        caches = [step.cache(layer).fields.latent for layer in range(self.storage.layers)]

        key = shape, span.block_table.shape, caches[0].shape, caches[-1].shape, caches[0].dtype
        if (recording := self._recordings.get(key)) is None:
            if len(self._recordings) >= _MOST_RECORDINGS:
                self._recordings.clear()
            record = Recorder()
            values = {name: record.input(name, tensor) for name, tensor in inputs.items()}
            recording = record.finish(_record_layers(decoder, record, step, values))
            self._recordings[key] = recording
        hidden = recording(inputs | dict(enumerate(caches))).view(shape).to(dtype)
        return self._output(last_hidden_state=hidden, **{cache_name: call.get(cache_name)})

    def _angles_at(self, positions: torch.Tensor, batch: int) -> tuple[Any, Any]:
        """A lone token most likely comes before the next position, so look ahead."""
        if positions.numel() * batch != 1 or not self._has_fixed_angles:
            return self._computed_angles(positions, batch)
        position: Any = positions.item()
        if (angles := self._angles.get(position)) is None:
            cos, sin = self._computed_angles(positions + torch.arange(_ANGLES_AHEAD), 1)
            rows = zip(cos.numpy()[:, None], sin.numpy()[:, None], strict=True)
            ahead = {position + offset: row for offset, row in enumerate(rows)}
            angles, self._angles = ahead[position], ahead
        return angles

    def _computed_angles(self, positions: torch.Tensor, batch: int) -> tuple[Any, Any]:
        decoder: Any = self._decoder()
        like = torch.empty(0, dtype=torch.float32, device="cpu")
        cos, sin = angles_of(decoder.rotary_emb(like, positions), batch)
        return cos[:, 0], sin[:, 0]
