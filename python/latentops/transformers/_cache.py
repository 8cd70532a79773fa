"""The paged cache, as the Cache that transformers passes around.

Pickles name this module's classes and their attributes; see docs/compatibility.md.
"""

import operator
from dataclasses import dataclass, field
from typing import Any, NoReturn, cast

import numpy as np
import torch
from transformers.cache_utils import DynamicCache

from latentops._cache import Format, LatentCache, cache_read, cache_write
from latentops._pages import Mask, PagedBatch


@dataclass(frozen=True)
class Storage:
    """What a model and its cache must agree on."""

    layers: int
    latent_dim: int
    rope_dim: int
    index_dim: int
    format: Format
    page_size: int
    rank: int
    ranks: int

    def new_pages(self) -> PagedBatch:
        return PagedBatch(self.page_size, self.rank, self.ranks)

    def cache(self, pages: PagedBatch, layer: int) -> LatentCache:
        return pages.cache(layer, self.latent_dim, self.rope_dim, self.format)


@dataclass
class _Layer:
    """What transformers, and its users, read from a cache's layer."""

    pages: PagedBatch = field(repr=False)
    storage: Storage
    index: int
    is_compileable = is_sliding = False
    is_croppable = supports_early_init = True

    @property
    def is_initialized(self) -> bool:
        return self.pages.batch > 0

    @property
    def batch_size(self) -> int:
        return self.pages.batch if self.is_initialized else -1

    @property
    def keys(self) -> torch.Tensor | None:
        return self._read()[0] if self.is_initialized else None

    @property
    def values(self) -> torch.Tensor | None:
        return self._read()[1] if self.is_initialized else None

    def lazy_initialization(self, *states: torch.Tensor) -> None:
        """Do nothing: pages are allocated when the model is called."""

    def get_seq_length(self) -> int:
        return self.pages.columns

    def get_max_length(self) -> int:
        return -1

    def _read(self) -> list[torch.Tensor]:
        """Copy out the latents and rotary keys, [B, 1, tokens, D] in fp32. Padding reads zeros."""
        if self.pages.ranks > 1:
            raise ValueError("[PagedCache] keys and values: expected one rank, got a spread cache")
        parts = cache_read(self.storage.cache(self.pages, self.index), self.pages.flat_slots())
        return [part.unflatten(0, self.pages.real.shape)[:, None] for part in parts]


class PagedCache(DynamicCache):
    """The cache of a patched model, which makes one, or turns a DynamicCache into one.

    It grows as needed and reuses freed pages. Beams share the pages of their common prefix.
    """

    layers: list[Any]
    pages: PagedBatch
    storage: Storage | None

    def __init__(self, *, config: object = None) -> None:
        """`config` is taken as DynamicCache takes it, but the first call gives the sizes."""
        super().__init__()
        self.storage, self.pages = None, PagedBatch(page_size=1)

    @classmethod
    def convert(cls, cache: DynamicCache, storage: Storage, real: Mask) -> None:
        """Page a stock cache in place, as its owner may hold on to it and expect it to fill."""
        paged, (batch, length) = cls(), real.shape
        paged.bind(storage)
        if length:
            parts = [(layer.keys, layer.values) for layer in cast(Any, cache.layers)]
            shapes = [[getattr(part, "shape", None) for part in each] for each in parts]
            expected = [(batch, 1, length, dim) for dim in (storage.latent_dim, storage.rope_dim)]
            if storage.index_dim or shapes != [expected] * storage.layers:
                raise ValueError(
                    "[patch] cache: expected an empty one, a patched model's, or this dense model's"
                    f" for {batch} sequences, got {length} tokens from elsewhere"
                )
            paged.pages.restart(batch)
            paged.pages.append(real)
            slots = paged.pages.flat_slots()
            for layer, each in enumerate(parts):
                rows = torch.cat(each, dim=-1).detach().flatten(0, 2)
                cache_write(storage.cache(paged.pages, layer), rows, None, None, None, slots)
        cache.__class__ = cls
        vars(cache).update(vars(paged))

    def bind(self, storage: Storage) -> None:
        if storage == self.storage:
            return
        if self.storage is not None and self.pages.columns:
            raise ValueError(f"[patch] cache: expected one made for {storage}, got {self.storage}")
        self.storage, self.pages = storage, storage.new_pages()
        self.layers = [_Layer(self.pages, storage, index) for index in range(storage.layers)]

    @property
    def nbytes(self) -> int:
        """The size of the pages in use, on this rank."""
        return self.pages.used_bytes

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.pages.columns

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last -n tokens. A positive n is the number to keep."""
        count = operator.index(tokens_to_remove)
        self.pages.truncate(count if count > 0 else max(0, self.pages.columns + count))

    def reset(self) -> None:
        """Empty the cache, and free its memory. The layers stay, uninitialised."""
        self.pages.clear()

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.pages.columns:
            self.pages.select(torch.arange(self.pages.batch)[indices].reshape(-1).numpy())

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.pages.columns:
            self.pages.select(np.arange(self.pages.batch).repeat(repeats))

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("[PagedCache] expected a patched model, got one that is not patched")

    get_mask_sizes = update  # which such a model calls first

    def __repr__(self) -> str:
        shape = f"{self.pages.batch} x {self.pages.columns} tokens"
        return f"<PagedCache of {shape} in {len(self.layers)} layers, {self.nbytes:,} bytes>"
