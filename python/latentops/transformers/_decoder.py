"""Stands before the forward of a stack of decoder layers, and gives them their cache and plan."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache

from latentops._cache import Format, LatentCache
from latentops._models.floats import FLOAT_FORMATS
from latentops._models.plan import choose_forms
from latentops._pages import Mask, PagedBatch
from latentops._ranks import Ranks
from latentops._runs import runs_of
from latentops.transformers._attention import PagedAttention, paged_class
from latentops.transformers._batching import (
    check_continuous,
    describe_rows,
    is_continuous,
    is_probe,
    plan_continuous,
)
from latentops.transformers._cache import PagedCache, Storage
from latentops.transformers._checks import check_options, check_weights, refuse
from latentops.transformers._families import Family
from latentops.transformers._modules import uncompiled
from latentops.transformers._replay import Replay
from latentops.transformers._step import Step
from latentops.transformers._tensor import PackedTensor


class PagedForward:
    """The `forward` of a patched decoder."""

    _replay: Replay | None = None

    def __init__(
        self,
        decoder: Any,
        family: Family,
        attentions: dict[str, Any],
        format: Format | None = None,
        page_size: int = 64,
        ranks: Ranks | None = None,
    ) -> None:
        # A cycle would keep the weights of a deleted model until the next full collection.
        self._decoder, self.family, self.attentions = weakref.ref(decoder), family, attentions
        self.format, self.page_size, self.ranks = format, page_size, ranks
        self.names = list(inspect.signature(self.__wrapped__).parameters)
        self.cache_name = "cache" if "cache" in self.names else "past_key_values"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decoder": self.decoder, "_replay": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _decoder=weakref.ref(state["_decoder"]))

    @property
    def decoder(self) -> Any:
        return self._decoder()

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        stock: Callable[..., Any] = type(self.decoder).forward.__get__(self.decoder)
        return stock

    def install(self) -> None:
        for attention in self.attentions.values():
            if not isinstance(attention, PagedAttention):
                attention.__class__ = paged_class(attention.__class__, self.family)
        self.decoder.forward = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kwargs = dict(**{name: args[i] for i, name in enumerate(self.names[: len(args)])}, **kwargs)
        if is_continuous(kwargs):
            return self._call_continuous(kwargs)
        replay = self._replay_for(kwargs)
        if replay is not None and (out := replay.next_token(kwargs)) is not None:
            return out
        storage = self._checked_storage() if replay is None else replay.storage
        pages, real = self._admit(kwargs, storage)
        past, step = pages.columns, None
        try:
            step = self._plan(kwargs, storage, pages, real)
            if replay is not None and replay.allows_tokens(step):
                return replay(kwargs, step)
            return self.__wrapped__(**self._for_layers(kwargs, step))
        except BaseException as error:
            pages.truncate(past)
            # A token outside the vocabulary fails on every rank alike, before any attention.
            is_shared = isinstance(error, IndexError) and step is not None and step.angles is None
            if self.ranks is not None and not is_shared:
                self.ranks.hang_up()  # The others may have gone on, and be waiting for us.
            raise

    @uncompiled
    def _admit(self, kwargs: dict[str, Any], storage: Storage) -> tuple[PagedBatch, Mask]:
        """Check a call. Return its pages, and which tokens are no padding, cached ones included."""
        check_options(self.decoder.config, kwargs)
        tokens, cache = _tokens_of(kwargs), self._cache_of(kwargs)
        mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
        past = 0 if cache is None else cache.get_seq_length()
        if self.ranks is not None:
            what = "the tokens (to sample, seed all ranks alike), their mask and the cache"
            layout = storage.layers, storage.format, storage.page_size
            self.ranks.agree(what, tokens, mask, positions, past, layout)
        real = _real_tokens(mask, len(tokens), past + tokens.shape[1])
        if cache is None:
            if mask is None and positions is not None and positions.diff().ne(1).any():
                refuse("position_ids", "one sequence in each row", "several, packed")
            return storage.new_pages(), real

        if not isinstance(cache, PagedCache):
            PagedCache.convert(cache, storage, real[:, :past])
        cache.bind(storage)
        if past and len(real) != cache.pages.batch:
            refuse("cache", f"{len(real)} sequences, as the input has", cache.pages.batch)
        if past and mask is not None and (real[:, :past] & ~cache.pages.real).any():
            refuse("attention_mask", "0 for the tokens that an earlier call masked", 1)
        kwargs[self.cache_name] = cache
        return cache.pages, real

    @uncompiled
    def _plan(
        self, kwargs: dict[str, Any], storage: Storage, pages: PagedBatch, real: Mask
    ) -> Step:
        """Make room for the new tokens, and give `kwargs` their positions."""
        past, total = pages.columns, real.shape[1]
        if not past:
            pages.restart(len(real))
        if (hidden := pages.real & ~real[:, :past]).any():
            pages.forget(hidden)
        pages.append(real[:, past:])

        if kwargs.get("position_ids") is None:
            kwargs["position_ids"] = torch.arange(past, total, device="cpu")[None]
        # Without a cache to keep, each layer overwrites the last one's rows.
        is_kept = self.cache_name in kwargs

        def cache(layer: int) -> LatentCache:
            return storage.cache(pages, layer if is_kept else 0)

        def index_keys(layer: int, dtype: torch.dtype) -> torch.Tensor:
            return pages.buffer(("index", layer if is_kept else 0), storage.index_dim, dtype)

        forms = choose_forms(pages, runs_of(pages, total - past), self._first.sizes)
        slots = pages.flat_slots(past)
        return Step(slots, *forms, cache=cache, index_keys=index_keys, ranks=self.ranks)

    def _for_layers(self, kwargs: dict[str, Any], step: Step) -> dict[str, Any]:
        # transformers takes this for a finished mask, and so builds none of tokens x tokens.
        mask: Any = torch.empty(0, 0, 0, 0)
        if self.family.indexer_rope:
            mask = dict.fromkeys(self.decoder.config.layer_types, mask)
        return kwargs | {"attention_mask": mask, "latentops_step": step}

    @uncompiled
    def _call_continuous(self, kwargs: dict[str, Any]) -> Any:
        """A call from `generate_batch`, which has its own cache."""
        storage, cache = self._checked_storage(), kwargs.pop(self.cache_name)
        check_continuous(cache, storage)
        plain = {name: kwargs.get(name) for name in ("input_ids", "position_ids")}
        if is_probe(cache):
            describe_rows(cache, storage, plain["input_ids"], self._first.kv_a_layernorm.weight)
            return self(**plain, use_cache=False)
        step = plan_continuous(cache, kwargs, storage, self._first.sizes)
        replay = None if step.cache(0).format == "fp16" else self._replay_for(plain)
        if replay is not None and replay.allows_tokens(step):
            return replay(plain, step)
        return self.__wrapped__(**self._for_layers(plain, step), use_cache=False)

    def _replay_for(self, kwargs: dict[str, Any]) -> Replay | None:
        """Return the model's replay, if it has one that could take such a call."""
        if torch.compiler.is_compiling() or not self.family.has_plain_layers:
            return None
        if self._replay is None or not self._replay.is_current():
            is_packed = isinstance(self._first.o_proj._parameters.get("weight"), PackedTensor)
            self._replay = None
            if is_packed:
                self._replay = Replay(self.decoder, self._checked_storage(), self.cache_name)
        return (
            self._replay
            if self._replay is not None and self._replay.allows_options(kwargs)
            else None
        )

    @property
    def _first(self) -> Any:
        return next(iter(self.attentions.values()))

    @uncompiled
    def _checked_storage(self) -> Storage:
        check_weights(self.decoder, self.family, self.attentions)
        first, ranks = self._first, self.ranks
        return Storage(
            len(self.attentions),
            first.kv_lora_rank,
            first.qk_rope_head_dim,
            first.config.index_head_dim if self.family.indexer_rope else 0,
            self.format or FLOAT_FORMATS[first.kv_a_layernorm.weight.dtype],
            self.page_size,
            *((0, 1) if ranks is None else (ranks.rank, ranks.size)),
        )

    def _cache_of(self, kwargs: dict[str, Any]) -> Any:
        """Take the cache out of `kwargs`, under either of its names, or make one if wanted."""
        given = [kwargs.pop(name, None) for name in ("cache", "past_key_values")]
        cache = next((each for each in given if each is not None), None)
        if cache is None:
            use_cache = kwargs.get("use_cache")
            is_wanted = self.decoder.config.use_cache if use_cache is None else use_cache
            return PagedCache() if is_wanted else None
        is_offloaded = getattr(cache, "offloading", False)
        if is_offloaded or not (type(cache) is DynamicCache or isinstance(cache, PagedCache)):
            got = "an offloaded " * is_offloaded + type(cache).__name__
            refuse("cache", "a DynamicCache, and no cache_implementation", got, TypeError)
        return cache


def _tokens_of(kwargs: dict[str, Any]) -> torch.Tensor:
    given = [name for name in ("input_ids", "inputs_embeds") if kwargs.get(name) is not None]
    if len(given) != 1:
        refuse("input_ids", "either it or inputs_embeds", "both" if given else "neither")
    tokens, axes = kwargs[given[0]], 2 if given == ["input_ids"] else 3
    if not isinstance(tokens, torch.Tensor):
        refuse(given[0], "a tensor", type(tokens).__name__, TypeError)
    if tokens.ndim != axes or not tokens.numel():
        refuse(given[0], f"{axes} axes, and at least one token", f"shape {list(tokens.shape)}")
    return tokens


def _real_tokens(mask: Any, *shape: int) -> Mask:
    if mask is None:
        return np.ones(shape, bool)
    got = list(mask.shape) if isinstance(mask, torch.Tensor) else type(mask).__name__
    if got != list(shape):
        refuse("attention_mask", f"shape {list(shape)}, over the cached tokens and the new", got)
    real: Mask = mask.bool().numpy()
    return real
