"""What a long context costs in time and memory, and what each format costs in accuracy."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from rich import box
from rich.table import Table

import latentops as lo
from attention_cases import LATENT, PAGE_SIZE, ROTARY, SCALE
from native import Native
from report import Figure
from turns import take_turns, timers


def _decode_step(length: int) -> dict[str, tuple[str, dict[str, Any]]]:
    """Return each operator's name and arguments, for one token of one sequence."""
    pages, slots = length // PAGE_SIZE, torch.arange(length)
    cache = lo.LatentCache.allocate(pages, PAGE_SIZE, format="fp8_ds_mla", like=slots)
    lo.cache_write(cache, torch.randn(length, LATENT + ROTARY), None, None, None, slots)
    keys = torch.zeros(pages, PAGE_SIZE, 132, dtype=torch.uint8)
    lo.indexer_cache_write(keys, torch.randn(length, 128), slots)
    paged = {"block_table": torch.randperm(pages)[None], "seq_lens": torch.tensor([length])}

    def mla(heads: int) -> dict[str, Any]:
        q_latent, q_rope = (torch.randn(1, heads, width).bfloat16() for width in (LATENT, ROTARY))
        return {"q_latent": q_latent, "q_rope": q_rope, "cache": cache, "scale": SCALE}

    index = {"q": torch.randn(1, 64, 128).bfloat16(), "weights": torch.randn(1, 64)}
    best = {"slots": torch.randperm(length)[None, :2048]}
    return {
        "MLA, 16 heads": ("mla_attention", mla(16) | paged),
        "MLA, 128 heads": ("mla_attention", mla(128) | paged),
        "Indexer, 64 heads": ("lightning_indexer", index | paged | {"key_cache": keys}),
        "Sparse, 128 heads": ("sparse_mla_attention", mla(128) | best),
    }


def long_contexts(native: Native, rounds: int) -> Iterator[Figure]:
    for length in (16_384, 163_840):
        steps = _decode_step(length)
        runs = {name: partial(getattr(lo, op), **given) for name, (op, given) in steps.items()}
        turns = take_turns(timers(runs), rounds)
        for name in steps:
            yield Figure(
                "long-contexts", f"{name}, {length:,} tokens: ms", turns.median(name) * 1e3
            )
    for name, (op, given) in steps.items():
        mib = native.workspace_size(op, given) / 2**20
        yield Figure("long-contexts", f"{name}: workspace, MiB", mib)


def formats_table() -> Table:
    title = "Relative L2 error against float64, on 4,096 normal rows"
    table = Table(
        "format", "bytes a token", "latents", "attention", title=title, box=box.SIMPLE_HEAD
    )
    rows, q, slots = (
        torch.randn(4096, LATENT + ROTARY),
        torch.randn(1, 16, LATENT + ROTARY),
        torch.arange(4096),
    )
    tiled = ("fp8_ds_mla", "fp8_ds_mla_fp16", "int8_tiled")
    formats: tuple[Any, ...] = ("fp32", "fp16", "bf16", *tiled)
    caches = {name: lo.LatentCache.allocate(64, 64, format=name, like=rows) for name in formats}
    plain = {"int8": (torch.int8, 127), "fp8_e4m3fn": (torch.float8_e4m3fn, 448)}
    for name, (dtype, largest) in (plain | {"fp8_e5m2": (torch.float8_e5m2, 57344)}).items():
        stored = torch.zeros(64, 64, LATENT + ROTARY, dtype=dtype)
        caches[name] = lo.LatentCache.from_rows(stored, dequant_scale=rows.abs().max() / largest)
    of_v4: tuple[Any, ...] = "fp8_ds_v4", "mxfp8", "nvfp4"
    for format in of_v4:
        caches[format] = lo.LatentCache.allocate(64, 64, LATENT, 0, format=format, like=rows)
    for name, cache in caches.items():
        width = LATENT + cache.rope_dim
        own, query = rows[:, :width], q[..., :width]
        scale = SCALE * (rows.shape[1] / width) ** 0.5
        exact = (query.double() @ own.double().T * scale).softmax(-1) @ own[:, :LATENT].double()
        lo.cache_write(cache, own, None, None, None, slots)
        # A float cache takes queries of its own type, whose rounding then counts too.
        query = query.to(cache.tensors[0].dtype) if name in formats[:3] else query
        out = lo.sparse_mla_attention(
            query[..., :LATENT], query[..., LATENT:], cache, slots[None], scale=scale
        )[0]
        pairs = ((lo.cache_read(cache, slots)[0], own[:, :LATENT]), (out, exact))
        errors = (f"{(got.double() - want).norm() / want.norm():.1e}" for got, want in pairs)
        table.add_row(name, str(cache.nbytes // len(slots)), *errors)
    return table
