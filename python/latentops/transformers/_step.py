"""What one call of a patched model hands to its layers."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from latentops._cache import LatentCache
from latentops._models.plan import Plan
from latentops._ranks import Ranks
from latentops._runs import Span


@dataclass(kw_only=True)
class Step(Plan):
    cache: Callable[[int], LatentCache]  # of a layer
    index_keys: Callable[[int, torch.dtype], torch.Tensor] | None = None  # the same for its indexer
    ranks: Ranks | None = None
    angles: tuple[torch.Tensor, torch.Tensor] | None = None  # Left by the first layer: cos and sin.

    @property
    def only_span(self) -> Span | None:
        """The span of every token, if one call of `mla_attention` takes them all."""
        if self.is_sparse or self.ranks is not None or len(self.absorbed) != 1:
            return None
        (span,) = self.absorbed
        return span if span.queries == slice(0, len(self.slots)) else None
