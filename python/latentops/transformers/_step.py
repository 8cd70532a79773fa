"""What one call of a patched model hands to its layers. Those of one type share a step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from latentops._cache import LatentCache
from latentops._models.plan import Plan
from latentops._pages import PagedBatch
from latentops._ranks import Ranks
from latentops._runs import Span
from latentops.transformers._groups import Groups
from latentops.transformers._storage import Storage

Angles = tuple[torch.Tensor, torch.Tensor]  # each token's cos and sin, [T, 1, Dk] in fp32


class Call(NamedTuple):
    """A call of the model, once its tokens have their rows."""

    storage: Storage
    pages: PagedBatch
    past: int  # the columns before its own
    is_kept: bool  # Without a cache to keep, layers that are alike overwrite each other's rows.
    ranks: Ranks | None

    def owner(self, layer: int) -> int:
        """Return the layer whose buffers this one uses."""
        return layer if self.is_kept or self.storage.layer_rows else 0

    def cache(self, layer: int) -> LatentCache:
        return self.storage.cache(self.pages, self.owner(layer))

    def index_keys(self, layer: int, dtype: torch.dtype) -> torch.Tensor:
        return self.pages.buffer(("index", self.owner(layer)), self.storage.index_dim, dtype)

    def groups(self, layer: int) -> Groups | None:
        if not self.storage.rows(layer).group:
            return None
        return Groups(self.pages, *self.storage.group_tracks(self.pages, layer), self.past)


@dataclass(kw_only=True)
class Step(Plan):
    cache: Callable[[int], LatentCache]  # of a layer
    index_keys: Callable[[int, torch.dtype], torch.Tensor] | None = None  # the same for its indexer
    groups: Groups | None = None
    ranks: Ranks | None = None
    angles: Angles | None = None  # left by the first layer
    has_begun: bool = False

    @property
    def only_span(self) -> Span | None:
        """The span of every token, if one call of `mla_attention` takes them all."""
        if self.is_sparse or self.ranks is not None or len(self.absorbed) != 1:
            return None
        (span,) = self.absorbed
        return span if span.queries == slice(0, len(self.slots)) else None
