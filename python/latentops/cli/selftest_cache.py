"""The self-test's cases for the caches that only our kernels write, and for their readers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import latentops as lo
from latentops import _reference
from latentops._devices import Case, Device
from latentops._reference import Array
from latentops.cli.samples import sample, step

PAGES, PAGE_SIZE, LATENT, ROW = 40, 16, 512, 576
SLOTS = PAGES * PAGE_SIZE
SCALE = ROW**-0.5
ATTENTION_BOUNDS = {"bfloat16": 5e-3, "float16": 1e-3, "float32": 1e-5}


def _new_cache(device: Device, format: Any) -> lo.LatentCache:
    like = device.put(np.zeros(1), "float32")
    return lo.LatentCache.allocate(PAGES, PAGE_SIZE, format=format, like=like)


def _all_rows(device: Device, cache: lo.LatentCache) -> Array:
    parts = lo.cache_read(cache, device.put(np.arange(SLOTS), "int32"))
    return np.hstack([device.get(part) for part in parts])


@dataclass
class CacheCase:
    format: str

    def __str__(self) -> str:
        return f"write, copy and read, {self.format}"

    def error(self, device: Device) -> float:
        random = np.random.default_rng(0)
        kv, gamma = sample(random, SLOTS, ROW), sample(random, LATENT)
        cos, sin = sample(random, 2, SLOTS, ROW - LATENT)
        order = random.permutation(SLOTS)
        slots, in_order = device.put(order, "int64"), device.put(np.arange(SLOTS), "int64")
        written, copied = _new_cache(device, self.format), _new_cache(device, self.format)
        rows, weights, *angles = (device.put(each, "bfloat16") for each in (kv, gamma, cos, sin))
        lo.cache_write(written, rows, weights, angles[0], angles[1], slots)
        lo.cache_copy(written, slots, copied, in_order)

        latent = _reference.rms_norm(kv[:, :LATENT], gamma)
        key, key_sizes = _reference.rope_with_sizes(kv[:, LATENT:], cos, sin)
        steps = step(abs(latent), "bfloat16")
        largest = abs(latent).reshape(SLOTS, -1, 128).max(-1).repeat(128, -1)
        if self.format == "int8_tiled":
            steps = largest / 127
        elif self.format == "fp8_ds_mla":  # four bits fewer, and subnormal below 2^-6 of a scale
            steps = 16 * step(np.maximum(abs(latent), largest / 2**14), "bfloat16")
        errors = abs(_all_rows(device, copied) - np.hstack([latent, key]))
        return float(np.max(errors / np.hstack([steps, step(key_sizes, "bfloat16")])))


@dataclass
class AttentionCase:
    format: str
    dtype: str
    heads: int

    def __str__(self) -> str:
        return f"attention, {self.heads} heads, {self.dtype} over {self.format}"

    def error(self, device: Device) -> float:
        """Over one context: whole, as a list of its slots, and merged from its halves."""
        random, cache = np.random.default_rng(0), _new_cache(device, self.format)
        kv = device.put(sample(random, SLOTS, ROW), self.dtype)
        lo.cache_write(cache, kv, None, None, None, device.put(np.arange(SLOTS), "int64"))
        queries, pages = sample(random, 1, self.heads, ROW), random.permutation(PAGES)
        length = SLOTS - 5
        slots = (pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[:length]
        exact = _reference.mla_attention(queries, _all_rows(device, cache)[slots], LATENT, SCALE)

        def attend(table: Array, lengths: list[int]) -> Any:
            q = device.put(queries.repeat(len(lengths), 0), self.dtype)
            indices = device.put(table, "int32"), device.put(np.array(lengths), "int32")
            return lo.mla_attention(q[..., :LATENT], q[..., LATENT:], cache, *indices, scale=SCALE)

        q, listed = device.put(queries, self.dtype), device.put(slots[None], "int32")
        halves = attend(pages.reshape(2, -1), [SLOTS // 2, length - SLOTS // 2])
        results = [
            attend(pages[None], [length]),
            lo.sparse_mla_attention(q[..., :LATENT], q[..., LATENT:], cache, listed, scale=SCALE),
            lo.merge_attention(halves[0][:, None], halves[1][:, None]),
        ]
        worst = np.max([np.linalg.norm(device.get(out) - exact) for out, _ in results])
        return float(worst / np.linalg.norm(exact) / ATTENTION_BOUNDS[self.dtype])


@dataclass
class IndexerCase:
    dtype: str
    stored: str

    def __str__(self) -> str:
        return f"indexer, {self.dtype} over {'fp8' if self.stored == 'uint8' else self.stored}"

    def error(self, device: Device) -> float:
        """Small whole numbers make every score exact. Any place that differs fails."""
        random, top_k = np.random.default_rng(0), 100
        keys, q, weights = (random.integers(-3, 4, n) for n in ((SLOTS, 128), (64, 128), 64))
        row = 128 + 4 * (self.stored == "uint8")
        cache = device.put(np.zeros((PAGES, PAGE_SIZE, row)), self.stored)
        slots = device.put(np.arange(SLOTS), "int64")
        lo.indexer_cache_write(cache, device.put(keys, self.dtype), slots)
        best = lo.lightning_indexer(
            device.put(q[None], self.dtype),
            device.put(weights[None], "float32"),
            cache,
            device.put(np.arange(PAGES)[None], "int32"),
            device.put(np.array([SLOTS]), "int32"),
            top_k=top_k,
        )
        exact = np.argsort(-weights @ np.maximum(q @ keys.T, 0), kind="stable")[:top_k]
        return 2.0 * np.count_nonzero(device.get(best) != exact)


@dataclass
class PackedQueriesCase:
    """`query_lens`: several causal queries for a sequence, in attention and in the indexer."""

    dtype: str

    def __str__(self) -> str:
        return f"attention and indexer with query_lens, {self.dtype}"

    def error(self, device: Device) -> float:
        # Rows of 42 values are not aligned to 16 bytes, so CUDA stages them by another kernel.
        random, latent, row, heads, top_k = np.random.default_rng(0), 36, 42, 3, 4
        lengths, counts = [20, 7, 32], [3, 0, 2]
        table = random.permutation(6).reshape(3, 2)
        # Small whole numbers make the indexer's scores exact.
        rows = random.integers(-3, 4, (6, PAGE_SIZE, row))
        queries = random.integers(-3, 4, (sum(counts), heads, row))
        weights = random.integers(-3, 4, (sum(counts), heads))
        visible = [
            rows[pages].reshape(-1, row)[: length - count + 1 + i]
            for pages, length, count in zip(table, lengths, counts, strict=True)
            for i in range(count)
        ]
        exact, exact_best = [], []
        for query, by_head, keys in zip(queries, weights, visible, strict=True):
            exact.append(_reference.mla_attention(query, keys, latent, SCALE))
            scores = by_head @ np.maximum(query @ keys.T, 0)
            exact_best.append(np.argsort(-scores, kind="stable")[:top_k])

        q, stored = device.put(queries, self.dtype), device.put(rows, self.dtype)
        pages, seq_lens, query_lens = (
            device.put(np.array(each), "int32") for each in (table, lengths, counts)
        )
        cache = lo.LatentCache(stored[..., :latent], stored[..., latent:])
        parts = q[..., :latent], q[..., latent:]
        out, _ = lo.mla_attention(
            *parts, cache, pages, seq_lens, scale=SCALE, query_lens=query_lens
        )
        by_head = device.put(weights, "float32")
        best = lo.lightning_indexer(
            q, by_head, stored, pages, seq_lens, top_k=top_k, query_lens=query_lens
        )
        error = np.linalg.norm(device.get(out) - exact) / np.linalg.norm(exact)
        misplaced = np.count_nonzero(device.get(best) != exact_best)
        return float(error / ATTENTION_BOUNDS[self.dtype] + 2 * misplaced)


@dataclass
class OneRowWriteCase:
    dtype: str

    def __str__(self) -> str:
        return f"norm_rope_reshape, {self.dtype}"

    def error(self, device: Device) -> float:
        """Rows that get no token must keep their values exactly."""
        random, tokens = np.random.default_rng(0), 5
        x, gamma = sample(random, tokens, 1, LATENT), sample(random, LATENT)
        key, cos, sin = sample(random, 3, tokens, ROW - LATENT)
        slots, exact = random.permutation(PAGE_SIZE)[:tokens], sample(random, PAGE_SIZE, ROW)
        cache = device.put(exact.reshape(2, -1, 1, ROW), self.dtype)
        inputs: Any = (device.put(each, self.dtype) for each in (x, gamma, key, cos, sin))
        lo.ops.norm_rope_reshape(*inputs, device.put(slots, "int32"), cache)

        normed = _reference.rms_norm(x[:, 0], gamma)
        kept, turned = _reference.rope_terms(key, cos, sin, "halves")
        exact[slots] = np.hstack([normed, kept + turned])
        steps = np.full(exact.shape, 1e-9)
        steps[slots] = step(np.hstack([abs(normed), abs(kept) + abs(turned)]), self.dtype)
        return float(np.max(abs(device.get(cache).reshape(exact.shape) - exact) / steps))


@dataclass
class NormCase:
    width: int

    def __str__(self) -> str:
        return f"rms_norm, {self.width} wide"

    def error(self, device: Device) -> float:
        random = np.random.default_rng(0)
        x, gamma = sample(random, 9, self.width), sample(random, self.width)
        got = device.get(lo.rms_norm(device.put(x, "bfloat16"), device.put(gamma, "bfloat16")))
        exact = _reference.rms_norm(x, gamma)
        return float(np.max(abs(got - exact) / step(abs(exact), "bfloat16")))


CASES: list[Case] = [
    *(NormCase(width) for width in (513, 7168)),
    *(CacheCase(format) for format in ("bf16", "fp8_ds_mla", "int8_tiled")),
    AttentionCase("bf16", "bfloat16", 16),
    AttentionCase("fp16", "float16", 20),
    AttentionCase("fp32", "float32", 4),
    AttentionCase("fp8_ds_mla", "bfloat16", 32),
    AttentionCase("int8_tiled", "bfloat16", 16),
    IndexerCase("bfloat16", "uint8"),
    IndexerCase("float16", "float16"),
    IndexerCase("float32", "float32"),
    IndexerCase("float16", "uint8"),
    *(PackedQueriesCase(dtype) for dtype in ATTENTION_BOUNDS),
    OneRowWriteCase("float16"),
]
