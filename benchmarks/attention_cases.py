"""The attention workloads: ours, the plain torch formulations, and each one's check."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import latentops as lo

PAGE_SIZE, LATENT, ROTARY = 64, 512, 64
SCALE = (LATENT + ROTARY) ** -0.5
TOLERANCES = {torch.bfloat16: 5e-3, torch.float32: 1e-5}

Run = Callable[[], Tensor]


@dataclass
class Case:
    """`ours` and `torch` map a variant's name to a call. Of torch's, the fastest counts."""

    kind: str
    shape: str
    dtype: torch.dtype
    operations: int
    ours: dict[str, Run]
    torch: dict[str, Run]
    error: Callable[[str, Tensor], float]  # of a variant's result, against float64
    bytes_read: int = 0  # from memory, where that may bound the time

    def check(self, variant: str, result: Tensor) -> float:
        # torch may round its scores to bf16, and then selects slightly other keys.
        allowed = TOLERANCES[self.dtype] if variant in self.ours else 0.2
        error = self.error(variant, result)
        if not error <= allowed:
            raise SystemExit(f"{self.kind} {self.shape}: {variant} has an error of {error:.2g}")
        return error


def _relative_error(got: Tensor, exact: Tensor) -> float:
    return float((got.double() - exact).norm() / exact.norm())


def _filled_cache(rows: Tensor, slots: Tensor, format: Any) -> lo.LatentCache:
    cache = lo.LatentCache.allocate(len(slots) // PAGE_SIZE, PAGE_SIZE, format=format, like=rows)
    lo.cache_write(cache, rows, None, None, None, slots)
    return cache


def _shuffled_pages(batch: int, length: int) -> tuple[Tensor, Tensor]:
    """Return a block table, and every token's slot."""
    table = torch.randperm(batch * length // PAGE_SIZE).view(batch, -1)
    return table, (table[..., None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()


def _exact_mla(q: Tensor, cache: lo.LatentCache, slots: Tensor) -> Tensor:
    rows = torch.cat(lo.cache_read(cache, slots), 1).double()
    return torch.matmul((q.double() @ rows.T * SCALE).softmax(-1), rows[:, :LATENT])


def _absorbed(q: Tensor, rows: Tensor) -> dict[str, Run]:
    """torch gets contiguous rows [B, N, 576], and in fp32 too if that suits the CPU better."""

    def heads_first(q: Tensor, rows: Tensor) -> Tensor:
        return torch.matmul((q * SCALE @ rows.mT).softmax(-1), rows[..., :LATENT])

    def keys_first(q: Tensor, rows: Tensor) -> Tensor:
        return torch.matmul((rows @ (q * SCALE).mT).mT.softmax(-1), rows[..., :LATENT])

    def fused(q: Tensor, rows: Tensor) -> Tensor:
        q, rows = q[:, None], rows[:, None]
        return scaled_dot_product_attention(q, rows, rows, scale=SCALE)[:, 0, :, :LATENT]

    def bind(form: Callable[[Tensor, Tensor], Tensor], q: Tensor, rows: Tensor) -> Run:
        return lambda: form(q, rows)

    inputs = {"bf16": (q, rows), "fp32": (q.float(), rows.float())}
    forms = {"bmm": heads_first, "bmm, keys first": keys_first, "SDPA": fused}
    return {f"{name}, {t}": bind(form, *inputs[t]) for name, form in forms.items() for t in inputs}


def mla_decode(batch: int, length: int, heads: int, formats: tuple[str, ...] = ("bf16",)) -> Case:
    rows = torch.randn(batch, length, LATENT + ROTARY, dtype=torch.bfloat16)
    q = torch.randn(batch, heads, LATENT + ROTARY, dtype=torch.bfloat16)
    table, slots = _shuffled_pages(batch, length)
    lengths = torch.full((batch,), length)
    caches = {format: _filled_cache(rows.flatten(0, 1), slots, format) for format in formats}
    exact = {name: _exact_mla(q[-1], cache, slots[-length:]) for name, cache in caches.items()}
    q_latent, q_rope = q[..., :LATENT], q[..., LATENT:]

    def ours(cache: lo.LatentCache) -> Run:
        return lambda: lo.mla_attention(q_latent, q_rope, cache, table, lengths, scale=SCALE)[0]

    return Case(
        f"MLA decode, {heads} heads",
        f"{batch} x {length:,}",
        q.dtype,
        2 * batch * length * heads * (2 * LATENT + ROTARY),
        {name: ours(cache) for name, cache in caches.items()},
        _absorbed(q, rows),
        lambda variant, got: _relative_error(got[-1], exact.get(variant, exact["bf16"])),
        rows.nbytes,
    )


def grouped_decode(
    length: int, key_heads: int, heads_first: bool, heads: int = 32, width: int = 128
) -> Case:
    """Each call takes the next of several copies of the keys and values, so that none is cached."""
    q = torch.randn(1, 1, heads, width).bfloat16()
    kv = torch.randn(2, 1, key_heads, length, width).bfloat16()
    copies = max(1, 2**28 // kv.nbytes)
    # The heads that share a key head, as so many queries of it.
    folded = q.view(1, key_heads, -1, width)
    exact = scaled_dot_product_attention(folded.double(), kv[0].double(), kv[1].double()).flatten()

    def in_turn(form: Callable[..., Tensor], q: Tensor, layers: Tensor) -> Run:
        pairs = cycle([tuple(layer) for layer in layers])
        return lambda: form(q, *next(pairs))

    def products(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.matmul((q * width**-0.5 @ k.mT).softmax(-1), v)

    def grouped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(q.view(1, heads, 1, width), k, v, enable_gqa=True)

    layers = torch.stack([kv] * copies)
    ours = layers.transpose(3, 4) if heads_first else layers.transpose(3, 4).contiguous()
    inputs = {"bf16": (folded, layers), "fp32": (folded.float(), layers.float())}
    forms: dict[str, Callable[..., Tensor]] = {
        "SDPA": grouped,
        "SDPA, folded": scaled_dot_product_attention,
        "bmm": products,
    }
    return Case(
        f"Grouped-query decode, {'heads' if heads_first else 'tokens'} first",
        f"{key_heads} x {length:,}",
        q.dtype,
        4 * heads * length * width,
        {"ours": in_turn(lo.attention, q, ours)},
        {f"{name}, {t}": in_turn(form, *inputs[t]) for name, form in forms.items() for t in inputs},
        lambda variant, got: _relative_error(got.flatten(), exact),
        kv.nbytes,
    )


def sparse_decode(length: int, top_k: int = 2048, index_heads: int = 64, heads: int = 128) -> Case:
    """One step of DeepSeek V3.2, from its fp8 caches. torch gets contiguous float ones."""
    table, slots = _shuffled_pages(1, length)
    lengths = torch.tensor([length])
    cache = _filled_cache(torch.randn(length, LATENT + ROTARY), slots, "fp8_ds_mla")
    rows = torch.cat(lo.cache_read(cache, slots), 1)
    keys = torch.randn(length, 128).to(torch.float8_e4m3fn).float()  # which the cache holds exactly
    key_cache = torch.zeros(length // PAGE_SIZE, PAGE_SIZE, 132, dtype=torch.uint8)
    lo.indexer_cache_write(key_cache, keys, slots)
    index_q, weights = torch.randn(1, index_heads, 128).bfloat16(), torch.randn(1, index_heads)
    q = torch.randn(1, heads, LATENT + ROTARY).bfloat16()

    def ours() -> Tensor:
        best = lo.lightning_indexer(
            index_q, weights, key_cache, table, lengths, top_k=top_k, return_slots=True
        )
        return lo.sparse_mla_attention(q[..., :LATENT], q[..., LATENT:], cache, best, scale=SCALE)[
            0
        ]

    def plain(dtype: torch.dtype, keys_first: bool) -> Run:
        iq, w, k, mq, r = (t.to(dtype) for t in (index_q[0], weights[0], keys, q, rows))

        def run() -> Tensor:
            scores = (k @ iq.T).relu_() @ w if keys_first else w @ (iq @ k.T).relu_()
            best = r.index_select(0, scores.topk(top_k).indices)
            return torch.matmul((mq * SCALE @ best.T).softmax(-1), best[:, :LATENT])

        return run

    exact = plain(torch.float64, True)()
    types = {"bf16": torch.bfloat16, "fp32": torch.float32}
    orders = {"keys first": True, "heads first": False}
    return Case(
        "Indexer, then sparse attention",
        f"{length:,}",
        q.dtype,
        2 * (length * index_heads * 128 + top_k * heads * (2 * LATENT + ROTARY)),
        {"fp8": ours},
        {f"{o}, {t}": plain(types[t], orders[o]) for o in orders for t in types},
        lambda variant, got: _relative_error(got, exact),
    )


def tiled(
    heads: int, length: int, depth: int, width: int, causal: bool, dtype: torch.dtype, keys: int = 0
) -> Case:
    sizes = ((length, depth), (keys or length, depth), (keys or length, width))
    q, k, v = (torch.randn(1, n, heads, d).to(dtype) for n, d in sizes)
    # torch's fused kernel wants heads first, and values as wide as the keys.
    padded = torch.nn.functional.pad(v, (0, depth - width))
    tq, tk, tv = (t.transpose(1, 2).contiguous() for t in (q, k, padded))
    lq, lk, lv = (t[:, -1:].double() for t in (tq, tk, tv))
    exact = scaled_dot_product_attention(lq, lk, lv, is_causal=causal)[0, 0, :, :width]

    def sdpa(values: Tensor) -> Run:
        return lambda: scaled_dot_product_attention(tq, tk, values, is_causal=causal).transpose(
            1, 2
        )

    kind = "Stable Diffusion's shapes" if keys else "Tiled"
    unpadded = {"SDPA, unpadded": sdpa(tv[..., :width].contiguous())} if width < depth else {}

    return Case(
        f"{kind}, {'fp32' if dtype == torch.float32 else 'bf16'}",
        f"{heads} x {length:,} x {depth}"
        + f"/{width}" * (width != depth)
        + f", {keys:,} keys" * (keys > 0),
        dtype,
        heads * length * (length + 1 if causal else 2 * (keys or length)) * (depth + width),
        {"ours": lambda: lo.attention(q, k, v, causal=causal)},
        {"SDPA": sdpa(tv)} | unpadded,
        lambda variant, got: _relative_error(got[0, :, -1, :width], exact),
    )
