"""`latentops demo`: the fused write, attention and a linear layer, checked and timed."""

import itertools
import statistics
import time
from collections.abc import Callable

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

import latentops as lo
from latentops import _reference
from latentops._reference import Array
from latentops.cli import demo_decode, demo_linear

PAGES, PAGE_SIZE, LATENT, ROTARY = 576, 128, 512, 64
SLOTS = PAGES * PAGE_SIZE
SENTINEL = 1234.0

# Each step's name, batch and sequence length.
STEPS = (("decode, batch 64", 64, 1), ("prefill, 4,096 tokens", 1, 4096))
FORMATS = ("fp16", "fp8_ds_mla")
WEIGHT_FORMATS = ("q8_0", "q4_0")


class Step:
    """One call's inputs and caches. Every call takes other slots, as in a running model."""

    def __init__(self, batch: int, length: int) -> None:
        random = np.random.default_rng(0)
        angles = np.tile(random.uniform(0, 2 * np.pi, (batch, 1, length, ROTARY // 2)), 2)
        self.kv = random.standard_normal((batch, 1, length, LATENT + ROTARY)).astype(np.float16)
        self.gamma = random.uniform(0.5, 1.5, LATENT).astype(np.float16)
        self.cos, self.sin = np.cos(angles).astype(np.float16), np.sin(angles).astype(np.float16)
        self.k_cache = np.full((PAGES, PAGE_SIZE, 1, ROTARY), SENTINEL, np.float16)
        self.c_kv_cache = np.full((PAGES, PAGE_SIZE, 1, LATENT), SENTINEL, np.float16)
        # Sequences lie anywhere in the cache, and a long one fills whole pages.
        run = min(length, PAGE_SIZE)
        order = random.permutation(SLOTS // run)[:, None] * run + np.arange(run)
        self.indices = itertools.cycle(order.reshape(-1, batch * length))

    def with_latentops(self) -> Array:
        """Return the slots that it took."""
        index = next(self.indices)
        inputs = (self.kv, self.gamma, self.cos, self.sin, index)
        lo.kv_rmsnorm_rope_cache(*inputs, self.k_cache, self.c_kv_cache, cache_mode="PA_BNSD")
        return index

    def with_numpy(self) -> None:
        index = next(self.indices)
        kv, gamma, cos, sin = self._inputs_as(np.float32)
        self.c_kv_cache.reshape(SLOTS, -1)[index] = _reference.rms_norm(kv[:, :LATENT], gamma)
        self.k_cache.reshape(SLOTS, -1)[index] = _reference.rope(kv[:, LATENT:], cos, sin)

    def _inputs_as(self, dtype: type) -> list[Array]:
        inputs = (self.kv, self.gamma, self.cos, self.sin)
        return [each.reshape(-1, each.shape[-1]).astype(dtype) for each in inputs]

    def error(self) -> float:
        """Make the first write. Return its worst error in fp16 steps, infinite if it strayed."""
        index = self.with_latentops()
        kv, gamma, cos, sin = self._inputs_as(np.float64)
        latent = _reference.rms_norm(kv[:, :LATENT], gamma)
        key, key_size = _reference.rope_with_sizes(kv[:, LATENT:], cos, sin)
        exact, size = np.hstack([latent, key]), np.hstack([abs(latent), key_size])
        caches = [cache.reshape(SLOTS, -1) for cache in (self.c_kv_cache, self.k_cache)]
        for cache in caches:
            changed = (cache.view(np.uint16) != np.float16(SENTINEL).view(np.uint16)).any(1)
            if not np.array_equal(np.flatnonzero(changed), np.sort(index)):
                return np.inf
        stored = np.hstack([cache[index] for cache in caches])
        return float(np.max(abs(stored - exact) / np.spacing(size.astype(np.float16))))


def _median_seconds(call: Callable[[], object]) -> float:
    """Over about 0.3 s of calls."""
    times: list[float] = []
    deadline = time.perf_counter() + 0.3
    while len(times) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _table(title: str) -> Table:
    table = Table(title, box=box.SIMPLE_HEAD)
    for heading in ("latentops", "NumPy", "speed-up", "error"):
        table.add_column(heading, justify="right")
    return table


def _compared(ours: float, theirs: float) -> list[str]:
    return [f"{ours * 1e6:,.1f} us", f"{theirs * 1e6:,.1f} us", f"{theirs / ours:.1f}x"]


def _times(*calls: Callable[[], object]) -> list[str]:
    return _compared(*map(_median_seconds, calls))


def _show_writes(console: Console) -> bool:
    console.print(
        f"RMSNorm, rotation and cache write: {LATENT} + {ROTARY} in fp16,"
        f" {PAGES} pages of {PAGE_SIZE}, PA_BNSD",
        highlight=False,
    )
    table, all_right = _table("step"), True
    for name, batch, length in STEPS:
        step = Step(batch, length)
        error = step.error()
        all_right &= error <= 1
        table.add_row(name, *_times(step.with_latentops, step.with_numpy), f"{error:.2f} ulp")
    console.print(table)
    return all_right


def _show_attention(console: Console) -> bool:
    console.print(
        f"MLA attention from the cache: a decode step for {demo_decode.BATCH} sequences of"
        f" {demo_decode.CONTEXT:,}, {demo_decode.HEADS} heads",
        highlight=False,
    )
    table, all_right = _table("cache"), True
    for format in FORMATS:
        step = demo_decode.Decode(format)
        error = step.error()
        all_right &= error <= demo_decode.TOLERANCE
        name = f"{format}, {step.cache.nbytes / 2**20:.1f} MiB"
        table.add_row(name, *_times(step.with_latentops, step.with_numpy), f"{error:.1e}")
    console.print(table)
    return all_right


def _show_linear(console: Console) -> bool:
    console.print(
        f"A linear layer, one token: {demo_linear.ROWS:,} x {demo_linear.COLUMNS:,}, from memory",
        highlight=False,
    )
    table, all_right = _table("weights"), True
    table.add_column("reads", justify="right")
    layer = demo_linear.Layer()
    bandwidth = layer.bytes_to_scan / _median_seconds(layer.scan) / 1e9
    all_copies = [demo_linear.Copies(layer, format) for format in WEIGHT_FORMATS]
    # NumPy comes last, as its threads go on spinning after a product.
    times = [_median_seconds(copies.with_latentops) for copies in all_copies]
    theirs = _median_seconds(layer.with_numpy)
    for format, copies, ours in zip(WEIGHT_FORMATS, all_copies, times, strict=True):
        error = copies.error()
        all_right &= error <= demo_linear.TOLERANCE
        name, rate = f"{format}, {copies.nbytes / 2**20:.1f} MiB", copies.nbytes / ours / 1e9
        table.add_row(name, *_compared(ours, theirs), f"{error:.1e}", f"{rate:.0f} GB/s")
    # No ceiling: our kernels prefetch, and may read faster than it.
    table.add_row("scan's bandwidth", *[""] * 4, f"{bandwidth:.0f} GB/s")
    console.print(table)
    return all_right


def run_demo(console: Console) -> int:
    """Print the results, and return the exit status."""
    facts = lo.info()
    console.print(
        f"latentops {facts['version']}, instruction set {facts['isa']}, threads {facts['threads']}",
        highlight=False,
    )
    if _show_writes(console) & _show_attention(console) & _show_linear(console):
        console.print(
            "[green]OK[/]: against float64, rows are within one fp16 step (ulp), attention 1e-3"
            " and products 1e-2."
        )
        return 0
    console.print("[red]FAILED[/]: a result differs from NumPy's float64.")
    return 1
