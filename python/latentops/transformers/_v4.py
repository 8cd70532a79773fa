"""DeepSeek V4's attention, which has no kv_b_proj: one row of a token is both key and value.

A query sees the rows of a sliding window. In most layers it also sees *entries*, each of which
pools a group of tokens: all that are complete, or those that an indexer selects.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch

import latentops as lo
from latentops._layer import query_type
from latentops._models.floats import FLOAT_FORMATS, FLOAT_TYPES
from latentops._models.forms import rotate_end
from latentops._models.plan import SCRATCH_VALUES
from latentops.torch._eager import aligned
from latentops.transformers._groups import Groups
from latentops.transformers._stand_in import StandIn, angles_of
from latentops.transformers._step import Angles, Call


@dataclass
class V4Step:
    call: Call
    slots: torch.Tensor  # [T], in the window's cache
    window: torch.Tensor  # [T, window], the slots there that each query sees
    groups: Groups | None
    # These two are left by the first layer. The second is for the entries that the call completes.
    angles: Angles | None = None
    entry_angles: Angles | None = None


@functools.cache
def _ones(width: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.ones(width, dtype=torch.float32, device="cpu")


def _write(
    cache: lo.LatentCache, rows: torch.Tensor, norm: Any, angles: Angles, slots: Any
) -> None:
    gamma, (cos, sin) = aligned(norm.weight.float()), (each[:, 0] for each in angles)
    lo.cache_write(cache, rows, gamma, cos, sin, slots, epsilon=norm.variance_epsilon, rope="pairs")


def _projected(projection: Any, x: torch.Tensor) -> torch.Tensor:
    """transformers keeps some of them in fp32, in an fp16 model."""
    result: torch.Tensor = projection(x.to(projection.weight.dtype))
    return result


class V4Attention(StandIn):
    def plan(self, call: Call) -> V4Step:
        window = call.storage.pages_of(call.pages, self.layer_idx)
        seen = torch.from_numpy(window.seen_slots(call.past)).flatten(0, 1)
        return V4Step(call, window.flat_slots(call.past), seen, call.groups(self.layer_idx))

    def compute(self, hidden: torch.Tensor, embeddings: Any, positions: Any, step: V4Step) -> Any:
        if step.angles is None:
            step.angles = angles_of(embeddings[self.rope_layer_type], len(hidden))
        x, cache = hidden.flatten(0, 1), step.call.cache(self.layer_idx)
        _write(cache, self.kv_proj(hidden).flatten(0, 1), self.kv_norm, step.angles, step.slots)
        entries = index_keys = None
        if (compressor := self.compressor) is not None:
            entries = self._compressed("compressor", compressor, x, step.call.storage.format, step)
            if compressor.indexer is not None:
                index_keys = self._compressed(
                    "indexer", compressor.indexer, x, FLOAT_FORMATS[x.dtype], step
                )

        q_low_rank = self.q_a_norm(self.q_a_proj(hidden)).flatten(0, 1)
        most_queries = max(1, SCRATCH_VALUES // (self.num_heads * self.head_dim))
        dtype = FLOAT_TYPES[query_type(cache, FLOAT_FORMATS[x.dtype])]
        sinks, results = aligned(self.sinks.float()), []
        for start in range(0, len(x), most_queries):
            tokens = slice(start, start + most_queries)
            q = self.q_b_proj(q_low_rank[tokens]).unflatten(1, (self.num_heads, -1))
            cos, sin = (each[tokens] for each in step.angles)
            selected = self._entry_slots(x, q_low_rank, index_keys, tokens, step)
            with torch.autocast("cpu", enabled=False):
                q = lo.rms_norm(q, _ones(self.head_dim), epsilon=self.q_b_norm.variance_epsilon)
                rotate_end(q, cos, sin, "pairs")
                out, _ = lo.sparse_mla_attention(
                    q.to(dtype),
                    None,
                    cache,
                    step.window[tokens],
                    scale=self.scaling,
                    sinks=sinks,
                    extra_cache=entries,
                    extra_slots=selected,
                )
                # The values were rotated too. This leaves them rotated by their distance from here.
                rotate_end(out, cos, sin, "pairs", inverse=True)
            groups = out.to(q.dtype).view(len(out), self.config.o_groups, -1)
            results.append(self.o_a_proj(groups))
        return self.o_b_proj(torch.cat(results).view(*hidden.shape[:2], -1))

    def _compressed(
        self, role: str, compressor: Any, x: torch.Tensor, format: Any, step: V4Step
    ) -> lo.LatentCache:
        """Take in this call's tokens, and return the cache of entries. An indexer has its own."""
        groups, name = step.groups, (role, self.layer_idx)
        assert groups is not None
        values, gates = _projected(compressor.kv_proj, x), _projected(compressor.gate_proj, x)
        pooled = groups.pooled(name, values, gates, compressor.position_bias)
        cache = groups.entries.cache(name, compressor.head_dim, 0, format)
        if len(pooled):
            if step.entry_angles is None:
                angles = compressor.rotary_emb(
                    pooled, groups.positions[None], layer_type="compress"
                )
                step.entry_angles = angles_of(angles, 1)
            _write(cache, pooled, compressor.kv_norm, step.entry_angles, groups.slots)
        return cache

    def _entry_slots(
        self, x: torch.Tensor, q_low_rank: torch.Tensor, keys: Any, tokens: slice, step: V4Step
    ) -> torch.Tensor | None:
        if (groups := step.groups) is None:
            return None
        indexer = self.compressor.indexer
        if indexer is None or groups.most_seen(tokens) <= indexer.index_topk:
            return groups.seen_slots(tokens)
        assert step.angles is not None
        q: torch.Tensor = indexer.q_b_proj(q_low_rank[tokens]).unflatten(1, (indexer.num_heads, -1))
        q = q.clone()  # A hook may hold the original.
        cos, sin = (each[tokens] for each in step.angles)
        rotate_end(q, cos, sin, "pairs")
        # The model's two positive scales are left out: they change no ranking.
        weights = _projected(indexer.scorer.weights_proj, x[tokens])
        return lo.lightning_indexer(
            q,
            weights,
            keys.tensors[0],
            top_k=indexer.index_topk,
            return_slots=True,
            **groups.for_indexer(tokens),
        )
