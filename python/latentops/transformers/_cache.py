"""The paged cache, as the Cache that transformers passes around.

Pickles name this module's classes and their attributes; see docs/compatibility.md.
"""

import copy
import operator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch
from transformers.cache_utils import DynamicCache

from latentops._cache import cache_read, cache_write
from latentops._pages import Integers, Mask, PagedBatch
from latentops._tracks import TrackedBatch
from latentops.transformers._storage import Storage  # Pickles of 0.1.0 look for it here.


@dataclass
class _Layer:
    """What transformers, and its users, read from a cache's layer."""

    pages: PagedBatch = field(repr=False)
    storage: Storage
    index: int
    is_compileable = False
    is_croppable = supports_early_init = True

    @property
    def is_sliding(self) -> bool:
        return self.storage.rows(self.index).window > 0

    @property
    def record_past(self) -> bool:
        return self.pages.records_past

    @record_past.setter
    def record_past(self, value: bool) -> None:
        self.pages.records_past = value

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
        """Copy out the latents and rotary keys, [B, 1, tokens, D] in fp32.

        Padding reads zeros, as do the tokens whose pages a sliding window has freed.
        """
        if self.pages.ranks > 1:
            raise ValueError("[PagedCache] keys and values: expected one rank, got a spread cache")
        slots = self.storage.pages_of(self.pages, self.index).flat_slots()
        parts = cache_read(self.storage.cache(self.pages, self.index), slots)
        return [part.unflatten(0, self.pages.real.shape)[:, None] for part in parts]


class PagedCache(DynamicCache):
    """The cache of a patched model, which makes one, or turns a DynamicCache into one.

    It grows as needed and reuses freed pages. Beams share the pages of their common prefix. A
    hybrid model's layers of linear attention are transformers' own.
    """

    layers: list[Any]
    pages: PagedBatch
    storage: Storage | None
    _to_record: dict[str, Any] | None = None  # `activate_past_recording`'s, until there are layers
    _linear_past = 0  # how many tokens the linear layers can go back

    def __init__(self, *, config: object = None) -> None:
        """`config` is taken as DynamicCache takes it, but the first call gives the sizes."""
        super().__init__()
        self.storage, self.pages = None, PagedBatch(page_size=1)

    @classmethod
    def convert(cls, cache: DynamicCache, storage: Storage, real: Mask, config: Any = None) -> None:
        """Page a stock cache in place, as its owner may hold on to it and expect it to fill."""
        paged, stock = cls(), list[Any](cache.layers)
        paged.bind(storage, config)
        if real.size:
            paged._take_rows(stock, storage, real)
        if any(getattr(layer, "record_past", False) for layer in stock):
            paged.activate_past_recording()
        for index, layer in enumerate(stock[: storage.layers]):
            if type(layer) is type(paged.layers[index]):  # a linear one, with its state
                paged.layers[index] = layer
        cache.__class__ = cls
        vars(cache).update(vars(paged))

    def _take_rows(self, stock: list[Any], storage: Storage, real: Mask) -> None:
        batch, length = real.shape
        parts = {
            index: (getattr(layer, "keys", None), getattr(layer, "values", None))
            for index, layer in enumerate(stock)
            if index >= storage.layers or not storage.is_linear(index)
        }
        expected = [(batch, 1, length, dim) for dim in (storage.latent_dim, storage.rope_dim)]
        fits = len(stock) == storage.layers and all(
            [getattr(part, "shape", None) for part in each] == expected for each in parts.values()
        )
        if storage.index_dim or isinstance(self.pages, TrackedBatch) or not fits:
            raise ValueError(
                "[patch] cache: expected an empty one, a patched model's, or this dense model's"
                f" for {batch} sequences, got {length} tokens from elsewhere"
            )
        self.pages.restart(batch)
        self.pages.append(real)
        slots = self.pages.flat_slots()
        for index, each in parts.items():
            rows = torch.cat(each, dim=-1).detach().flatten(0, 2)  # type: ignore[arg-type]
            cache_write(storage.cache(self.pages, index), rows, None, None, None, slots)

    def bind(self, storage: Storage, config: Any = None) -> None:
        if storage == self.storage:
            return
        if self.storage is not None and self.pages.columns:
            name = next(n for n in vars(storage) if getattr(storage, n) != getattr(self.storage, n))
            wanted, got = (f"{getattr(each, name)!s:.200}" for each in (storage, self.storage))
            raise ValueError(f"[patch] cache: expected one made for {name}={wanted}, got {got}")
        self.storage, self.pages = storage, storage.new_pages()
        stock = DynamicCache(config=config).layers if None in storage.layer_rows else []
        self.layers = [
            stock[index] if storage.is_linear(index) else _Layer(self.pages, storage, index)
            for index in range(storage.layers)
        ]
        if (options := vars(self).pop("_to_record", None)) is not None:
            self.activate_past_recording(**options)

    @property
    def _linear_layers(self) -> list[Any]:
        return [layer for layer in self.layers if not isinstance(layer, _Layer)]

    def _prepare_linear_layers(self) -> None:
        """Before a call. They change their states in place, which a failed call cannot undo."""
        for index, layer in enumerate(self.layers):
            if isinstance(layer, _Layer):
                continue
            if layer.get_seq_length() != self.pages.columns:
                raise ValueError(
                    f"[patch] cache: expected {self.pages.columns} tokens in every layer, got one"
                    " whose linear layers have taken the tokens of a call that failed; reset it"
                )
            states = layer.get_seq_length(), *layer.recurrent_states.values()
            is_frozen = any(each is not None and each.is_inference() for each in states)
            if is_frozen and not torch.is_inference_mode_enabled():
                self.layers[index] = copy.deepcopy(layer)

    def _finish_call(self, tokens: int) -> None:
        """After a call with so many columns."""
        if not self.pages.records_past:
            self.pages.release()
        for layer in self._linear_layers[:1]:
            # It has saved its state from before the call, and from before each of its last tokens.
            last = layer.recurrent_states_to_keep if layer.record_past else -1
            is_unbroken = tokens <= last + 1
            self._linear_past = self._linear_past + tokens if is_unbroken else max(last, 0)

    @property
    def nbytes(self) -> int:
        """The size of the pages in use, on this rank."""
        return self.pages.used_bytes

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.pages.columns

    def activate_past_recording(self, **options: Any) -> None:
        """Keep what a window, a compressor or a linear layer would drop, until the next `crop`."""
        if self.storage is None:
            self._to_record = options
        self.pages.records_past, self._linear_past = True, 0
        for layer in self._linear_layers:
            layer.activate_past_recording(**options)

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last -n tokens. A positive n is the number to keep."""
        count, pages = operator.index(tokens_to_remove), self.pages
        kept = min(count, pages.columns) if count > 0 else max(0, pages.columns + count)
        removed = pages.columns - kept
        is_too_far = bool(self._linear_layers) and removed > self._linear_past
        if is_too_far or not pages.can_go_back_to(pages.real[:, :kept]):
            raise ValueError(
                f"[PagedCache] tokens_to_remove: expected a crop within the recorded past, got one"
                f" of {removed} tokens. Call activate_past_recording before those are added."
            )
        for layer in self._linear_layers:
            if layer.record_past:
                layer.crop(-removed)
        pages.truncate(kept)
        pages.release()
        self._linear_past = 0

    def reset(self) -> None:
        """Empty the cache, free its memory and end any recording. The layers stay."""
        self.pages.clear()
        self.pages.records_past, self._linear_past = False, 0
        for layer in self._linear_layers:  # Their own `reset` keeps the size of the batch.
            layer.__init__(number_of_states=layer.number_of_states)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.pages.columns:
            self._select(torch.arange(self.pages.batch)[indices].reshape(-1).numpy())

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.pages.columns:
            self._select(np.arange(self.pages.batch).repeat(repeats))

    def _select(self, sequences: Integers) -> None:
        self.pages.select(sequences)
        self._linear_past = 0  # They do not reorder the states that they have saved.
        for layer in self._linear_layers:
            layer.reorder_cache(torch.from_numpy(sequences))

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("[PagedCache] expected a patched model, got one that is not patched")

    get_mask_sizes = update  # which such a model calls first

    def __repr__(self) -> str:
        shape = f"{self.pages.batch} x {self.pages.columns} tokens"
        return f"<PagedCache of {shape} in {len(self.layers)} layers, {self.nbytes:,} bytes>"
