"""Stands before the forward of a stack of decoder layers, and gives them their cache and plan."""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache

from latentops._cache import Format
from latentops._models.floats import FLOAT_FORMATS
from latentops._pages import Mask, PagedBatch
from latentops._ranks import Ranks
from latentops.transformers._attention import paged_class
from latentops.transformers._batching import (
    check_continuous,
    describe_rows,
    is_continuous,
    is_probe,
    plan_continuous,
)
from latentops.transformers._cache import PagedCache
from latentops.transformers._checks import check_options, check_weights, refuse
from latentops.transformers._families import Family
from latentops.transformers._modules import uncompiled
from latentops.transformers._replay import Replay
from latentops.transformers._stand_in import StandIn
from latentops.transformers._step import Call
from latentops.transformers._storage import LayerRows, Storage, rows_of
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
            if not isinstance(attention, StandIn):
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
        past, steps = pages.columns, None
        try:
            steps = self._plan(kwargs, storage, pages, real)
            if replay is not None and replay.allows_tokens(steps[0]):
                return replay(kwargs, steps[0])
            out = self.__wrapped__(**self._for_layers(kwargs, steps))
        except BaseException as error:
            pages.truncate(past)
            # A token outside the vocabulary fails on every rank alike, before any attention.
            if self.ranks is not None and not (
                isinstance(error, IndexError) and steps is not None and not steps[0].has_begun
            ):
                self.ranks.hang_up()  # The others may have gone on, and be waiting for us.
            raise
        if storage.layer_rows and self.cache_name in kwargs:
            uncompiled(kwargs[self.cache_name]._finish_call)(pages.columns - past)
        return out

    @uncompiled
    def _admit(self, kwargs: dict[str, Any], storage: Storage) -> tuple[PagedBatch, Mask]:
        """Check a call. Return its pages, and which tokens are no padding, cached ones included."""
        check_options(self.decoder.config, kwargs)
        tokens, cache = _tokens_of(kwargs), self._cache_of(kwargs)
        mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
        past = 0 if cache is None else int(cache.get_seq_length())
        if self.ranks is not None:
            what = "the tokens (to sample, seed all ranks alike), their mask and the cache"
            layout = storage.layers, storage.format, storage.page_size
            self.ranks.agree(what, tokens, mask, positions, past, layout)
        real = _real_tokens(mask, len(tokens), past + tokens.shape[1])
        if cache is None:
            # With three axes they are a multimodal model's, and an image's do not count up.
            is_plain = mask is None and positions is not None and positions.ndim < 3
            if is_plain and positions.diff().ne(1).any():  # type: ignore[union-attr]
                refuse("position_ids", "one sequence in each row", "several, packed")
            return storage.new_pages(), real

        if not isinstance(cache, PagedCache):
            PagedCache.convert(cache, storage, real[:, :past], self.decoder.config)
        cache.bind(storage, self.decoder.config)
        cache._prepare_linear_layers()
        if past and len(real) != cache.pages.batch:
            refuse("cache", f"{len(real)} sequences, as the input has", cache.pages.batch)
        if past and mask is not None and (real[:, :past] & ~cache.pages.real).any():
            refuse("attention_mask", "0 for the tokens that an earlier call masked", 1)
        kwargs[self.cache_name] = cache
        return cache.pages, real

    @uncompiled
    def _plan(
        self, kwargs: dict[str, Any], storage: Storage, pages: PagedBatch, real: Mask
    ) -> dict[int, Any]:
        """Make room for the new tokens and give `kwargs` their positions. Return layers' steps."""
        past, total = pages.columns, real.shape[1]
        if not past:
            pages.restart(len(real))
        if (hidden := pages.real & ~real[:, :past]).any():
            pages.forget(hidden)
        pages.append(real[:, past:])

        if kwargs.get("position_ids") is None:
            positions = torch.arange(past, total, device="cpu")[None]
            if self.family.is_v4 and any(rows and rows.group for rows in storage.layer_rows):
                # Its entries lie at positions that leave padding out, so its tokens do too.
                positions = torch.from_numpy((real.cumsum(1)[:, past:] - 1).clip(0))
            kwargs["position_ids"] = positions

        call = Call(storage, pages, past, self.cache_name in kwargs, self.ranks)
        types, by_type, steps = self._layer_types, {}, {}
        for attention in self.attentions.values():
            layer = attention.layer_idx
            kind = types[layer] if storage.layer_rows else None
            if kind not in by_type:
                by_type[kind] = attention.plan(call)
            steps[layer] = by_type[kind]
        return steps

    def _for_layers(self, kwargs: dict[str, Any], steps: dict[int, Any]) -> dict[str, Any]:
        # transformers takes this for a finished mask, and so builds none of tokens x tokens.
        mask: Any = torch.empty(0, 0, 0, 0)
        types = self._layer_types
        if self.family.is_sparse or self.family.is_v4 or "linear_attention" in types:
            # Linear layers take a 2D mask of the new tokens alone. A step of one token needs none.
            padding, new = kwargs.get("attention_mask"), _tokens_of(kwargs).shape[1]
            mask = dict.fromkeys(types, mask)
            mask["linear_attention"] = None if padding is None or new == 1 else padding[:, -new:]
        return kwargs | {"attention_mask": mask, "latentops_steps": steps}

    @property
    def _layer_types(self) -> list[str]:
        return getattr(self.decoder.config, "layer_types", None) or []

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
        return self.__wrapped__(
            **self._for_layers(plain, defaultdict(lambda: step)), use_cache=False
        )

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
        first, ranks, family = self._first, self.ranks, self.family
        rows = rows_of(list(self.attentions.values()), family)
        layers = len(rows) + self._layer_types.count("linear_attention")
        widths = rows[first.layer_idx][:2]
        layer_rows = tuple(map(rows.get, range(layers)))
        are_alike = all(each == LayerRows(*widths, i) for i, each in enumerate(layer_rows))
        # DeepSeek V4's norms stay in fp32.
        dtype = (self.decoder.embed_tokens if family.is_v4 else first.kv_a_layernorm).weight.dtype
        return Storage(
            layers,
            *widths,
            first.config.index_head_dim if family.is_sparse or family.is_v4 else 0,
            self.format or FLOAT_FORMATS[dtype],
            self.page_size,
            *((0, 1) if ranks is None else (ranks.rank, ranks.size)),
            layer_rows=() if are_alike else layer_rows,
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
