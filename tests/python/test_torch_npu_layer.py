"""Whole MLA layers written in torch_npu's names, as vllm-ascend writes them, against float64."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from latentops import torch_npu
from npu_definitions import (
    CAUSAL_MASK,
    assert_close,
    attention,
    causal,
    interleaved,
    ints,
    norm,
    seeded,  # noqa: F401
    turned,
)

HIDDEN, RANK, HEADS, HEAD, LATENT, ROTARY = 96, 48, 4, 32, 128, 32
INDEX_HEADS, INDEX_WIDTH, TOP_K = 8, 48, 12
PAGES, PAGE, EPSILON, SCALE = 7, 16, 1e-6, (HEAD + ROTARY) ** -0.5
TABLE = ints([[5, 0, 3], [1, 6, 2]])
# The new tokens of two sequences: a prefill, a chunk after cached context, and a decode step.
STEPS = [(21, 7), (9, 18), (1, 1)]
BOUNDS = {torch.float32: 2e-5, torch.bfloat16: 2e-2}


def weights(dtype):
    shapes = {
        "dq": (HIDDEN, RANK),
        "uq": (RANK, HEADS * (HEAD + ROTARY)),
        "dkv": (HIDDEN, LATENT + ROTARY),
        "uk": (HEADS, LATENT, HEAD),
        "uv": (HEADS, LATENT, HEAD),
        "o": (HEADS * HEAD, HIDDEN),
        "index_q": (RANK, INDEX_HEADS * INDEX_WIDTH),
        "index_k": (HIDDEN, INDEX_WIDTH),
        "index_w": (HIDDEN, INDEX_HEADS),
    }
    made = {name: torch.randn(shape) / shape[-2] ** 0.5 for name, shape in shapes.items()}
    made |= {
        f"gamma_{n}": torch.rand(d) + 0.5 for n, d in (("x", HIDDEN), ("q", RANK), ("kv", LATENT))
    }
    return SimpleNamespace(**{name: each.to(dtype) for name, each in made.items()})


def angles(positions, dtype):
    turns = positions[:, None].double() * 100 ** -torch.linspace(0, 1, ROTARY // 2).tile(2)
    return turns.cos().to(dtype), turns.sin().to(dtype)


def exact_layer(w, x, residual, seen):
    """One sequence, with no cache and nothing absorbed. Return out and the indexer's scores."""
    w = SimpleNamespace(**{name: each.double() for name, each in vars(w).items()})
    cos, sin = (each[:, None] for each in angles(torch.arange(len(x)), torch.float64))
    x = norm(x.double() + residual.double(), w.gamma_x, EPSILON)
    c, kv = norm(x @ w.dq, w.gamma_q, EPSILON), x @ w.dkv
    q, latent = (c @ w.uq).view(len(x), HEADS, -1), norm(kv[:, :LATENT], w.gamma_kv, EPSILON)
    q = torch.cat([q[..., :HEAD], interleaved(q[..., HEAD:], cos, sin)], -1)
    k, v = (torch.einsum("tc,hcd->thd", latent, up) for up in (w.uk, w.uv))
    k = torch.cat([k, interleaved(kv[:, None, LATENT:], cos, sin).expand(-1, HEADS, -1)], -1)

    index_q, index_k = (
        torch.cat([turned(*y[..., :ROTARY].chunk(2, -1), cos, sin), y[..., ROTARY:]], -1)
        for y in ((c @ w.index_q).view(len(x), INDEX_HEADS, -1), (x @ w.index_k)[:, None])
    )
    scores = torch.einsum("ih,ihj->ij", x @ w.index_w, (index_q @ index_k[:, 0].T).relu())
    return attention(q, k, v, SCALE, seen)[0].flatten(1) @ w.o, scores


class Step:
    """What a serving engine knows of one batch."""

    def __init__(self, cached, new, dtype):
        self.cached, self.new, self.totals = cached, new, list(accumulate(new))
        self.lengths = [a + b for a, b in zip(cached, new, strict=True)]
        self.positions = [torch.arange(*span) for span in zip(cached, self.lengths, strict=True)]
        slots = [TABLE[b, p // PAGE] * PAGE + p % PAGE for b, p in enumerate(self.positions)]
        self.slots = torch.cat(slots).long()
        self.cos, self.sin = angles(torch.cat(self.positions), dtype)
        self.cos_sin = self.cos[:, None, None], self.sin[:, None, None]


class Layer:
    def __init__(self, w, is_nz):
        self.w, self.is_nz = w, is_nz
        self.latents, self.ropes, self.index_keys = (
            torch.full((PAGES, PAGE, 1, width), torch.nan, dtype=w.o.dtype)
            for width in (LATENT, ROTARY, INDEX_WIDTH)
        )

    def __call__(self, x, residual, step):
        x, _, _ = torch_npu.npu_add_rms_norm(x, residual, self.w.gamma_x, EPSILON)
        return self.attend(x, step).view(len(x), -1) @ self.w.o

    def prolog(self, x, step):
        w = self.w
        q, q_rope, _, c, _ = torch_npu.npu_mla_prolog_v3(
            x,
            w.dq,
            w.uq,
            w.uk.mT,
            w.dkv,
            w.gamma_q,
            w.gamma_kv,
            step.sin,
            step.cos,
            self.latents,
            self.ropes,
            cache_index=step.slots,
            rmsnorm_epsilon_cq=EPSILON,
            rmsnorm_epsilon_ckv=EPSILON,
            cache_mode="PA_NZ" if self.is_nz else "PA_BSND",
            query_norm_flag=True,
        )
        return q, q_rope, c


class Dense(Layer):
    def attend(self, x, step):
        return self.decode(x, step) if max(step.new) == 1 else self.prefill(x, step)

    def expanded(self, q, q_rope, latent, k_rope, step, totals, **mask):
        k, v = (torch.einsum("tc,hcd->thd", latent, up) for up in (self.w.uk, self.w.uv))
        return torch_npu.npu_fused_infer_attention_score(
            q,
            k,
            v,
            query_rope=q_rope,
            key_rope=k_rope.expand(-1, HEADS, -1),
            num_heads=HEADS,
            num_key_value_heads=HEADS,
            input_layout="TND",
            scale=SCALE,
            softmax_lse_flag=True,
            actual_seq_lengths=step.totals,
            actual_seq_lengths_kv=totals,
            **mask,
        )

    def prefill(self, x, step):
        w, tokens = self.w, len(x)
        c, _ = torch_npu.npu_rms_norm(x @ w.dq, w.gamma_q, EPSILON)
        q, q_rope = (c @ w.uq).view(tokens, HEADS, -1).split([HEAD, ROTARY], -1)
        q_rope = torch_npu.npu_interleave_rope(q_rope[:, :, None], *step.cos_sin)[:, :, 0]
        _, _, k_rope, latent = torch_npu.npu_kv_rmsnorm_rope_cache(
            (x @ w.dkv)[:, None, None],
            w.gamma_kv,
            *step.cos_sin,
            step.slots,
            self.ropes,
            self.latents,
            epsilon=EPSILON,
            cache_mode="PA_NZ" if self.is_nz else "PA",
            is_output_kv=True,
        )
        mask = {"atten_mask": CAUSAL_MASK, "sparse_mode": 3}
        parts = [self.expanded(q, q_rope, latent[:, 0, 0], k_rope[:, 0], step, step.totals, **mask)]
        # The context comes a page at a time, and the shorter sequence has none in the second.
        for start in range(0, max(step.cached), PAGE):
            lengths = [min(max(length - start, 0), PAGE) for length in step.cached]
            latent, k_rope = (x.new_empty(sum(lengths), 1, width) for width in (LATENT, ROTARY))
            caches = self.viewed(nd=(PAGE, 1, -1), nz=(-1, PAGE))
            torch_npu.npu_gather_pa_kv_cache(
                *caches,
                TABLE,
                ints(lengths),
                seq_offset=ints([start] * 2),
                key=latent,
                value=k_rope,
            )
            parts += [self.expanded(q, q_rope, latent[:, 0], k_rope, step, [*accumulate(lengths)])]
        outs, lses = zip(
            *((o.float().view(-1, HEAD), lse.view(-1)) for o, lse in parts), strict=True
        )
        return torch_npu.npu_attention_update(lses, outs, 0)[0].to(x.dtype)

    def viewed(self, nd, nz):
        """Each operator has its own shape for a page."""
        shape = (PAGES, *nz, 32 // self.latents.itemsize) if self.is_nz else (PAGES, *nd)
        return self.latents.view(shape), self.ropes.view(shape)

    def decode(self, x, step):
        q, q_rope, _ = self.prolog(x, step)
        layout, axis = ("BSND_NBSD", 1) if self.is_nz else ("BNSD_NBSD", 2)
        latents, ropes = self.viewed(nd=(1, PAGE, -1), nz=(1, -1, PAGE))
        out, _ = torch_npu.npu_fused_infer_attention_score_v2(
            q.unsqueeze(axis),
            latents,
            latents,
            query_rope=q_rope.unsqueeze(axis),
            key_rope=ropes,
            num_query_heads=HEADS,
            num_key_value_heads=1,
            input_layout=layout,
            softmax_scale=SCALE,
            block_table=TABLE,
            block_size=PAGE,
            actual_seq_kvlen=step.lengths,
        )
        out = out.view(HEADS, -1, LATENT)
        return torch_npu.npu_transpose_batchmatmul(out, self.w.uv, perm_y=(1, 0, 2))


class Sparse(Layer):
    def attend(self, x, step):
        def rotated(y):
            head = torch_npu.npu_rotary_mul(y[:, :, None, :ROTARY], *step.cos_sin)
            return torch.cat([head[:, :, 0], y[..., ROTARY:]], -1)

        w, (q, q_rope, c) = self.w, self.prolog(x, step)
        keys = rotated((x @ w.index_k)[:, None])[:, 0]
        torch_npu.npu_scatter_nd_update_(
            self.index_keys.view(-1, INDEX_WIDTH), step.slots[:, None], keys
        )
        batch = {
            "actual_seq_lengths_query": ints(step.totals),
            "block_table": TABLE,
            "layout_query": "TND",
        }
        self.chosen, _ = torch_npu.npu_lightning_indexer(
            rotated((c @ w.index_q).view(len(x), INDEX_HEADS, -1)),
            self.index_keys,
            x @ w.index_w,
            actual_seq_lengths_key=ints(step.lengths),
            layout_key="PA_BSND",
            sparse_count=TOP_K,
            **batch,
        )
        out, _, _ = torch_npu.npu_sparse_flash_attention(
            q,
            self.latents,
            self.latents,
            self.chosen,
            SCALE,
            query_rope=q_rope,
            key_rope=self.ropes,
            actual_seq_lengths_kv=ints(step.lengths),
            layout_kv="PA_BSND",
            attention_mode=2,
            **batch,
        )
        return torch_npu.npu_transpose_batchmatmul(out, w.uv, perm_x1=(1, 0, 2), perm_y=(1, 0, 2))


def served(layer, dtype):
    """For each step and sequence, yield its inputs so far, its rows in the batch, and results."""
    inputs, cached = torch.randn(2, 2, 31, HIDDEN).to(dtype), [0, 0]
    for new in STEPS:
        step = Step(cached, new, dtype)
        out = layer(*torch.cat([inputs[b][:, p] for b, p in enumerate(step.positions)], 1), step)
        for b, end in enumerate(step.totals):
            rows = slice(end - new[b], end)
            yield inputs[b, :, : step.lengths[b]], rows, out[rows]
        cached = step.lengths


@pytest.mark.parametrize("is_nz", [False, True])
@pytest.mark.parametrize("dtype", BOUNDS)
def test_a_dense_layer(dtype, is_nz):
    w = weights(dtype)
    for (x, residual), _, out in served(Dense(w, is_nz), dtype):
        exact, _ = exact_layer(w, x, residual, causal(len(x), len(x)))
        assert_close(out, exact[-len(out) :], BOUNDS[dtype])


@pytest.mark.parametrize("dtype", BOUNDS)
def test_a_sparse_layer(dtype):
    """Rounding may swap keys whose scores nearly tie, so the choice is judged by exact scores."""
    w = weights(dtype)
    layer = Sparse(w, is_nz=False)
    for (x, residual), rows, out in served(layer, dtype):
        visible, new = causal(len(x), len(x)), slice(len(x) - len(out), None)
        seen = visible.clone()
        seen[new] = (layer.chosen[rows].mT == torch.arange(len(x))).any(1)
        exact, scores = exact_layer(w, x, residual, seen)
        assert_close(out, exact[new], BOUNDS[dtype])

        assert not (seen & ~visible).any()
        assert torch.equal(seen.sum(1)[new], visible.sum(1)[new].clamp(max=TOP_K))
        worst_taken = scores.masked_fill(~seen, torch.inf).amin(1)
        best_left = scores.masked_fill(seen | ~visible, -torch.inf).amax(1)
        assert (best_left - worst_taken).max() <= BOUNDS[dtype] * scores.std()
