"""What a model and its cache must agree on: each layer's rows, and where they are kept.

Pickles name these classes and their fields; see docs/compatibility.md.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from latentops._cache import Format, LatentCache
from latentops._pages import PagedBatch
from latentops._tracks import Entries, OpenGroup, TrackedBatch, Window
from latentops.transformers._families import Family

# A row of the compressor's inputs is up to 8 KiB, and beams copy their last page of them.
_MOST_OPEN_GROUP_PAGE = 16
# DeepSeek V4 keeps only its compressed entries in four bits.
_WINDOW_FORMATS: dict[str, Format] = {"nvfp4": "mxfp8", "nvfp4_planar": "mxfp8_planar"}


class LayerRows(NamedTuple):
    latent_dim: int
    rope_dim: int
    source: int  # the layer that writes them: itself, unless it shares an earlier one's
    window: int = 0  # 0 if it keeps them all
    group: int = 0  # how many tokens it pools into an entry; 0 if it has no entries
    overlaps: bool = False  # An entry pools the previous group too.


def rows_of(attentions: list[Any], family: Family) -> dict[int, LayerRows]:
    """Describe the attention modules of a decoder, by their layers' numbers."""
    rows = {}
    last_stored: dict[bool, int] = {}  # Layers that rotate share one cache, and the rest another.
    for each in attentions:
        layer, window = each.layer_idx, getattr(each, "sliding_window", None) or 0
        if family.is_v4:
            pool = each.compressor
            groups = () if pool is None else (pool.compress_rate, bool(pool.overlap_groups))
            rows[layer] = LayerRows(each.head_dim, 0, layer, window, *groups)
            continue
        source = layer
        if family.shares_caches and each.store_full_length_kv:
            last_stored[each.use_rope] = layer
        elif family.shares_caches and each.is_kv_shared_layer:
            source = last_stored[each.use_rope]
        group = each.config.index_kpool if family.pools_index_keys else 0
        rows[layer] = LayerRows(each.kv_lora_rank, each.qk_rope_head_dim, source, window, group)
    return rows


@dataclass(frozen=True)
class Storage:
    layers: int
    latent_dim: int
    rope_dim: int
    index_dim: int
    format: Format
    page_size: int
    rank: int
    ranks: int
    # Empty if every layer has its own row of those widths for every token. None is a layer of
    # linear attention, whose state transformers keeps.
    layer_rows: tuple[LayerRows | None, ...] = ()

    def rows(self, layer: int) -> LayerRows:
        if not self.layer_rows:
            return LayerRows(self.latent_dim, self.rope_dim, layer)
        return cast(LayerRows, self.layer_rows[layer])

    def is_linear(self, layer: int) -> bool:
        return bool(self.layer_rows) and self.layer_rows[layer] is None

    def new_pages(self) -> PagedBatch:
        tracks: dict[Hashable, PagedBatch] = {}
        for rows in filter(None, self.layer_rows):
            if rows.window:
                tracks["window", rows.window] = Window(self.page_size, rows.window)
            if rows.group:
                tracks["entries", rows.group] = Entries(self.page_size, rows.group)
                small = min(self.page_size, _MOST_OPEN_GROUP_PAGE)
                tracks["open", rows.group, rows.overlaps] = OpenGroup(
                    small, rows.group, rows.overlaps
                )
        if tracks:
            return TrackedBatch(self.page_size, tracks)
        return PagedBatch(self.page_size, self.rank, self.ranks)

    def pages_of(self, pages: Any, layer: int) -> Any:
        """Return the track that has a layer's row for each token."""
        window = self.rows(layer).window
        return pages.tracks["window", window] if window else pages

    def group_tracks(self, pages: Any, layer: int) -> tuple[Entries, OpenGroup]:
        rows = self.rows(layer)
        return pages.tracks["entries", rows.group], pages.tracks["open", rows.group, rows.overlaps]

    def format_of(self, rows: LayerRows) -> Format:
        return _WINDOW_FORMATS.get(self.format, self.format) if rows.window else self.format

    def cache(self, pages: PagedBatch, layer: int) -> LatentCache:
        if not self.layer_rows:
            return pages.cache(layer, self.latent_dim, self.rope_dim, self.format)
        rows = self.rows(layer)
        track: PagedBatch = self.pages_of(pages, layer)
        return track.cache(rows.source, rows.latent_dim, rows.rope_dim, self.format_of(rows))
