"""The one module that stands in for the attention of every family but DeepSeek V4's.

Pickles name `_blank`; see docs/compatibility.md.
"""

import functools
from typing import Any, NamedTuple

import torch

import latentops as lo
from latentops._models.floats import FLOAT_FORMATS
from latentops._models.forms import Operands, attend
from latentops._models.kv_b import KvB, halves_of
from latentops._models.plan import Sizes, choose_forms, choose_window_forms
from latentops._ops import RopeStyle
from latentops._runs import runs_of, spans_of
from latentops._tracks import Window
from latentops.torch._eager import aligned
from latentops.transformers._families import Family
from latentops.transformers._indexer import select
from latentops.transformers._measured import weight_of
from latentops.transformers._modules import bare_weight, is_bare_norm
from latentops.transformers._stand_in import StandIn, angles_of
from latentops.transformers._step import Angles, Call, Step
from latentops.transformers._v4 import V4Attention


class FusedOperands(NamedTuple):
    """A layer's own keywords for `mla_prolog` and for `mla_epilog`."""

    prolog: dict[str, Any]
    epilog: dict[str, Any]


class PagedAttention(StandIn):
    @property
    def sizes(self) -> Sizes:
        widths = self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim
        return Sizes(self.num_heads, *widths, self._top_k)

    @property
    def _top_k(self) -> int | None:
        """A query with no more tokens than this sees them all. None if every query does."""
        family = self.family
        if not family.is_sparse or (self.indexer is None and not family.shares_selection):
            return None
        leaves_some_out = family.pools_index_keys and not self.config.index_kpool_always_select_tail
        return 0 if leaves_some_out else int(self.config.index_topk)

    @property
    def rope_style(self) -> RopeStyle:
        return self.family.rope or ("pairs_to_halves" if self.config.rope_interleave else "halves")

    def plan(self, call: Call) -> Step:
        pages, sizes = call.storage.pages_of(call.pages, self.layer_idx), self.sizes
        runs, selected = runs_of(pages, pages.columns - call.past), {}
        slots = pages.flat_slots(call.past)
        if not isinstance(pages, Window):
            forms = choose_forms(pages, runs, sizes)
        elif not pages.has_gaps(call.past):  # Padding gets zeros: its window may have been freed.
            runs = [run for run in runs if slots[run.start] >= 0]
            forms = choose_window_forms(pages, runs, sizes, pages.size)
        else:  # The operators' windows count rows, and the model's count padding too.
            forms = [], spans_of(pages, runs, sizes.most_queries), True
            seen = torch.from_numpy(pages.seen_slots(call.past)).flatten(0, 1)
            selected = {number: seen[span.queries] for number, span in enumerate(forms[1])}
        return Step(
            slots,
            *forms,
            selected,
            cache=call.cache,
            index_keys=call.index_keys,
            groups=call.groups(self.layer_idx),
            ranks=call.ranks,
        )

    def fused_operands(self) -> FusedOperands | None:
        """None unless `mla_prolog` and `mla_epilog` compute what the submodules would."""
        if not self.family.has_plain_attention or getattr(self, "sliding_window", None):
            return None
        is_low_rank = self.q_lora_rank is not None
        names = {"q_a": "q_a_proj", "q_b": "q_b_proj"} if is_low_rank else {"q_b": "q_proj"}
        names |= {"kv_a": "kv_a_proj_with_mqa", "kv_b": "kv_b_proj", "o": "o_proj"}
        weights = {name: bare_weight(getattr(self, module)) for name, module in names.items()}
        norms = {"kv": self.kv_a_layernorm} | ({"q": self.q_a_layernorm} if is_low_rank else {})
        if any(w is None for w in weights.values()) or not all(map(is_bare_norm, norms.values())):
            return None
        keys, values = halves_of(weights.pop("kv_b"))
        epilog = {"kv_b": values, "o": weights.pop("o")}
        prolog = weights | {"kv_b": keys, "heads": self.num_heads, "rope": self.rope_style}
        for name, norm in norms.items():
            prolog |= {f"{name}_gamma": norm.weight, f"{name}_epsilon": norm.variance_epsilon}
        return FusedOperands(prolog, epilog)

    def _fused(self, hidden: torch.Tensor, step: Step) -> FusedOperands | None:
        # Only `absorbed` guards fp16 queries against overflow.
        if torch.is_autocast_enabled("cpu") or step.cache(self.layer_idx).format == "fp16":
            return None
        operands = self.fused_operands()
        is_uniform = operands and self.kv_a_layernorm.weight.dtype == hidden.dtype != torch.float16
        return operands if is_uniform else None

    def compute(self, hidden: torch.Tensor, embeddings: Any, positions: Any, step: Step) -> Any:
        family, cache = self.family, step.cache(self.layer_idx)
        if not step.has_begun:
            step.has_begun = True
            step.angles = angles_of(embeddings, len(hidden)) if family.is_rotated else None
        angles = step.angles if self.qk_rope_head_dim else None
        if angles and (span := step.only_span) and (fused := self._fused(hidden, step)):
            x, (cos, sin) = hidden.flatten(0, 1), (each[:, 0] for each in angles)
            queries = lo.mla_prolog(x, cache, step.slots, cos, sin, **fused.prolog)
            out, _ = lo.mla_attention(*queries, cache, scale=self.scaling, **span.sequences)
            out = lo.mla_epilog(out, dtype=FLOAT_FORMATS[x.dtype], **fused.epilog)
            return out.unflatten(0, hidden.shape[:2])

        if self.kv_a_proj_with_mqa is not None:  # Otherwise an earlier layer has written its rows.
            self._write(hidden, cache, angles, step.slots)
        q, gate, q_low_rank = self._queries(hidden, positions)
        if family.is_sparse and self.indexer is not None:
            select(self.indexer, family, hidden, q_low_rank, positions, step)
        nope = self.qk_nope_head_dim
        q_rope = lo.rope(q[..., nope:], *angles, rope=self.rope_style) if angles else q[..., nope:]
        scale = self.scaling * (getattr(self, family.q_scale) if family.scales_low_ranks else 1)

        with torch.autocast("cpu", enabled=False):  # It would cast absorbed queries to fp16.
            kv_b = KvB(
                weight_of(self.kv_b_proj, self.kv_lora_rank, hidden.dtype), self.num_heads, nope
            )
            window = getattr(self, "sliding_window", None)
            out, lse = attend(Operands(q[..., :nope], q_rope, cache, kv_b, scale, window), step)
        if step.ranks is not None:
            out, _ = step.ranks.merge(out, lse)
        if family.has_sinks:  # Only now, as a query's result may have come in several parts.
            out, _ = lo.merge_attention(out[None], lse[None], sinks=aligned(self.sinks.float()))
        if gate is not None:
            out = out * gate.float().sigmoid()
        return self.o_proj(out.to(q.dtype).reshape(*hidden.shape[:2], -1))

    def _write(
        self,
        hidden: torch.Tensor,
        cache: lo.LatentCache,
        angles: Angles | None,
        slots: torch.Tensor,
    ) -> None:
        kv, norm = self.kv_a_proj_with_mqa(hidden).flatten(0, 1), self.kv_a_layernorm
        if self.family.norms_rotary_key:
            latent, key = kv.tensor_split([self.kv_lora_rank], dim=1)
            kv = torch.cat([latent, self.k_rope_only_layernorm(key)], dim=1)
        gamma = aligned(norm.weight.float())
        if self.family.scales_low_ranks:
            gamma = gamma * getattr(self, self.family.kv_scale)
        cos, sin = (each[:, 0] for each in angles) if angles else (None, None)
        style = self.rope_style if angles else "halves"
        lo.cache_write(cache, kv, gamma, cos, sin, slots, epsilon=norm.variance_epsilon, rope=style)

    def _queries(self, hidden: torch.Tensor, positions: Any) -> tuple[torch.Tensor, Any, Any]:
        """Return the queries [T, H, D], the gates of the results, and the low-rank queries."""
        family, q_low_rank, gate = self.family, None, None
        heads = hidden.shape[0] * hidden.shape[1], self.num_heads, -1
        if getattr(self, "q_lora_rank", None) is None:
            q = self.q_proj(hidden)
        else:
            unnormed = self.q_a_proj(hidden)
            q_low_rank = self.q_a_layernorm(unnormed)
            if family.gate == "q_gate_proj":  # One projection gives each head's query and gate.
                both = self.q_gate_proj(torch.cat([q_low_rank, unnormed], dim=-1)).reshape(heads)
                q, gate = both.tensor_split([self.qk_head_dim], dim=-1)
                return q, gate, q_low_rank
            q = self.q_b_proj(q_low_rank)
        if family.gate is not None:  # It has a value for each head, or for each of its channels.
            gate = getattr(self, family.gate)(hidden).reshape(heads)
        if family.scales_by_position:
            q = q * self._scale_at(positions)[..., None].to(q.dtype)
        if family.scales_each_head:
            q = self.softmax_scaling(q.unflatten(2, heads[1:]), positions, head_dim_first=False)
        return q.reshape(heads), gate, q_low_rank

    def _scale_at(self, positions: torch.Tensor) -> torch.Tensor:
        rope = self.config.rope_parameters
        windows = positions // rope["original_max_position_embeddings"]
        scale: torch.Tensor = 1 + rope["llama_4_scaling_beta"] * windows.log1p()
        return scale


@functools.cache
def paged_class(stock: type, family: Family) -> type[StandIn]:
    """A subclass, since transformers finds its modules with isinstance."""
    members = {"stock": stock, "family": family, "__module__": __name__, "__reduce_ex__": _reduced}
    stand_in = V4Attention if family.is_v4 else PagedAttention
    return type(f"Paged{stock.__name__}", (stand_in, stock), members)


def _reduced(attention: StandIn, protocol: Any) -> tuple[Any, ...]:
    return _blank, (attention.stock, attention.family), vars(attention)


def _blank(stock: type, family: Family) -> StandIn:
    return object.__new__(paged_class(stock, family))
