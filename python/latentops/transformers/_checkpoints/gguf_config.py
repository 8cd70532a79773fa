"""transformers' configuration, from the metadata of a GGUF file of the architecture deepseek2."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from latentops._models.stored import Stored
from latentops.transformers._checkpoints.checkpoint import refuse

ARCHITECTURE = "deepseek2"

_SOFTMAX, _SIGMOID = 1, 2  # as expert_gating_func numbers them
_GLM_VOCABULARY = 154880  # Early files of GLM-4.7-Flash name no gating function.
_REQUIRED = object()


class _Keys:
    def __init__(self, path: Path, metadata: Mapping[str, Any]) -> None:
        self.path, self._metadata = path, metadata

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self._metadata.get(f"{ARCHITECTURE}.{key}", default)
        if value is _REQUIRED:
            refuse(self.path, f"the key {ARCHITECTURE}.{key}", "none")
        if isinstance(value, list):  # one for each layer
            if len(set(value) - {0}) != 1:
                refuse(self.path, f"one {ARCHITECTURE}.{key} for all layers", value)
            return max(value)
        return value


def _rotation(get: _Keys) -> dict[str, Any]:
    theta = {"rope_theta": get("rope.freq_base", 10000.0)}
    kind, factor = get("rope.scaling.type", "none"), get("rope.scaling.factor", 1.0)
    if kind == "none" or factor == 1:
        return theta | {"rope_type": "default"}
    if kind == "linear":
        return theta | {"rope_type": "linear", "factor": factor}
    if kind != "yarn":
        refuse(get.path, "a rope.scaling.type of none, linear or yarn", repr(kind))
    # The file has a tenth of mscale_all_dim, and no mscale. Published models make the two equal,
    # so YaRN scales the softmax alone.
    mscale = round(10 * get("rope.scaling.yarn_log_multiplier", 0.0), 6)
    length = get("rope.scaling.original_context_length", get("context_length"))
    return (
        theta
        | {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": length}
        | {"beta_fast": get("rope.scaling.yarn_beta_fast", 32.0)}
        | {"beta_slow": get("rope.scaling.yarn_beta_slow", 1.0)}
        | ({"mscale": mscale, "mscale_all_dim": mscale} if mscale else {})
    )


def _attention(get: _Keys) -> dict[str, Any]:
    # A file that splits kv_b gives the cache's widths as its key_length and value_length.
    key, value = (
        get(f"attention.{part}_length_mla", 0) or get(f"attention.{part}_length")
        for part in ("key", "value")
    )
    heads, rope = get("attention.head_count"), get("rope.dimension_count")
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": get("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": get("attention.kv_lora_rank"),
        "qk_nope_head_dim": key - rope,
        "qk_rope_head_dim": rope,
        "v_head_dim": value,
        "rope_parameters": _rotation(get),
    }


def _experts(get: _Keys) -> dict[str, Any]:
    groups = get("expert_group_count", 0) or 1
    return {
        "n_routed_experts": get("expert_count", 0),
        "num_experts_per_tok": get("expert_used_count", 0),
        "n_shared_experts": get("expert_shared_count", 0),
        "moe_intermediate_size": get("expert_feed_forward_length", 0),
        "routed_scaling_factor": get("expert_weights_scale", 0.0) or 1.0,
        "norm_topk_prob": bool(get("expert_weights_norm", False)),
        "n_group": groups,
        "topk_group": get("expert_group_used_count") if groups > 1 else 1,
    }


def config_of(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Stored]) -> Any:
    get = _Keys(path, metadata)
    for key in ("attention.temperature_scale", "attention.sliding_window"):
        if get(key, 0):
            refuse(path, f"no {ARCHITECTURE}.{key}", get(key))
    if (embeddings := tensors.get("token_embd.weight")) is None:
        refuse(path, "a tensor token_embd.weight", "none")
    layers = get("block_count") - get("nextn_predict_layers", 0)  # Those only draft tokens.
    if not 0 < layers <= len(tensors):
        refuse(path, f"a block_count that its {len(tensors)} tensors can fill", layers)
    experts = _experts(get)
    dense = get("leading_dense_block_count", 0) if experts["n_routed_experts"] else layers
    fields = _attention(get) | experts
    fields |= {
        "vocab_size": get("vocab_size", embeddings.shape[0]),
        "hidden_size": get("embedding_length"),
        "intermediate_size": get("feed_forward_length"),
        "num_hidden_layers": layers,
        "max_position_embeddings": get("context_length"),
        "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in tensors,
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": metadata.get("tokenizer.ggml.eos_token_id"),
    }

    is_glm = fields["vocab_size"] == _GLM_VOCABULARY or metadata.get("tokenizer.ggml.pre") == "glm4"
    gating = get("expert_gating_func", 0) or (_SIGMOID if is_glm else _SOFTMAX)
    if gating == _SIGMOID and is_glm:
        kinds = ["dense" if layer < dense else "sparse" for layer in range(layers)]
        return transformers.Glm4MoeLiteConfig(**fields, mlp_layer_types=kinds)
    if gating == _SIGMOID or dense >= layers:
        return transformers.DeepseekV3Config(**fields, first_k_dense_replace=dense)
    if gating != _SOFTMAX or experts["norm_topk_prob"]:
        expected = "a router as DeepSeek V2's (softmax, not normalised) or V3's (sigmoid)"
        refuse(path, expected, f"gating function {gating}, normalised {experts['norm_topk_prob']}")
    method = "group_limited_greedy" if experts["n_group"] > 1 else "greedy"
    return transformers.DeepseekV2Config(**fields, first_k_dense_replace=dense, topk_method=method)
