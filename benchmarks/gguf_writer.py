"""Writes an MLA model as a GGUF file of the architecture deepseek2, for benchmarks and tests."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
# From a tensor's name and shape to its type, and its floats or the bytes of its rows.
Contents = Callable[[str, Shape], tuple[gguf.GGMLQuantizationType, NDArray[Any]]]


def _dense_layers(config: Any) -> int:
    kinds = getattr(config, "mlp_layer_types", None)
    return int(kinds.count("dense") if kinds else config.first_k_dense_replace)


def _layer_shapes(config: Any, layer: int, splits_kv_b: bool) -> Iterator[tuple[str, Shape]]:
    hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
    nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    yield "attn_norm", (hidden,)
    if rank := config.q_lora_rank:
        yield "attn_q_a", (rank, hidden)
        yield "attn_q_a_norm", (rank,)
    yield "attn_q_b" if rank else "attn_q", (heads * (nope + rope), rank or hidden)
    yield "attn_kv_a_mqa", (latent + rope, hidden)
    yield "attn_kv_a_norm", (latent,)
    if splits_kv_b:
        yield "attn_k_b", (heads, latent, nope)
        yield "attn_v_b", (heads, value, latent)
    else:
        yield "attn_kv_b", (heads * (nope + value), latent)
    yield "attn_output", (hidden, heads * value)
    yield "ffn_norm", (hidden,)
    mlps: dict[str, Shape] = {"": (config.intermediate_size,)}
    if layer >= _dense_layers(config):
        experts, width = config.n_routed_experts, config.moe_intermediate_size
        mlps = {"_exps": (experts, width), "_shexp": (config.n_shared_experts * width,)}
        yield "ffn_gate_inp", (experts, hidden)
        if config.model_type != "deepseek_v2":
            yield "exp_probs_b", (experts,)
    for suffix, (*count, width) in mlps.items():
        yield f"ffn_gate{suffix}", (*count, width, hidden)
        yield f"ffn_up{suffix}", (*count, width, hidden)
        yield f"ffn_down{suffix}", (*count, hidden, width)


def shapes_of(config: Any, splits_kv_b: bool) -> dict[str, Shape]:
    table = config.vocab_size, config.hidden_size
    shapes: dict[str, Shape] = {"token_embd.weight": table, "output_norm.weight": table[1:]}
    shapes |= {} if config.tie_word_embeddings else {"output.weight": table}
    for layer in range(config.num_hidden_layers):
        for name, shape in _layer_shapes(config, layer, splits_kv_b):
            shapes[f"blk.{layer}.{name}.{'bias' if name == 'exp_probs_b' else 'weight'}"] = shape
    return shapes


def metadata_of(config: Any, splits_kv_b: bool) -> dict[str, Any]:
    rope, rotation = config.qk_rope_head_dim, config.rope_parameters
    key, value = config.qk_nope_head_dim + rope, config.v_head_dim
    fields = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "leading_dense_block_count": _dense_layers(config),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": 1 if splits_kv_b else config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "attention.q_lora_rank": config.q_lora_rank or 0,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + rope if splits_kv_b else key,
        "attention.value_length": config.kv_lora_rank if splits_kv_b else value,
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_shared_count": config.n_shared_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_weights_scale": float(config.routed_scaling_factor),
        "rope.dimension_count": rope,
        "rope.freq_base": float(rotation["rope_theta"]),
    }
    if splits_kv_b:
        fields |= {"attention.key_length_mla": key, "attention.value_length_mla": value}
    if config.model_type != "deepseek_v2":
        fields |= {"expert_gating_func": 2, "expert_weights_norm": bool(config.norm_topk_prob)}
    if (config.n_group or 1) > 1:
        fields |= {
            "expert_group_count": config.n_group,
            "expert_group_used_count": config.topk_group,
        }
    if rotation["rope_type"] == "yarn":
        fields |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": float(rotation["factor"]),
            "rope.scaling.original_context_length": rotation["original_max_position_embeddings"],
            "rope.scaling.yarn_log_multiplier": 0.1 * rotation.get("mscale_all_dim", 0),
        }
    return {f"deepseek2.{name}": value for name, value in fields.items()}


def write(
    path: Path,
    config: Any,
    contents: Contents,
    *,
    splits_kv_b: bool = True,
    metadata: Mapping[str, Any] | None = None,
    tensors_in_shard: int = 0,
) -> None:
    """Without a tokenizer in `metadata`, the file says that it has none."""
    writer = gguf.GGUFWriter(path, "deepseek2", split_max_tensors=tensors_in_shard)
    fields = metadata_of(config, splits_kv_b) | {"tokenizer.ggml.model": "no_vocab"}
    for key, value in (fields | dict(metadata or {})).items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(key, value, kind)
    for name, shape in shapes_of(config, splits_kv_b).items():
        ggml_type, data = contents(name, shape)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
