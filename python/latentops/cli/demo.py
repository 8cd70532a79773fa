"""`latentops demo`: the fused write at DeepSeek V3's sizes, checked and timed against NumPy."""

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

PAGES, PAGE_SIZE, LATENT, ROTARY = 576, 128, 512, 64
SLOTS = PAGES * PAGE_SIZE
SENTINEL = 1234.0

# Each step's name, batch and sequence length.
STEPS = (("decode, batch 64", 64, 1), ("prefill, 4,096 tokens", 1, 4096))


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

    def with_latentops(self, index: Array) -> None:
        inputs = (self.kv, self.gamma, self.cos, self.sin, index)
        lo.kv_rmsnorm_rope_cache(*inputs, self.k_cache, self.c_kv_cache, cache_mode="PA_BNSD")

    def with_numpy(self, index: Array) -> None:
        kv, gamma, cos, sin = self._inputs_as(np.float32)
        self.c_kv_cache.reshape(SLOTS, -1)[index] = _reference.rms_norm(kv[:, :LATENT], gamma)
        self.k_cache.reshape(SLOTS, -1)[index] = _reference.rope(kv[:, LATENT:], cos, sin)

    def _inputs_as(self, dtype: type) -> list[Array]:
        inputs = (self.kv, self.gamma, self.cos, self.sin)
        return [each.reshape(-1, each.shape[-1]).astype(dtype) for each in inputs]

    def error(self) -> float:
        """Make the first write. Return its worst error in fp16 steps, infinite if it strayed."""
        index = next(self.indices)
        self.with_latentops(index)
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

    def seconds(self, write: Callable[[Array], None]) -> float:
        """Return the median time of a call, over about 0.3 s of calls."""
        times: list[float] = []
        deadline = time.perf_counter() + 0.3
        while len(times) < 5 or time.perf_counter() < deadline:
            index = next(self.indices)
            start = time.perf_counter()
            write(index)
            times.append(time.perf_counter() - start)
        return statistics.median(times)


def run_demo(console: Console) -> int:
    """Print the results, and return the exit status."""
    facts = lo.info()
    console.print(
        f"latentops {facts['version']}, instruction set {facts['isa']},"
        f" threads {facts['threads']}\n"
        f"RMSNorm, rotation and cache write: {LATENT} + {ROTARY} in fp16,"
        f" {PAGES} pages of {PAGE_SIZE}, PA_BNSD",
        highlight=False,
    )
    table = Table("step", box=box.SIMPLE_HEAD)
    for heading in ("latentops", "NumPy", "speed-up", "error"):
        table.add_column(heading, justify="right")
    all_right = True
    for name, batch, length in STEPS:
        step = Step(batch, length)
        error = step.error()
        all_right &= error <= 1
        ours, theirs = step.seconds(step.with_latentops), step.seconds(step.with_numpy)
        times = (f"{seconds * 1e6:,.1f} us" for seconds in (ours, theirs))
        table.add_row(name, *times, f"{theirs / ours:.0f}x", f"{error:.2f} ulp")
    console.print(table)
    if all_right:
        console.print("[green]OK[/]: both caches match NumPy's float64 within one fp16 step (ulp).")
    else:
        console.print("[red]FAILED[/]: the caches differ from NumPy's float64.")
    return 0 if all_right else 1
