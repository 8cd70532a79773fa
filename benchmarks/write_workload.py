"""The tensors of one benchmark case, and the check of what a contestant wrote."""

import torch

PAGES, PAGE_SIZE, LATENT, ROTARY = 576, 128, 512, 64
CAPACITY = PAGES * PAGE_SIZE
EPSILON = 1e-5


class Workload:
    """Call i writes the next `tokens` slots of one long order, so its rows are never hot."""

    def __init__(
        self,
        tokens: int,
        shuffled: bool,
        dtype: torch.dtype = torch.bfloat16,
        cache_dtype: torch.dtype | None = None,
        nz: bool = False,
    ) -> None:
        random = torch.Generator().manual_seed(tokens)
        self.tokens, self.nz = tokens, nz
        self.calls_made = 0
        self.kv = torch.randn(tokens, 1, 1, LATENT + ROTARY, generator=random).to(dtype)
        self.gamma = (torch.rand(LATENT, generator=random) + 0.5).to(dtype)
        angles = torch.rand(tokens, 1, 1, ROTARY // 2, generator=random).repeat(1, 1, 1, 2) * 6.28
        self.cos, self.sin = angles.cos().to(dtype), angles.sin().to(dtype)
        self.scale = torch.rand(LATENT, generator=random) * 10 + 10 if cache_dtype else None
        order = torch.randperm(CAPACITY, generator=random) if shuffled else torch.arange(CAPACITY)
        self.slots = order.repeat(2)
        self.k_cache = torch.zeros(PAGES, PAGE_SIZE, 1, ROTARY, dtype=cache_dtype or dtype)
        self.c_kv_cache = torch.zeros(PAGES, PAGE_SIZE, 1, LATENT, dtype=cache_dtype or dtype)

    def slots_of(self, call: int) -> torch.Tensor:
        first = call * self.tokens % CAPACITY
        return self.slots[first : first + self.tokens]

    def _checked_tokens(self) -> slice:
        return slice(None, None, max(1, self.tokens // 500) | 1)

    def _rows(self, cache: torch.Tensor) -> torch.Tensor:
        """A view of the cache's bytes that is indexed [page, row]."""
        raw = cache.view(torch.uint8)
        return raw.view(PAGES, -1, PAGE_SIZE, 32).transpose(1, 2) if self.nz else raw

    def clear(self, call: int) -> None:
        slots = self.slots_of(call)[self._checked_tokens()]
        for cache in (self.c_kv_cache, self.k_cache):
            self._rows(cache)[slots // PAGE_SIZE, slots % PAGE_SIZE] = 0

    def check(self, call: int, computes: bool) -> None:
        """Compare a sample of the rows with float64, or with the input if it was only copied."""
        picked = self._checked_tokens()
        slots = self.slots_of(call)[picked]
        parts = [
            self._rows(cache)[slots // PAGE_SIZE, slots % PAGE_SIZE].flatten(1).view(cache.dtype)
            for cache in (self.c_kv_cache, self.k_cache)
        ]
        stored = torch.cat([part.double() for part in parts], 1)
        kv, cos, sin = (t[picked, 0, 0].double() for t in (self.kv, self.cos, self.sin))
        if not computes:
            torch.testing.assert_close(stored, kv, rtol=0, atol=0)
            return
        x, a, b = kv[:, :LATENT], kv[:, LATENT::2], kv[:, LATENT + 1 :: 2]
        latent = x / (x.square().mean(1, keepdim=True) + EPSILON).sqrt() * self.gamma
        key = torch.cat([a, b], 1) * cos + torch.cat([-b, a], 1) * sin
        expected = torch.cat([latent, key], 1)
        if self.scale is not None:
            expected *= torch.cat([self.scale, self.scale[:ROTARY]])
        if self.k_cache.dtype == torch.int8:
            torch.testing.assert_close(stored, expected.clamp(-128, 127), rtol=0, atol=0.51)
        else:  # Eager torch rounds after every step, so allow a little more than one rounding.
            step = torch.finfo(self.k_cache.dtype).eps
            torch.testing.assert_close(stored, expected, rtol=step, atol=4 * step)
