"""The self-test's cases for the rest of `latentops.torch_npu`, within the vendor's limits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from latentops import _reference
from latentops._devices import Case, Device, TorchNpu
from latentops._reference import Array
from latentops.cli.samples import sample

HIDDEN, RANK, HEADS, HEAD, LATENT, ROTARY = 7168, 1536, 8, 128, 512, 64
PAGES, PAGE_SIZE, LENGTH = 3, 128, 200
SCALE = (LATENT + ROTARY) ** -0.5
TABLE = np.array([[2, 0]])
SLOTS = (TABLE.T * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[:LENGTH]  # of the one sequence
FRACTAL_NZ = 29
BOUND = 1e-2  # of the relative L2 error: a few roundings to bf16
EXACT = 1e-9

Pairs = list[tuple[Any, Array]]  # of a result and its definition


class Trial:
    """An operator on a device, and a source of inputs."""

    def __init__(self, device: TorchNpu, op: str) -> None:
        self.device, self.op, self.run = device, op, getattr(device.ops, op)
        self.random = np.random.default_rng(0)

    def sample(self, *shape: int) -> Array:
        return sample(self.random, *shape)

    def bf16(self, *arrays: Array) -> list[Any]:
        return [self.device.put(each, "bfloat16") for each in arrays]

    def int32(self, values: Any) -> Any:
        return self.device.put(np.array(values), "int32")


def _prolog(t: Trial) -> Pairs:
    x, gammas = t.sample(2, HIDDEN), (t.sample(RANK), t.sample(LATENT))
    down, up = t.sample(HIDDEN, RANK), t.sample(RANK, HEADS * (HEAD + ROTARY))
    absorbed, to_kv = t.sample(HEADS, HEAD, LATENT), t.sample(HIDDEN, LATENT + ROTARY)
    sin, cos = t.sample(2, 2, ROTARY) / 2
    nz = [t.device.ops.npu_format_cast(each, FRACTAL_NZ) for each in t.bf16(down, up, to_kv)]
    inputs = [*t.bf16(x), *nz[:2], *t.bf16(absorbed), nz[2], *t.bf16(*gammas, sin, cos)]
    rows = np.zeros((PAGES, PAGE_SIZE, 1, LATENT + ROTARY))
    caches, index = t.bf16(*np.split(rows, [LATENT], -1)), t.device.put(SLOTS[:2], "int64")
    if "v3" in t.op:
        results = t.run(*inputs, *caches, cache_index=index)
    else:
        results = t.run(*inputs, index, *caches)

    q = (_reference.rms_norm(x @ down, gammas[0]) @ up).reshape(2, HEADS, -1)
    latent, key = np.split(x @ to_kv, [LATENT], -1)
    written = _reference.rms_norm(latent, gammas[1]), _reference.rope(key, cos, sin)
    rows.reshape(PAGES * PAGE_SIZE, -1)[SLOTS[:2]] = np.hstack(written)
    caches = results[-2:] if "functional" in t.op else caches
    return [
        (results[0], np.einsum("thd,hdc->thc", q[..., :HEAD], absorbed)),
        (results[1], _reference.rope(q[..., HEAD:], cos[:, None], sin[:, None])),
        *zip(caches, np.split(rows, [LATENT], -1), strict=True),
    ]


def _prefill(t: Trial) -> Pairs:
    (q, k), v = t.sample(2, LENGTH, HEADS, HEAD + ROTARY), t.sample(LENGTH, HEADS, HEAD)
    later = np.triu(np.ones((2048, 2048), np.int8), 1)
    q_rope, k_rope = t.bf16(q[..., HEAD:], k[..., HEAD:])
    out, lse = t.run(
        *t.bf16(q[..., :HEAD], k[..., :HEAD], v),
        query_rope=q_rope,
        key_rope=k_rope,
        atten_mask=t.device.put(later, "int8"),
        actual_seq_lengths=[LENGTH],
        actual_seq_lengths_kv=[LENGTH],
        num_heads=HEADS,
        scale=SCALE,
        input_layout="TND",
        sparse_mode=3,
        softmax_lse_flag=True,
    )
    weights = np.tril(np.exp(SCALE * np.einsum("ihd,jhd->hij", q, k)))
    sums = weights.sum(-1).T[..., None]
    return [(out, np.einsum("hij,jhd->ihd", weights, v) / sums), (lse, np.log(sums))]


def _decode(t: Trial) -> Pairs:
    q, rows = t.sample(HEADS, LATENT + ROTARY), t.sample(PAGES * PAGE_SIZE, LATENT + ROTARY)
    q_latent, q_rope = t.bf16(*np.split(q[None, :, None], [LATENT], -1))
    latents, ropes = t.bf16(*np.split(rows.reshape(PAGES, 1, PAGE_SIZE, -1), [LATENT], -1))
    out, _ = t.run(
        q_latent,
        latents,
        latents,
        query_rope=q_rope,
        key_rope=ropes,
        block_table=t.int32(TABLE),
        block_size=PAGE_SIZE,
        actual_seq_kvlen=[LENGTH],
        num_query_heads=HEADS,
        num_key_value_heads=1,
        softmax_scale=SCALE,
        input_layout="BNSD_NBSD",
    )
    return [(out, _reference.mla_attention(q, rows[SLOTS], LATENT, SCALE)[:, None, None])]


def _indexer(t: Trial) -> Pairs:
    """Each key's score is its first value, and those all differ."""
    keys, q = t.sample(PAGES * PAGE_SIZE, HEAD), np.zeros((1, 64, HEAD))
    keys[SLOTS, 0], q[..., 0] = t.random.permutation(LENGTH), 1
    best, _ = t.run(
        *t.bf16(q, keys.reshape(PAGES, PAGE_SIZE, 1, HEAD), np.ones((1, 64))),
        actual_seq_lengths_query=t.int32([1]),
        actual_seq_lengths_key=t.int32([LENGTH]),
        block_table=t.int32(TABLE),
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=128,
    )
    return [(best, np.argsort(-keys[SLOTS, 0])[None, None, :128])]


def _sparse(t: Trial) -> Pairs:
    q, rows = t.sample(1, HEADS, LATENT + ROTARY), t.sample(PAGES * PAGE_SIZE, LATENT + ROTARY)
    q_latent, q_rope = t.bf16(*np.split(q, [LATENT], -1))
    latents, ropes = t.bf16(*np.split(rows.reshape(PAGES, PAGE_SIZE, 1, -1), [LATENT], -1))
    chosen = t.random.permutation(LENGTH)[:128]
    out, *_ = t.run(
        q_latent,
        latents,
        latents,
        t.int32([[chosen]]),
        SCALE,
        block_table=t.int32(TABLE),
        actual_seq_lengths_query=t.int32([1]),
        actual_seq_lengths_kv=t.int32([LENGTH]),
        query_rope=q_rope,
        key_rope=ropes,
        layout_query="TND",
        layout_kv="PA_BSND",
        attention_mode=2,
    )
    return [(out, _reference.mla_attention(q, rows[SLOTS[chosen]], LATENT, SCALE))]


def _gather(t: Trial) -> Pairs:
    caches = [t.sample(PAGES, PAGE_SIZE, 1, width) for width in (LATENT, ROTARY)]
    exact = [np.concatenate(cache)[SLOTS] for cache in caches]
    rows = t.bf16(*map(np.zeros_like, exact))
    t.run(*t.bf16(*caches), t.int32(TABLE), t.int32([LENGTH]), *rows)
    return list(zip(rows, exact, strict=True))


def _scatter(t: Trial) -> Pairs:
    exact = [t.sample(PAGES, PAGE_SIZE, 1, width) for width in (LATENT, ROTARY)]
    rows, caches = [t.sample(LENGTH, 1, width) for width in (LATENT, ROTARY)], t.bf16(*exact)
    t.run(*t.bf16(*rows), *caches, t.int32(SLOTS), cache_mode="Norm")
    for cache, new in zip(exact, rows, strict=True):
        cache[SLOTS // PAGE_SIZE, SLOTS % PAGE_SIZE] = new
    return list(zip(caches, exact, strict=True))


def _scatter_nd(t: Trial) -> Pairs:
    exact, rows = t.sample(PAGES * PAGE_SIZE, HEAD), t.sample(LENGTH, HEAD)
    cache, updates = t.bf16(exact, rows)
    t.run(cache, t.int32(SLOTS[:, None]), updates)
    exact[SLOTS] = rows
    return [(cache, exact)]


def _update(t: Trial) -> Pairs:
    lses, outs = t.sample(3, LENGTH), t.sample(3, LENGTH, HEAD)
    out, lse = t.run(*([t.device.put(x, "float32") for x in parts] for parts in (lses, outs)), 1)
    total = np.log(np.exp(lses).sum(0))
    return [(out, (np.exp(lses - total)[..., None] * outs).sum(0)), (lse, total)]


def _matmul(t: Trial) -> Pairs:
    x, weight = t.sample(HEADS, 5, LATENT), t.sample(HEADS, LATENT, HEAD)
    return [(t.run(*t.bf16(x, weight), perm_y=(1, 0, 2)), (x @ weight).swapaxes(0, 1))]


def _quant(t: Trial) -> Pairs:
    x = t.sample(5, LATENT)
    scales = abs(x).max(-1)[:, None] / 127
    return list(zip(t.run(*t.bf16(x)), (x / scales, scales[:, 0]), strict=True))


def _rotary(t: Trial, mode: str, style: str) -> Pairs:
    x, (cos, sin) = t.sample(1, 5, HEADS, ROTARY), t.sample(2, 1, 5, 1, ROTARY) / 2
    return [(t.run(*t.bf16(x, cos, sin), mode), _reference.rope(x, cos, sin, style))]


def _norm(t: Trial, terms: int) -> Pairs:
    xs, gamma = t.sample(terms, 5, RANK), t.sample(RANK)
    x = xs.sum(0)
    rstd = (np.square(x).mean(-1, keepdims=True) + 1e-6) ** -0.5
    exact = [x * rstd * gamma, rstd, x][: terms + 1]
    return list(zip(t.run(*t.bf16(*xs, gamma)), exact, strict=True))


@dataclass
class OperatorCase:
    op: str
    trial: Callable[[Trial], Pairs]
    note: str = ""
    bound: float = BOUND

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.op, self.note)))

    def error(self, device: Device) -> float:
        on = device if isinstance(device, TorchNpu) else TorchNpu()
        errors = [
            float(np.linalg.norm(on.get(got) - exact) / np.linalg.norm(exact))
            if tuple(got.shape) == exact.shape
            else np.inf
            for got, exact in self.trial(Trial(on, self.op))
        ]
        return float(np.max(errors) / self.bound)


CASES: list[Case] = [
    *(OperatorCase(f"npu_mla_prolog{v}", _prolog) for v in ("", "_v2", "_v3", "_v3_functional")),
    OperatorCase("npu_fused_infer_attention_score", _prefill, "prefill"),
    OperatorCase("npu_fused_infer_attention_score_v2", _decode, "decode"),
    OperatorCase("npu_attention_update", _update, bound=1e-4),
    OperatorCase("npu_lightning_indexer", _indexer, bound=EXACT),
    OperatorCase("npu_sparse_flash_attention", _sparse),
    OperatorCase("npu_gather_pa_kv_cache", _gather, bound=EXACT),
    OperatorCase("npu_scatter_pa_kv_cache", _scatter, bound=EXACT),
    OperatorCase("npu_scatter_nd_update_", _scatter_nd, bound=EXACT),
    OperatorCase("npu_transpose_batchmatmul", _matmul),
    OperatorCase("npu_dynamic_quant", _quant),
    *(
        OperatorCase("npu_rotary_mul", partial(_rotary, mode=mode, style=style), mode)
        for mode, style in (("half", "halves"), ("interleave", "pairs"))
    ),
    OperatorCase("npu_rms_norm", partial(_norm, terms=1)),
    OperatorCase("npu_add_rms_norm", partial(_norm, terms=2)),
]
