"""Spreads a context's pages over the ranks of a torch.distributed group.

Every rank makes the same calls with the same tensors. Each stores only its own tokens and attends
over those, and the ranks then merge their results by lse.
"""

import numpy as np
import torch
import torch.distributed as dist

from latentops._attention import merge_attention as merge_parts
from latentops._attention import mla_attention
from latentops._cache import Format, LatentCache, cache_write
from latentops._ops import RopeStyle
from latentops._pages import PagedBatch
from latentops._ranks import Ranks
from latentops._runs import runs_of, spans_of

__all__ = ["ShardedCache", "merge_attention"]


def _check_axes(caller: str, name: str, tensor: object, axes: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"[{caller}] {name}: expected a torch tensor, got {type(tensor).__name__}")
    if tensor.ndim != axes.count(",") + 1:
        raise ValueError(f"[{caller}] {name}: expected shape [{axes}], got {list(tensor.shape)}")


def merge_attention(
    out: torch.Tensor, lse: torch.Tensor, *, group: "dist.ProcessGroup | None" = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return (out, lse) over all ranks' keys, from each rank's `out` [T, H, D] and `lse` [T, H].

    A rank with no keys gives an lse of -inf, as the attention operators do, or of +inf.
    """
    ranks = Ranks("merge_attention", group)
    _check_axes("merge_attention", "out", out, "T, H, D")
    _check_axes("merge_attention", "lse", lse, "T, H")
    ranks.agree("out and lse", out.shape, out.dtype, lse.shape, lse.dtype)
    return ranks.merge(*merge_parts(out[None], lse[None]))  # The merge of one part checks it.


class ShardedCache:
    """One layer's latent cache for a batch, which grows as needed.

    Token j of each sequence lives on rank (j // page_size) % ranks.

    Args:
        latent_dim: Dv.
        rope_dim: Dk.
        format: As in `LatentCache.allocate`.
        page_size: Tokens in a page.
        group: The default group if left out.
    """

    def __init__(
        self,
        latent_dim: int = 512,
        rope_dim: int = 64,
        *,
        format: Format = "bf16",
        page_size: int = 64,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        LatentCache.allocate(0, page_size, latent_dim, rope_dim, format=format)
        self._rows = latent_dim, rope_dim, format
        self._ranks = Ranks("ShardedCache", group)
        self._pages = PagedBatch(page_size, self._ranks.rank, self._ranks.size)

    @property
    def length(self) -> int:
        """The tokens of each sequence, on all ranks together."""
        return self._pages.columns

    @property
    def local_length(self) -> int:
        """The tokens of each sequence that this rank holds."""
        return int(self._pages.lengths.max(initial=0))

    @property
    def nbytes(self) -> int:
        """The size of the pages in use on this rank."""
        return self._pages.used_bytes

    def write(
        self,
        kv: torch.Tensor,
        gamma: torch.Tensor | None,
        cos: torch.Tensor | None,
        sin: torch.Tensor | None,
        *,
        epsilon: float = 1e-5,
        rope: RopeStyle = "pairs_to_halves",
    ) -> None:
        """Append `kv` [B, S, Dv + Dk], as `cache_write` does. Nothing is sent.

        `cos` and `sin` are [B, S, Dk], or [S, Dk] for all sequences.
        """
        _check_axes("ShardedCache", "kv", kv, "B, S, Dv + Dk")
        pages, past = self._pages, self.length
        if not past:
            pages.restart(len(kv))
        if len(kv) != pages.batch:
            raise ValueError(f"[ShardedCache] kv: expected {pages.batch} sequences, got {len(kv)}")
        cos, sin = _per_token("cos", cos, kv), _per_token("sin", sin, kv)
        pages.append(np.ones(kv.shape[:2], bool))
        try:
            cache, slots = pages.cache(0, *self._rows), pages.flat_slots(past)
            cache_write(cache, kv.flatten(0, 1), gamma, cos, sin, slots, epsilon=epsilon, rope=rope)
        except BaseException:
            pages.truncate(past)
            raise

    def attend(
        self, q_latent: torch.Tensor, q_rope: torch.Tensor, *, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Attend causally from each sequence's last S tokens, as `mla_attention` does.

        `q_latent` is [B, S, H, Dv] and `q_rope` [B, S, H, Dk]. Every rank gets out [B, S, H, Dv]
        and lse [B, S, H].
        """
        _check_axes("ShardedCache", "q_latent", q_latent, "B, S, H, Dv")
        _check_axes("ShardedCache", "q_rope", q_rope, "B, S, H, Dk")
        pages, (batch, count) = self._pages, q_latent.shape[:2]
        queries = [(q.shape, q.dtype) for q in (q_latent, q_rope)]
        facts = self._rows, pages.real.shape, pages.page_size, queries, scale
        self._ranks.agree("the cache's sizes and the queries' shapes", facts)
        for name, q in (("q_latent", q_latent), ("q_rope", q_rope)):
            if q.shape[:2] != (pages.batch, count) or not 0 < count <= self.length:
                raise ValueError(
                    f"[ShardedCache] {name}: expected {pages.batch} sequences of 1 to"
                    f" {self.length} queries, as many in both parts, got shape {list(q.shape)}"
                )
        q_latent, q_rope, cache = (
            q_latent.flatten(0, 1),
            q_rope.flatten(0, 1),
            pages.cache(0, *self._rows),
        )
        parts = [
            mla_attention(
                q_latent[span.queries], q_rope[span.queries], cache, scale=scale, **span.sequences
            )
            for span in spans_of(pages, runs_of(pages, count), batch * count)
        ]
        out, lse = self._ranks.merge(*(torch.cat(each) for each in zip(*parts, strict=True)))
        return out.unflatten(0, (batch, count)), lse.unflatten(0, (batch, count))


def _per_token(name: str, table: torch.Tensor | None, kv: torch.Tensor) -> torch.Tensor | None:
    if not isinstance(table, torch.Tensor):
        return table
    batch, count = kv.shape[:2]
    if table.shape[:-1] not in ((count,), (1, count), (batch, count)):
        raise ValueError(
            f"[ShardedCache] {name}: expected shape [{batch}, {count}, Dk] or [{count}, Dk],"
            f" got {list(table.shape)}"
        )
    return table.expand(batch, count, -1).flatten(0, 1)
