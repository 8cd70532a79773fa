"""Plans the calls of transformers' continuous batching, in the cache that it manages.

That cache has one row for each token, as ours has. A call brings the tokens of several requests end
to end, with the slots to write and the slots of each request's whole context.
"""

import functools
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import transformers

from latentops._cache import LatentCache
from latentops._models.plan import Sizes, choose_forms
from latentops._pages import BlockTable
from latentops._runs import Run
from latentops.transformers._checks import refuse
from latentops.transformers._step import Step
from latentops.transformers._storage import Storage


def is_continuous(call: dict[str, Any]) -> bool:
    cache = call.get("cache")
    return cache is not None and ".continuous_batching" in type(cache).__module__


def is_probe(cache: Any) -> bool:
    """transformers first calls the model once, to learn the sizes of a row."""
    return hasattr(cache, "hooked")


def check_continuous(cache: Any, storage: Storage) -> None:
    if storage.index_dim or storage.layer_rows or storage.ranks > 1:
        expected = "a dense one on one rank, with no window or linear layer, for generate_batch"
        refuse("model", expected, "another", TypeError)
    if not (is_probe(cache) or hasattr(_allocator_of(cache), "_latent_token_views")):
        expected = "5.27 or later, whose generate_batch caches latents"
        refuse("transformers", expected, transformers.__version__, TypeError)


def _allocator_of(cache: Any) -> Any:
    return getattr(cache, "layer_to_allocator", {0: None})[0]


def describe_rows(probe: Any, storage: Storage, ids: Any, like: torch.Tensor) -> None:
    parts = [like.new_empty(1, 1, ids.shape[1], n) for n in (storage.latent_dim, storage.rope_dim)]
    for layer in range(storage.layers):
        probe.update(*parts, layer, kwargs={})


def plan_continuous(cache: Any, call: dict[str, Any], storage: Storage, sizes: Sizes) -> Step:
    allocator = _allocator_of(cache)
    page_size = allocator.tokens_per_page
    slots, context = (call[name][allocator.index] for name in ("write_index", "read_index"))
    context = (context if len(context) else slots).numpy()  # Empty if nothing was cached before.
    queries = list(pairwise(call["cu_seq_lens_q"].tolist()))
    keys = list(pairwise(call["cu_seq_lens_k"][allocator.layer_type].tolist()))

    pages = [context[start:stop:page_size] // page_size for start, stop in keys]
    table = np.full((len(pages), max(map(len, pages))), -1)
    for row, own in zip(table, pages, strict=True):
        row[: len(own)] = own
    runs = [
        Run(number, start, stop, keys[number][1] - keys[number][0], causal=True)
        for number, (start, stop) in enumerate(queries)
        if stop > start
    ]

    @functools.cache
    def cache_of(layer: int) -> LatentCache:
        latent, _ = allocator._latent_token_views[layer]
        width = latent.stride(0)
        shape = len(latent) // page_size, page_size, width
        rows = latent.as_strided(shape, (page_size * width, width, 1))
        return LatentCache.from_rows(rows, storage.latent_dim)

    return Step(slots, *choose_forms(BlockTable(table, page_size), runs, sizes), cache=cache_of)
