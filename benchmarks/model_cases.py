"""Models of published sizes with random weights, and the three ways to run one."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers

import latentops as lo
from latentops.transformers import patch

# One layer, and next to nothing beside its attention.
_LAYER = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_hidden_layers": 1,
    "first_k_dense_replace": 1,
    "intermediate_size": 16,
    "vocab_size": 256,
    "max_position_embeddings": 163840,
}
SIZES: dict[str, tuple[str, dict[str, Any]]] = {
    "V2-Lite": ("DeepseekV2", _LAYER | {"q_lora_rank": None, "num_experts_per_tok": 6}),
    "sparse": ("DeepseekV32", _LAYER),  # V3.2's indexer, before 16 of its 128 heads
    "Youtu": ("Youtu", {}),  # The class's defaults are Youtu-LLM-2B's sizes.
}


def random_model(name: str, dtype: torch.dtype, **changes: Any) -> Any:
    prefix, sizes = SIZES[name]
    config = getattr(transformers, f"{prefix}Config")(**sizes | changes)
    torch.manual_seed(0)
    auto: Any = transformers.AutoModelForCausalLM
    return auto.from_config(config, dtype=dtype).eval()


def sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def fastest_type() -> torch.dtype:
    return torch.bfloat16 if lo.info()["isa"].endswith("_bf16") else torch.float32


def stock_cache(model: Any, length: int) -> Any:
    """Return a dense model's cache of random rows, as prefilling a long one takes minutes."""
    config, cache = model.config, transformers.DynamicCache(config=model.config)
    torch.manual_seed(1)
    for layer in range(config.num_hidden_layers if length else 0):
        latent = torch.randn(1, 1, length, config.kv_lora_rank, dtype=model.dtype)
        rope = torch.randn(1, 1, length, config.qk_rope_head_dim, dtype=model.dtype)
        cache.update(latent, rope, layer)
    return cache


@dataclass
class Runner:
    """A model and its context, which no call lengthens."""

    model: Any
    cache: Any

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        before = self.cache.get_seq_length()
        logits: torch.Tensor = self.model(ids, None, None, self.cache, logits_to_keep=1).logits
        if added := self.cache.get_seq_length() - before:
            self.cache.crop(-added)
        return logits


def stock(model: Any, length: int) -> Runner:
    return Runner(sharing_weights(model), stock_cache(model, length))


def patched(model: Any, length: int, format: Any = None) -> Runner:
    return Runner(patch(sharing_weights(model), format), stock_cache(model, length))


def absorbed(model: Any, length: int, dtype: torch.dtype, keys_first: bool) -> Runner:
    """Decode by absorption in plain torch, from dense copies of cache and weights in `dtype`."""
    runner = stock(model, length)
    for layer, cached in zip(runner.model.model.layers, runner.cache.layers, strict=True):
        attention = layer.self_attn
        rows = torch.cat([cached.keys, cached.values], dim=-1)[0, 0].to(dtype)
        rows = torch.cat([rows, rows[:1]])  # Room for the new token.
        weight = attention.kv_b_proj.weight.to(dtype).unflatten(0, (attention.num_heads, -1))
        to_keys, to_values = weight.split([attention.qk_nope_head_dim, attention.v_head_dim], dim=1)
        weights = to_keys.mT.contiguous().mT, to_values.contiguous().mT
        attention.forward = partial(_absorbed_step, attention, rows, *weights, keys_first)
    return runner


def _rotate(x: torch.Tensor, angles: Any) -> torch.Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    if isinstance(angles, torch.Tensor):
        return torch.view_as_real(pairs * angles[0]).flatten(-2)
    turned = pairs * torch.complex(*(each[0].float().chunk(2, dim=-1)[0] for each in angles))
    return torch.cat([turned.real, turned.imag], dim=-1)


def _absorbed_step(
    self: Any,
    rows: torch.Tensor,
    to_keys: torch.Tensor,
    to_values: torch.Tensor,
    keys_first: bool,
    hidden_states: torch.Tensor,
    position_embeddings: Any,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    x, width, nope = hidden_states[0], self.kv_lora_rank, self.qk_nope_head_dim
    kv = self.kv_a_proj_with_mqa(x)
    rows[-1:, :width] = self.kv_a_layernorm(kv[:, :width])
    rows[-1:, width:] = _rotate(kv[:, width:], position_embeddings)
    q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if self.q_lora_rank else self.q_proj(x)
    q = q.view(self.num_heads, -1).to(rows.dtype)
    q_latent = torch.bmm(q[:, None, :nope], to_keys)[:, 0]
    q = torch.cat([q_latent, _rotate(q[:, nope:], position_embeddings).to(q.dtype)], dim=-1)
    q = q * self.scaling
    scores = (rows @ q.T).T.contiguous() if keys_first else q @ rows.T
    out = torch.bmm((scores.softmax(-1) @ rows[:, :width])[:, None], to_values)
    return self.o_proj(out.to(x.dtype).view(1, 1, -1)), None
