"""Stands in for the forward of vLLM's MLA layer, its projections included."""

import functools
from typing import Any

import torch
from torch.nn import functional

import latentops as lo
from latentops._models.forms import Operands, attend, rotate_start
from latentops._models.kv_b import KvB
from latentops._models.plan import Plan, Sizes
from latentops.vllm._backend import Backend, batch_of, check_one_block_table
from latentops.vllm._rotary import rotary_of
from latentops.vllm._scope import CACHE_FORMATS

_FP8_SCALE_BYTES = 4


class Attention:
    """The `forward` of a MultiHeadLatentAttentionWrapper, whose submodules it uses.

    Every layer takes the batch of the model's `first`, so that a step is planned once and an
    indexer's selection reaches the layers after it.
    """

    def __init__(self, layer: Any, top_k: int | None, first: "Attention | None") -> None:
        self.layer, self.inner = layer, layer.mla_attn
        self.name: str = self.inner.layer_name
        self._first_name: str = self.name if first is None else first.name
        self.rotary = rotary_of(layer.rotary_emb)
        self.kv_b = KvB(self.inner.impl.kv_b, layer.num_heads, layer.qk_nope_head_dim)
        widths = layer.kv_lora_rank, layer.qk_nope_head_dim, layer.qk_rope_head_dim
        self.sizes = Sizes(layer.num_heads, *widths, layer.v_head_dim, top_k)
        if layer.indexer is not None:
            self._describe_index_keys(layer.indexer)

    def _describe_index_keys(self, indexer: Any) -> None:
        """vLLM always keeps them in fp8, which changes the top k. Ours are if the cache is."""
        keys, dtype = indexer.k_cache, self.layer.kv_a_layernorm.weight.dtype
        is_fp8 = CACHE_FORMATS[self.inner.kv_cache_dtype] is not None
        keys.dtype = torch.uint8 if is_fp8 else dtype
        keys.head_dim = indexer.head_dim + is_fp8 * _FP8_SCALE_BYTES
        keys.get_attn_backend = lambda: Backend  # vLLM's own needs Triton.

    @functools.cached_property
    def cache(self) -> lo.LatentCache:
        """vLLM allots it once, after the model is loaded."""
        keys = [] if self.layer.indexer is None else [self.layer.indexer.k_cache.prefix]
        check_one_block_table(self._first_name, self.name, *keys)
        inner, format = self.inner, CACHE_FORMATS[self.inner.kv_cache_dtype]
        rows = inner.kv_cache if format is None else inner.kv_cache.view(torch.uint8)
        has_one_scale = format not in (None, "fp8_ds_mla")
        return lo.LatentCache.from_rows(
            rows,
            self.sizes.latent,
            format=format,
            dequant_scale=inner._k_scale_float if has_one_scale else None,
            rope_dim=self.sizes.rope,
        )

    def __call__(
        self,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        llama_4_scaling: torch.Tensor | None = None,
    ) -> Any:
        layer, padded = self.layer, len(hidden_states)
        if (batch := batch_of(self._first_name)) is None:
            return hidden_states.new_zeros(padded, layer.o_proj.output_size)
        plan, tokens = batch.plan(self.cache.page_size, self.sizes), len(batch.slots)
        hidden, positions = hidden_states[:tokens], positions[:tokens]

        if layer.q_lora_rank is None:
            q, kv = layer.q_proj(hidden)[0], layer.kv_a_proj_with_mqa(hidden)[0]
        else:
            q_low_rank, kv = layer.fused_qkv_a_proj(hidden)[0].tensor_split([layer.q_lora_rank], 1)
            q_low_rank = layer.q_a_layernorm(q_low_rank)
            q = layer.q_b_proj(q_low_rank)[0]
            if layer.indexer is not None:
                self._select(hidden, q_low_rank, positions, plan)

        cos, sin = map(torch.from_numpy, self.rotary.angles_at(positions))
        norm, style = layer.kv_a_layernorm, self.rotary.style
        epsilon = norm.variance_epsilon
        lo.cache_write(
            self.cache, kv, norm.weight, cos, sin, plan.slots, epsilon=epsilon, rope=style
        )

        q = q.unflatten(1, (layer.num_heads, -1))
        if llama_4_scaling is not None:
            q *= llama_4_scaling[:tokens]
        q_nope, q_rope = q.tensor_split([self.sizes.nope], 2)
        q_rope = lo.rope(q_rope, cos[:, None], sin[:, None], rope=style)
        out, _ = attend(Operands(q_nope, q_rope, self.cache, self.kv_b, self.inner.scale), plan)
        out = out.to(q.dtype).flatten(1)
        if tokens < padded:
            out = functional.pad(out, (0, 0, 0, padded - tokens))
        return layer.o_proj(out)[0]

    def _select(
        self, hidden: torch.Tensor, q_low_rank: torch.Tensor, positions: torch.Tensor, plan: Plan
    ) -> None:
        """Store the indexer's keys, and leave the sparse queries' slots in `plan`."""
        indexer, rotary = self.layer.indexer, rotary_of(self.layer.indexer_rope_emb)
        (cos, sin), style = map(torch.from_numpy, rotary.angles_at(positions)), rotary.style
        k, weights = indexer.wk_weights_proj(hidden)[0].tensor_split([indexer.head_dim], 1)
        keys = indexer.k_cache.kv_cache
        lo.indexer_cache_write(keys, rotate_start(indexer.k_norm(k), cos, sin, style), plan.slots)
        for number, span in enumerate(plan.absorbed if plan.is_sparse else ()):
            tokens = span.queries
            q = indexer.wq_b(q_low_rank[tokens])[0].unflatten(1, (indexer.n_head, -1))
            # The model's two positive scales are left out: they change no ranking.
            plan.selected[number] = lo.lightning_indexer(
                rotate_start(q, cos[tokens, None], sin[tokens, None], style),
                weights[tokens],
                keys,
                top_k=indexer.topk_tokens,
                return_slots=True,
                **span.sequences,
            )
