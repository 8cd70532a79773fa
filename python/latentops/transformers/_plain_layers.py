"""Recognises transformers' layers of DeepSeek V2, V3 and their like, and finds their weights."""

from typing import Any

from torch import nn

from latentops._models.plain_layers import Experts, PlainLayer, norm_of
from latentops.transformers._modules import (
    are_plain_experts,
    has_hooks,
    is_bare_norm,
    mlp_weights,
    native_weight,
)


def _routing(router: Any) -> Any:
    """Return a router's keywords for `route`, or None. V2's has no bias, and never normalises."""
    options = {"top_k": router.top_k, "scale": float(router.routed_scaling_factor)}
    groups = {"groups": router.num_group, "top_groups": router.topk_group}
    if (method := getattr(router, "topk_method", None)) is None:
        options |= {"bias": router.e_score_correction_bias, "scoring": "sigmoid"}
        return options | groups | {"normalize": bool(router.norm_topk_prob)}
    limited = options | groups | {"group_score": "max"}
    return {"greedy": options, "group_limited_greedy": limited}.get(method)


def is_replayable(layer: Any, prefix: str) -> bool:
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
        and all(
            native_weight(each) is not None for each in (mlp.gate.weight, *experts.parameters())
        )
    )


def table_of(decoder: Any) -> Any:
    embeddings = decoder.embed_tokens
    if type(embeddings) is not nn.Embedding or has_hooks(embeddings) or embeddings.max_norm:
        return None
    return native_weight(embeddings.weight)


def plain_layer(layer: Any) -> PlainLayer:
    """Describe one that `is_replayable`."""
    attention, mlp, experts = layer.self_attn, layer.mlp, None
    if hasattr(mlp, "experts"):
        gate_up, down = map(native_weight, (mlp.experts.gate_up_proj, mlp.experts.down_proj))
        experts, mlp = (
            Experts(mlp.gate.weight, _routing(mlp.gate), gate_up, down),
            mlp.shared_experts,
        )
    prolog, epilog = attention.fused_operands()
    norms = norm_of(layer.input_layernorm), norm_of(layer.post_attention_layernorm)
    return PlainLayer(*norms, prolog, attention.scaling, epilog, experts, mlp_weights(mlp))
