"""The layers of DeepSeek V2, V3 and their like, as calls of our operators in fp32."""

from typing import Any

from torch import nn

from latentops._cache import LatentCache
from latentops._layer import query_type
from latentops.transformers._modules import (
    are_plain_experts,
    has_hooks,
    is_bare_norm,
    mlp_weights,
    native_weight,
)
from latentops.transformers._recording import Recorder, Value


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


def record_layers(
    decoder: Any, record: Recorder, inputs: dict[str, Value], caches: list[LatentCache]
) -> Value:
    def norm_of(module: Any) -> dict[str, Any]:
        return {"gamma": module.weight, "epsilon": module.variance_epsilon}

    def add_and_normalise(x: Value, residual: Value, module: Any) -> list[Value]:
        return record("add_rms_norm", x=x, residual=residual, **norm_of(module))

    layers = decoder.layers[: decoder.config.num_hidden_layers]
    next_norms = [layer.input_layernorm for layer in layers[1:]] + [decoder.norm]
    writing = {name: inputs[name] for name in ("cos", "sin", "slots")}
    sequences = {name: inputs[name] for name in ("block_table", "seq_lens", "query_lens")}
    if "ids" in inputs:
        (residual,) = record("embedding", ids=inputs["ids"], weight=table_of(decoder))
    else:
        residual = inputs["x"]
    (x,) = record("rms_norm", x=residual, **norm_of(layers[0].input_layernorm))
    for layer, next_norm in zip(layers, next_norms, strict=True):
        attention, mlp = layer.self_attn, layer.mlp
        prolog, epilog = attention.fused_operands()
        cache = caches[attention.layer_idx]
        stored = record.cache(attention.layer_idx, cache)
        prolog |= {"is_split": len(prolog["kv_b"].shape) == 3, "dtype": query_type(cache, "fp32")}
        q_latent, q_rope = record("mla_prolog", x=x, **writing, **stored, **prolog)
        queries = {"q_latent": q_latent, "q_rope": q_rope, "scale": attention.scaling}
        x, _ = record("mla_attention", **queries, **stored, **sequences)
        (x,) = record("mla_epilog", x=x, **epilog)
        x, residual = add_and_normalise(x, residual, layer.post_attention_layernorm)

        if hasattr(mlp, "experts"):
            (logits,) = record("linear", x=x, weight=mlp.gate.weight)
            ids, factors = record("route", logits=logits, **_routing(mlp.gate))
            gate_up, down = map(native_weight, (mlp.experts.gate_up_proj, mlp.experts.down_proj))
            chosen = {"expert_ids": ids, "expert_weights": factors}
            (routed,) = record("moe", x=x, gate_up=gate_up, down=down, **chosen)
            # We have no operator that only adds. The norm that is dropped costs a microsecond.
            _, residual = add_and_normalise(routed, residual, next_norm)
            mlp = mlp.shared_experts
        (x,) = record("gated_mlp", x=x, **mlp_weights(mlp))
        x, residual = add_and_normalise(x, residual, next_norm)
    return x
