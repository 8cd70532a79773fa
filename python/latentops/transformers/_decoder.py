"""Stands before the forward of a stack of decoder layers, and gives them their cache and plan."""

import inspect
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from transformers.cache_utils import DynamicCache

from latentops._cache import Format
from latentops._pages import Mask, PagedBatch
from latentops._ranks import Ranks
from latentops.transformers._attention import PagedAttention, paged_class, uncompiled
from latentops.transformers._cache import FLOAT_FORMATS, PagedCache, Storage
from latentops.transformers._checks import check_weights, refuse
from latentops.transformers._families import Family
from latentops.transformers._step import Step, choose_forms


class PagedForward:
    """The `forward` of a patched decoder."""

    def __init__(
        self,
        decoder: Any,
        family: Family,
        attentions: dict[str, Any],
        format: Format | None = None,
        page_size: int = 64,
        ranks: Ranks | None = None,
    ) -> None:
        self.decoder, self.family, self.attentions = decoder, family, attentions
        self.format, self.page_size, self.ranks = format, page_size, ranks
        self.names = list(inspect.signature(self.__wrapped__).parameters)
        self.cache_name = "cache" if "cache" in self.names else "past_key_values"

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        stock: Callable[..., Any] = type(self.decoder).forward.__get__(self.decoder)
        return stock

    def install(self) -> None:
        for attention in self.attentions.values():
            if not isinstance(attention, PagedAttention):
                attention.__class__ = paged_class(attention.__class__, self.family)
        self.decoder.forward = self

    def remove(self) -> None:
        for attention in self.attentions.values():
            attention.__class__ = attention.stock
        del self.decoder.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kwargs = dict(**dict(zip(self.names, args, strict=False)), **kwargs)
        step, past = self._begin(kwargs)
        try:
            return self.__wrapped__(**kwargs, latentops_step=step)
        except BaseException:
            step.pages.truncate(past)
            raise

    @uncompiled
    def _begin(self, kwargs: dict[str, Any]) -> tuple[Step, int]:
        """Check the call, make room for its tokens, and rewrite `kwargs` for the stock forward."""
        self._check_mode(kwargs)
        tokens, mask = _tokens_of(kwargs), kwargs.get("attention_mask")
        batch, columns = tokens.shape[:2]
        storage = self._storage()
        cache = self._cache_for(kwargs, storage)
        pages = storage.new_pages() if cache is None else cache.pages
        past, positions = pages.columns, kwargs.get("position_ids")
        if self.ranks is not None:
            what = "the tokens (to sample, seed all ranks alike), their mask and the cache"
            layout = storage.layers, storage.format, storage.page_size
            self.ranks.agree(what, tokens, mask, positions, past, layout)
        if (
            cache is None
            and mask is None
            and positions is not None
            and positions.diff().ne(1).any()
        ):
            refuse("position_ids", "one sequence in each row", "several, packed")
        _append(pages, _real_tokens(mask, pages, batch, columns), batch, columns)

        if positions is None:
            kwargs["position_ids"] = torch.arange(past, past + columns, device="cpu")[None]
        # transformers takes this for a finished mask, and so builds none of tokens x tokens.
        kwargs["attention_mask"] = torch.empty(0, 0, 0, 0)
        if self.family.indexer_rope:
            kinds = self.decoder.config.layer_types
            kwargs["attention_mask"] = dict.fromkeys(kinds, kwargs["attention_mask"])
        slots = torch.from_numpy(pages.slots(past).ravel())
        forms = choose_forms(pages, columns, self._first.sizes)
        return Step(pages, storage, self.ranks, cache is not None, slots, *forms), past

    @property
    def _first(self) -> Any:
        return next(iter(self.attentions.values()))

    def _check_mode(self, kwargs: dict[str, Any]) -> None:
        check_weights(self.decoder, self.family, self.attentions)
        config = self.decoder.config
        if kwargs.get("output_attentions", config.output_attentions):
            refuse("output_attentions", "False, as the weights are never formed", True)
        if kwargs.get("is_causal", getattr(config, "is_causal", None)) is False:
            refuse("is_causal", True, False)
        if kwargs.get("cu_seq_lens_q") is not None:
            refuse("cu_seq_lens_q", "one sequence in each row", "several, packed")

    def _storage(self) -> Storage:
        first, ranks = self._first, self.ranks
        return Storage(
            len(self.attentions),
            first.kv_lora_rank,
            first.qk_rope_head_dim,
            first.config.index_head_dim if self.family.indexer_rope else 0,
            self.format or FLOAT_FORMATS[first.kv_b_proj.weight.dtype],
            self.page_size,
            *((0, 1) if ranks is None else (ranks.rank, ranks.size)),
        )

    def _cache_for(self, kwargs: dict[str, Any], storage: Storage) -> PagedCache | None:
        given = [kwargs.pop(name, None) for name in ("cache", "past_key_values")]
        cache: Any = next((each for each in given if each is not None), None)
        if cache is None:
            use_cache = kwargs.get("use_cache")
            if not (self.decoder.config.use_cache if use_cache is None else use_cache):
                return None
            cache = PagedCache()
        elif type(cache) is DynamicCache and not cache.offloading:
            PagedCache.convert(cache, storage)
        elif not isinstance(cache, PagedCache):
            got = "an offloaded " * getattr(cache, "offloading", False) + type(cache).__name__
            refuse("cache", "a DynamicCache, and no cache_implementation", got, TypeError)
        paged = kwargs[self.cache_name] = cast(PagedCache, cache)
        paged.bind(storage)
        return paged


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


def _real_tokens(mask: Any, pages: PagedBatch, batch: int, columns: int) -> Mask | None:
    """Check the call's sizes against the cache, and return its mask over all tokens."""
    if pages.columns and batch != pages.batch:
        refuse("cache", f"{batch} sequences, as the input has", pages.batch)
    if mask is None:
        return None
    shape = [batch, pages.columns + columns]
    got = list(mask.shape) if isinstance(mask, torch.Tensor) else type(mask).__name__
    if got != shape:
        refuse("attention_mask", f"shape {shape}, over the cached tokens and the new", got)
    real: Mask = mask.bool().numpy()
    return real


def _append(pages: PagedBatch, real: Mask | None, batch: int, columns: int) -> None:
    if not (past := pages.columns):
        pages.restart(batch)
    if real is not None and not np.array_equal(real[:, :past], pages.real):
        if (real[:, :past] & ~pages.real).any():
            refuse("attention_mask", "0 for the tokens that an earlier call masked", 1)
        pages.forget(pages.real & ~real[:, :past])
    pages.append(np.ones((batch, columns), bool) if real is None else real[:, past:])
