"""Runs all of a rank's layers as one native call, in a step with few tokens.

Each product empties the CPU's caches, so the Python between two of them runs several times as
slowly as it otherwise would. A replay runs none between them.
"""

from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.sequence import IntermediateTensors

from latentops._cache import LatentCache
from latentops._models.plain_layers import Experts, PlainLayer, norm_of, record_layers
from latentops._models.recording import MOST_TOKENS, Recorder, Recordings, Value
from latentops._packed import PANEL_ROWS, rows_of
from latentops.vllm._attention import Attention
from latentops.vllm._backend import batch_of
from latentops.vllm._modules import mlp_weights, packed_weight
from latentops.vllm._weights import routing_of

_PLAIN_DECODERS = "DeepseekV2Model", "Glm4MoeLiteModel"


def _norm_of(module: Any) -> dict[str, Any]:
    """In fp32 once and for all, where a recording would convert the weight at each call."""
    return norm_of(module) | {"gamma": module.weight.detach().float()}


def _prolog_of(attention: Attention) -> dict[str, Any] | None:
    """Return the keywords for `mla_prolog`, if that can take the layer's weights."""
    layer, (latent, rope) = attention.layer, (attention.sizes.latent, attention.sizes.rope)
    prolog = {"kv_b": attention.kv_b.weight, "heads": layer.num_heads}
    prolog |= {"rope": attention.rotary.style}
    norms = {"kv": layer.kv_a_layernorm}
    if (rank := layer.q_lora_rank) is None:
        prolog |= {"q_b": layer.q_proj.packed, "kv_a": layer.kv_a_proj_with_mqa.packed}
    elif rank % PANEL_ROWS or (latent + rope) % PANEL_ROWS:
        return None
    else:
        both, norms["q"] = layer.fused_qkv_a_proj.packed, layer.q_a_layernorm
        prolog |= {"q_a": rows_of(both, 0, rank), "q_b": layer.q_b_proj.packed}
        prolog |= {"kv_a": rows_of(both, rank, both.shape[0])}
    for name, norm in norms.items():
        prolog |= {f"{name}_{keyword}": value for keyword, value in _norm_of(norm).items()}
    return prolog


def _plain_layer(layer: Any, attention: Attention) -> PlainLayer | None:
    output = packed_weight(attention.layer.o_proj)
    if output is None or (prolog := _prolog_of(attention)) is None:
        return None
    mlp, experts = layer.mlp, None
    if hasattr(mlp, "experts"):
        routed = mlp.experts.routed_experts
        # vLLM applies this factor after the experts. In fp32 the router's weights can carry it.
        routing = routing_of(routed) | {"scale": float(mlp.routed_scaling_factor)}
        experts = Experts(mlp.gate.weight, routing, routed.gate_up, routed.down)
        mlp = mlp.shared_experts
    norms = _norm_of(layer.input_layernorm), _norm_of(layer.post_attention_layernorm)
    epilog = {"kv_b": attention.kv_b.weight, "o": output}
    return PlainLayer(*norms, prolog, attention.inner.scale, epilog, experts, mlp_weights(mlp))


class Replay:
    """The `forward` of a stack of decoder layers. It leaves longer steps to the stock one."""

    def __init__(self, decoder: Any, layers: list[PlainLayer], attentions: list[Attention]) -> None:
        self._decoder, self._stock = decoder, decoder.forward
        self._layers, self._attentions = layers, attentions
        self._is_last = get_pp_group().is_last_rank
        self._dtype = attentions[0].layer.kv_a_layernorm.weight.dtype
        self._recordings = Recordings()

    def __call__(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> Any:
        first = self._attentions[0]
        batch = batch_of(first.name)
        if batch is None or not positions.shape[0] == batch.slots.shape[0] <= MOST_TOKENS:
            return self._stock(input_ids, positions, intermediate_tensors, inputs_embeds)
        cos, sin = first.rotary.angles_at(positions)
        inputs: dict[str, Any] = {"cos": cos, "sin": sin, "slots": batch.slots}
        inputs |= {"block_table": batch.block_table, "seq_lens": batch.seq_lens}
        inputs |= {"query_lens": batch.query_starts[1:] - batch.query_starts[:-1]}
        if intermediate_tensors is not None:
            inputs["x"] = (
                intermediate_tensors["residual"].float() + intermediate_tensors["hidden_states"]
            )
        elif inputs_embeds is not None:
            inputs["x"] = inputs_embeds.float()
        else:
            inputs["ids"] = input_ids
        caches = [each.cache for each in self._attentions]
        out = self._recordings(inputs, caches, self._record).to(self._dtype)
        if self._is_last:
            return out
        # The next stage adds the two, and ours are added already.
        return IntermediateTensors({"hidden_states": torch.zeros_like(out), "residual": out})

    def _record(
        self, record: Recorder, inputs: dict[str, Value], caches: list[LatentCache]
    ) -> Value:
        if "ids" in inputs:
            (x,) = record("embedding", ids=inputs["ids"], weight=self._decoder.embed_tokens.weight)
        else:
            x = inputs["x"]
        # Only the last stage has a final norm. The others drop the result of this one.
        norm = _norm_of(self._decoder.norm) if self._is_last else self._layers[0].first_norm
        normalised, residual = record_layers(record, x, self._layers, norm, inputs, caches)
        return normalised if self._is_last else residual


def install_replay(model: torch.nn.Module, attentions: list[Attention], config: Any) -> bool:
    """Return whether the model can have one."""
    parallel, text = config.parallel_config, config.model_config.hf_text_config
    decoder: Any = next((m for m in model.modules() if type(m).__name__ in _PLAIN_DECODERS), None)
    if (
        decoder is None
        or parallel.tensor_parallel_size > 1  # Its ranks exchange results within each layer.
        # Only `absorbed` guards fp16 queries against overflow.
        or config.model_config.dtype == torch.float16
        or config.cache_config.cache_dtype == "float16"
        or attentions[0].sizes.top_k is not None
        or getattr(text, "llama_4_scaling", None) is not None
        or getattr(decoder, "aux_hidden_state_layers", ())
    ):
        return False
    own = decoder.layers[decoder.start_layer : decoder.end_layer]
    layers = [_plain_layer(*each) for each in zip(own, attentions, strict=True)]
    if None in layers:
        return False
    decoder.forward = Replay(decoder, list(filter(None, layers)), attentions)
    return True
