"""Gives a loaded model's attention, norms and MLPs our forward in place of vLLM's."""

import functools
from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper

import latentops as lo
from latentops.vllm._attention import Attention

_GATED_MLPS = "DeepseekV2MLP", "Glm4MoeMLP", "Glm4MoeLiteMLP"


def packed_weight(linear: Any) -> Any:
    """Return None if the layer has no packed weight, or has a bias."""
    return getattr(linear, "packed", None) if linear.bias is None else None


def mlp_weights(mlp: Any) -> dict[str, Any] | None:
    """Return the keywords for `gated_mlp`, if that computes what the module does."""
    if type(mlp).__name__ not in _GATED_MLPS:
        return None
    weights = {"gate_up": packed_weight(mlp.gate_up_proj), "down": packed_weight(mlp.down_proj)}
    return None if None in weights.values() else weights


def _mlp(weights: dict[str, Any], is_reduced: bool, x: torch.Tensor) -> Any:
    out = lo.gated_mlp(x, **weights)
    return tensor_model_parallel_all_reduce(out) if is_reduced else out


def _norm(norm: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    if residual is None:
        return lo.rms_norm(x, norm.weight, epsilon=norm.variance_epsilon)
    return lo.add_rms_norm(x, residual, norm.weight, epsilon=norm.variance_epsilon)


def _check(first: Attention, most_tokens: int) -> None:
    """Refuse now what would end the server at some later request."""
    if first.sizes.top_k is not None and first.layer.indexer is None:
        raise ValueError(
            "[latentops] VLLM_PP_LAYER_PARTITION: expected stages that start at a layer with an"
            f" indexer, got one that starts at {first.name}, which uses an earlier layer's"
        )
    if most_tokens > (positions := first.rotary.positions):
        raise ValueError(
            f"[latentops] --max-model-len: expected at most {positions}, the positions of the"
            f" model's rotary embedding, got {most_tokens}"
        )


def take_over(model: torch.nn.Module, model_config: Any) -> list[Attention]:
    """Return the attention of each layer on this rank."""
    top_k = getattr(model_config.hf_text_config, "index_topk", None)
    attentions: list[Attention] = []
    module: Any
    for module in model.modules():
        if isinstance(module, MultiHeadLatentAttentionWrapper):
            module.forward = Attention(module, top_k, attentions[0] if attentions else None)
            attentions.append(module.forward)
        elif type(module) is RMSNorm and module.variance_size_override is None:
            module.forward = functools.partial(_norm, module)
        elif (weights := mlp_weights(module)) is not None:
            is_reduced = module.down_proj.reduce_results and module.down_proj.tp_size > 1
            module.forward = functools.partial(_mlp, weights, is_reduced)
    _check(attentions[0], model_config.max_model_len)
    return attentions
