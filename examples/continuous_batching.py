"""A small serving loop for one MLA layer: requests join, share steps, and give their pages back.

Each step mixes chunks of prompts with single decode tokens, in one write and one attention call.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

import latentops as lo

PAGES, PAGE_SIZE, LATENT, ROTARY, HEADS = 24, 16, 512, 64, 16
MAX_RUNNING, CHUNK = 3, 32
Floats = NDArray[np.float32]

random = np.random.default_rng(0)
gamma = np.ones(LATENT, np.float32)
frequencies = 10_000.0 ** -np.linspace(0, 1, ROTARY // 2, endpoint=False)
angles = np.tile(np.arange(PAGES * PAGE_SIZE)[:, None] * frequencies, 2).astype(np.float32)
cos, sin = np.cos(angles), np.sin(angles)
cache = lo.LatentCache.allocate(PAGES, PAGE_SIZE, format="int8_tiled")


@dataclass
class Request:
    """`kv` and `q` stand for what a model's projections would make of each token."""

    prompt_length: int
    kv: Floats
    q: Floats
    done: int = 0
    pages: list[int] = field(default_factory=list)
    outputs: list[Floats] = field(default_factory=list)

    def next_positions(self) -> NDArray[np.int64]:
        return np.arange(self.done, self.done + np.clip(self.prompt_length - self.done, 1, CHUNK))


def new_request(prompt_length: int, new_tokens: int) -> Request:
    length, width = prompt_length + new_tokens, LATENT + ROTARY
    kv = random.standard_normal((length, width), np.float32)
    return Request(prompt_length, kv, random.standard_normal((length, HEADS, width), np.float32))


def step(batch: list[Request]) -> None:
    each = [(request, request.next_positions()) for request in batch]
    positions = np.concatenate([new for _, new in each])
    query_lens = np.array([len(new) for _, new in each])
    block_table = np.full((len(batch), PAGES), -1)
    for row, request in zip(block_table, batch, strict=True):
        row[: len(request.pages)] = request.pages
    pages = block_table[np.repeat(np.arange(len(batch)), query_lens), positions // PAGE_SIZE]

    kv = np.concatenate([request.kv[new] for request, new in each])
    slots = pages * PAGE_SIZE + positions % PAGE_SIZE
    lo.cache_write(cache, kv, gamma, cos, sin, slots, positions=positions)

    q = np.concatenate([request.q[new] for request, new in each])
    q_rope = lo.rope(q[..., LATENT:], cos[positions, None], sin[positions, None])
    seq_lens = np.array([request.done for request in batch]) + query_lens
    out, _ = lo.mla_attention(
        q[..., :LATENT],
        q_rope,
        cache,
        block_table,
        seq_lens,
        scale=192**-0.5,
        query_lens=query_lens,
    )
    for request, rows in zip(batch, np.split(out, query_lens.cumsum()[:-1]), strict=True):
        request.outputs.append(rows)
        request.done += len(rows)


def serve(requests: list[Request], max_running: int) -> int:
    """Run the requests to their ends, and return the number of steps."""
    waiting, free_pages, steps = deque(requests), list(range(PAGES)), 0
    running: list[Request] = []
    while waiting or running:
        while waiting and len(running) < max_running:
            needed = -(-len(waiting[0].kv) // PAGE_SIZE)
            if needed > len(free_pages):
                break
            running.append(waiting.popleft())
            running[-1].pages = [free_pages.pop() for _ in range(needed)]
        step(running)
        steps += 1
        # A freed page needs no clearing: rows past a sequence's end are never read.
        free_pages += [page for r in running if r.done == len(r.kv) for page in r.pages]
        running = [request for request in running if request.done < len(request.kv)]
    return steps


batched = [
    new_request(*sizes) for sizes in [(70, 9), (5, 30), (130, 4), (33, 12), (1, 20), (90, 6)]
]
alone = [Request(request.prompt_length, request.kv, request.q) for request in batched]
print(f"{serve(batched, MAX_RUNNING)} steps in batches, {serve(alone, 1)} one by one")
pairs = zip(batched, alone, strict=True)
print(
    "same bits:", all(np.array_equal(np.vstack(a.outputs), np.vstack(b.outputs)) for a, b in pairs)
)
