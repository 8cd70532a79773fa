"""The one attention module that stands in for every family's."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import nn

import latentops as lo
from latentops._models.floats import FLOAT_FORMATS
from latentops._models.forms import Operands, attend, rotate_start
from latentops._models.kv_b import KvB, halves_of
from latentops._models.plan import Sizes
from latentops._ops import RopeStyle
from latentops.torch._eager import aligned
from latentops.transformers._families import Family
from latentops.transformers._measured import weight_of
from latentops.transformers._modules import bare_weight, is_bare_norm, uncompiled
from latentops.transformers._step import Step


class FusedOperands(NamedTuple):
    """A layer's own keywords for `mla_prolog` and for `mla_epilog`."""

    prolog: dict[str, Any]
    epilog: dict[str, Any]


class _NoBackward(torch.autograd.Function):
    """Computes without a graph, so that only backward() fails where gradients are on."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], torch.Tensor], *sources: torch.Tensor) -> Any:
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError("[patch] a patched model has no backward pass; call unpatch(model)")


def angles_of(embeddings: Any, batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each token's cos and sin, [T, 1, Dk] in fp32."""
    if isinstance(embeddings, torch.Tensor):  # DeepSeek V2 has a complex number for each pair.
        embeddings = torch.view_as_real(embeddings).repeat_interleave(2, dim=-2).unbind(-1)
    cos, sin = (x.float().expand(batch, -1, -1).flatten(0, 1)[:, None] for x in embeddings)
    return cos, sin


class PagedAttention(nn.Module):
    """Mixed into a family's attention class, whose attributes and submodules it uses."""

    family: ClassVar[Family]
    stock: ClassVar[Any]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def sizes(self) -> Sizes:
        top_k = self.config.index_topk if self.family.indexer_rope else None
        widths = self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim
        return Sizes(self.num_heads, *widths, top_k)

    @property
    def rope_style(self) -> RopeStyle:
        return self.family.rope or ("pairs_to_halves" if self.config.rope_interleave else "halves")

    def fused_operands(self) -> FusedOperands | None:
        """None unless `mla_prolog` and `mla_epilog` compute what the submodules would."""
        family = self.family
        if family.indexer_rope or family.scales_low_ranks or family.scales_by_position:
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
        is_uniform = self.kv_a_layernorm.weight.dtype == hidden.dtype != torch.float16
        return self.fused_operands() if is_uniform else None

    @uncompiled
    def forward(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: Any = None,
        *args: Any,
        latentops_step: Step | None = None,
        position_ids: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[torch.Tensor | None, ...]:
        if (step := latentops_step) is None:
            raise TypeError("[patch] expected a call of the model, got one of a layer alone")
        if step.angles is None:
            step.angles = angles_of(position_embeddings, len(hidden_states))
        compute = functools.partial(self._compute, hidden_states, position_ids, step, *step.angles)
        if torch.is_grad_enabled():
            out = _NoBackward.apply(compute, hidden_states, *self.parameters())
        else:
            out = compute()
        return (out, None, None) if self.family.shares_selection else (out, None)

    def _compute(
        self, hidden: torch.Tensor, positions: Any, step: Step, cos: torch.Tensor, sin: torch.Tensor
    ) -> Any:
        if (span := step.only_span) is not None and (fused := self._fused(hidden, step)):
            cache, x = step.cache(self.layer_idx), hidden.flatten(0, 1)
            queries = lo.mla_prolog(x, cache, step.slots, cos[:, 0], sin[:, 0], **fused.prolog)
            out, _ = lo.mla_attention(*queries, cache, scale=self.scaling, **span.sequences)
            out = lo.mla_epilog(out, dtype=FLOAT_FORMATS[x.dtype], **fused.epilog)
            return out.unflatten(0, hidden.shape[:2])

        style = self.rope_style
        gamma, scale = aligned(self.kv_a_layernorm.weight.float()), self.scaling
        if self.family.scales_low_ranks:
            gamma, scale = gamma * self.mla_scale_kv_lora, scale * self.mla_scale_q_lora
        cache, kv = step.cache(self.layer_idx), self.kv_a_proj_with_mqa(hidden).flatten(0, 1)
        epsilon = self.kv_a_layernorm.variance_epsilon
        lo.cache_write(
            cache, kv, gamma, cos[:, 0], sin[:, 0], step.slots, epsilon=epsilon, rope=style
        )

        if self.q_lora_rank is None:
            q = self.q_proj(hidden)
        else:
            q_low_rank = self.q_a_layernorm(self.q_a_proj(hidden))
            q = self.q_b_proj(q_low_rank)
            self._select(hidden, q_low_rank, step, cos, sin)
        if self.family.scales_by_position:
            q = q * self._scale_at(positions)[..., None].to(q.dtype)
        q, nope = q.reshape(len(kv), self.num_heads, -1), self.qk_nope_head_dim
        q_rope = lo.rope(q[..., nope:], cos, sin, rope=style)

        with torch.autocast("cpu", enabled=False):  # It would cast absorbed queries to fp16.
            kv_b = KvB(
                weight_of(self.kv_b_proj, self.kv_lora_rank, hidden.dtype), self.num_heads, nope
            )
            out, lse = attend(Operands(q[..., :nope], q_rope, cache, kv_b, scale), step)
        if step.ranks is not None:
            out, _ = step.ranks.merge(out, lse)
        return self.o_proj(out.to(q.dtype).reshape(*hidden.shape[:2], -1))

    def _scale_at(self, positions: torch.Tensor) -> torch.Tensor:
        rope = self.config.rope_parameters
        windows = positions // rope["original_max_position_embeddings"]
        scale: torch.Tensor = 1 + rope["llama_4_scaling_beta"] * windows.log1p()
        return scale

    def _select(
        self,
        hidden: torch.Tensor,
        q_low_rank: torch.Tensor,
        step: Step,
        cos: torch.Tensor,
        sin: torch.Tensor,
    ) -> None:
        """Store the indexer's keys, and leave the sparse queries' slots in `step`."""
        if (style := self.family.indexer_rope) is None or (indexer := self.indexer) is None:
            return
        hidden, q_low_rank = hidden.flatten(0, 1), q_low_rank.flatten(0, 1)
        k = rotate_start(indexer.k_norm(indexer.wk(hidden)), cos[:, 0], sin[:, 0], style)
        assert step.index_keys is not None
        keys = step.index_keys(self.layer_idx, k.dtype)
        lo.indexer_cache_write(keys, k, step.slots)
        for number, span in enumerate(step.absorbed if step.is_sparse else ()):
            tokens = span.queries
            q = indexer.wq_b(q_low_rank[tokens]).unflatten(1, (indexer.n_heads, -1))
            # The model's two positive scales are left out: they change no ranking.
            step.selected[number] = lo.lightning_indexer(
                rotate_start(q, cos[tokens], sin[tokens], style),
                indexer.weights_proj(hidden[tokens].to(indexer.weights_proj.weight.dtype)),
                keys,
                top_k=self.config.index_topk,
                return_slots=True,
                **span.sequences,
            )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.stock, self.family), vars(self)


@functools.cache
def paged_class(stock: type, family: Family) -> type[PagedAttention]:
    """A subclass, since transformers finds its modules with isinstance."""
    members = {"stock": stock, "family": family, "__module__": __name__}
    return type(f"Paged{stock.__name__}", (PagedAttention, stock), members)


def _blank(stock: type, family: Family) -> PagedAttention:
    return object.__new__(paged_class(stock, family))
