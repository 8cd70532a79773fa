"""A serving loop for one MLA layer of DeepSeek V3, with small sizes and random weights.

Requests join and leave. They share the pages of a common prefix, and a request for several answers
forks. Each step mixes chunks of prompts with single decode tokens, in one write and one attention
call, in the absorbed form: the queries are projected to the latents, which are never expanded.
"""

from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

import latentops as lo

Floats = NDArray[np.float32]

VOCABULARY, HIDDEN, HEADS, Q_RANK, LATENT, NOPE, ROTARY, VALUE = 100, 256, 4, 96, 128, 32, 16, 32
PAGES, PAGE_SIZE, MAX_RUNNING, CHUNK, EPSILON = 10, 16, 3, 32, 1e-6
CONFIG = {  # as in a model's config.json
    "qk_nope_head_dim": NOPE,
    "qk_rope_head_dim": ROTARY,
    "rope_theta": 10_000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
random = np.random.default_rng(0)


def weight(*shape: int) -> Floats:
    return random.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)


class Layer:
    """The weights have the shapes that they have in a checkpoint."""

    def __init__(self) -> None:
        self.q_a, self.q_gamma = weight(Q_RANK, HIDDEN), 1 + weight(Q_RANK)
        self.q_b = weight(HEADS * (NOPE + ROTARY), Q_RANK)
        self.kv_a, self.kv_gamma = weight(LATENT + ROTARY, HIDDEN), 1 + weight(LATENT)
        self.kv_b, self.o = weight(HEADS * (NOPE + VALUE), LATENT), weight(HIDDEN, HEADS * VALUE)

        rotary = lo.Rotary.from_config(CONFIG)
        self.tables = rotary.tables(PAGES * PAGE_SIZE)
        self.scale = rotary.softmax_scale(NOPE + ROTARY)  # YaRN changes this too.
        self.cache = lo.LatentCache.allocate(PAGES, PAGE_SIZE, LATENT, ROTARY, format="fp32")

    def __call__(self, x: Floats, step: lo.PagedStep) -> Floats:
        cache, (cos, sin), at = self.cache, self.tables, step.positions
        cache.copy_pages(step.source_pages, step.target_pages)
        kv = lo.linear(x, self.kv_a)
        lo.cache_write(
            cache, kv, self.kv_gamma, cos, sin, step.slots, epsilon=EPSILON, positions=at
        )

        q = lo.rms_norm(lo.linear(x, self.q_a), self.q_gamma, epsilon=EPSILON)
        q = lo.linear(q, self.q_b).reshape(len(x), HEADS, NOPE + ROTARY)
        # With K a head's rows of kv_b for the keys, q . (K latent) = (K^T q) . latent.
        latents, _ = lo.mla_attention(
            lo.head_linear(q[..., :NOPE], self.kv_b, rows=NOPE, transposed=True),
            lo.rope(q[..., NOPE:], cos, sin, positions=at),
            cache,
            step.block_table,
            step.seq_lens,
            scale=self.scale,
            query_lens=step.query_lens,
        )
        return lo.mla_epilog(latents, self.kv_b, self.o)


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then the answer so far
    length: int  # It ends with this many.
    answers: int = 1
    results: dict[int, Floats] = field(default_factory=dict)  # the layer's, by position


def serve(layer: Layer, requests: list[Request]) -> tuple[list[Request], Counter[str]]:
    """Return the finished requests, forks included, and counts of what happened."""
    pages = lo.PageAllocator(PAGES, PAGE_SIZE)
    waiting, counts = deque(requests), Counter[str]()
    running: list[Request] = []
    finished: list[Request] = []
    while waiting or running:
        if waiting and len(running) < MAX_RUNNING:
            running.append(waiting.popleft())
            counts["tokens found in the cache, on a first or later start"] += pages.add(
                running[-1], running[-1].tokens
            )
        while True:
            chunks = {each: each.tokens[pages.length(each) :][:CHUNK] for each in running}
            try:
                step = pages.extend(chunks)
                break
            except lo.OutOfPagesError:  # The newest request waits, and starts again later.
                if len(running) == 1:
                    raise
                waiting.appendleft(running.pop())
                pages.free(waiting[0])
                counts["requests put back"] += 1

        out = layer(embeddings[np.concatenate(list(chunks.values()))], step)
        counts.update({"steps": 1, "pages copied on write": len(step.source_pages)})
        for request, rows in zip(chunks, np.split(out, step.query_lens.cumsum()[:-1]), strict=True):
            request.results.update(enumerate(rows, pages.length(request) - len(rows)))
            if pages.length(request) < len(request.tokens):
                continue  # More of its prompt is to come.
            best, *others = np.argsort(embeddings @ -rows[-1])[: request.answers].tolist()
            for token in others:
                running.append(Request([*request.tokens, token], request.length))
                pages.fork(request, running[-1])
            request.tokens, request.answers = [*request.tokens, best], 1

        for request in [each for each in running if len(each.tokens) == each.length]:
            running.remove(request)
            pages.free(request)
            finished.append(request)
    return finished, counts


embeddings = random.standard_normal((VOCABULARY, HIDDEN), np.float32)
system_prompt = random.integers(VOCABULARY, size=40).tolist()
requests = [
    Request(system_prompt + random.integers(VOCABULARY, size=own).tolist(), length, answers)
    for own, length, answers in [(30, 80, 1), (5, 70, 3), (90, 134, 1), (1, 60, 2), (50, 96, 1)]
]
layer = Layer()
finished, counts = serve(layer, requests)
print(f"answers: {len(finished)}", *(f"{what}: {n}" for what, n in counts.items()), sep="\n")
