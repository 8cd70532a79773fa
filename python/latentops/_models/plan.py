"""Plans one call of the model, for all of its layers.

Attention has two forms. The *absorbed* one folds kv_b_proj into the queries and results, and reads
the cache as it is. The *expanded* one makes each head's keys and values from the latents, which
costs a product for each row but makes each score about a third as dear.
"""

import math
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from latentops._pages import BlockTable
from latentops._runs import Run, Span, spans_of

# The most values of expanded keys and values, or of absorbed queries, that exist at once.
SCRATCH_VALUES = 1 << 23


class Sizes(NamedTuple):
    heads: int
    latent: int
    nope: int  # the part of a head's key that is not rotated
    rope: int
    value: int
    top_k: int | None

    @property
    def most_rows(self) -> int:
        return max(1, SCRATCH_VALUES // (self.heads * (self.nope + self.rope + self.value)))

    @property
    def most_queries(self) -> int:
        return max(1, SCRATCH_VALUES // (self.heads * self.latent))


class Visit(NamedTuple):
    """Some queries attend over some of a block's rows."""

    queries: slice
    rows: slice
    causal: bool
    is_first: bool  # Otherwise the queries have a result from earlier blocks.


class Block(NamedTuple):
    """Rows that are expanded together, of one sequence or several."""

    slots: torch.Tensor
    visits: list[Visit]


@dataclass
class Plan:
    slots: torch.Tensor
    expanded: list[Block]
    absorbed: list[Span]
    is_sparse: bool  # Whether the absorbed queries see only what the indexer selects.
    # Each span's selected slots. A layer without an indexer uses what the last one left.
    selected: dict[int, torch.Tensor] = field(default_factory=dict)


def choose_forms(
    pages: BlockTable, runs: list[Run], sizes: Sizes
) -> tuple[list[Block], list[Span], bool]:
    """Share the runs among the forms. Also say whether the absorbed ones are sparse."""
    top_k = math.inf if sizes.top_k is None else sizes.top_k
    if sizes.top_k is not None:  # A query that sees no more than top_k rows selects them all.
        runs = [piece for run in runs for piece in run.split_at_rows([sizes.top_k])]
    # Each sequence has its own choice, since a server's batch mixes prompts with decode steps.
    to_expand: list[Run] = []
    for _, own in groupby(runs, lambda run: run.sequence):
        dense = [run for run in own if run.visible <= top_k]
        rows = dense[-1].visible if dense else 0
        queries, pairs = sum(run.queries for run in dense), sum(run.pairs for run in dense)
        if queries > len(dense) and _expanding_is_cheaper(rows, queries, pairs, sizes):
            to_expand += dense
    taken = set(to_expand)
    to_absorb = [run for run in runs if run not in taken]
    return (
        _blocks_of(pages, to_expand, sizes.most_rows) if to_expand else [],
        spans_of(pages, to_absorb, sizes.most_queries),
        any(run.visible > top_k for run in to_absorb),
    )


def choose_window_forms(
    pages: BlockTable, runs: list[Run], sizes: Sizes, window: int
) -> tuple[list[Block], list[Span], bool]:
    """The same for causal runs with a sliding window.

    A block holds the whole windows of its queries, so it expands again the rows before the first
    one's own. It is four times the usual size, which keeps those a small part of it.
    """
    blocks, to_absorb = [], []
    most_queries = 4 * sizes.most_rows - window + 1
    for whole in runs:
        if most_queries < 2:
            to_absorb.append(whole)
            continue
        for run in whole.split(range(most_queries, whole.queries, most_queries)):
            rows = np.arange(max(0, run.visible - run.queries - window + 1), run.visible)
            pairs = min(run.pairs, run.queries * window)
            if run.queries > 1 and _expanding_is_cheaper(len(rows), run.queries, pairs, sizes):
                visit = Visit(slice(run.start, run.stop), slice(None), causal=True, is_first=True)
                blocks.append(Block(torch.from_numpy(pages.slots_of(run.sequence, rows)), [visit]))
            else:
                to_absorb.append(run)
    return blocks, spans_of(pages, to_absorb, sizes.most_queries), False


def _rows_seen(runs: list[Run]) -> dict[int, int]:
    return {run.sequence: run.visible for run in runs}  # A sequence's last run sees the most.


def _expanding_is_cheaper(rows: int, queries: int, pairs: int, sizes: Sizes) -> bool:
    """Compare one head's multiply-adds."""
    projection = sizes.latent * (sizes.nope + sizes.value)
    expanded = rows * projection + pairs * (sizes.nope + sizes.rope + sizes.value)
    return expanded < queries * projection + pairs * (2 * sizes.latent + sizes.rope)


def _blocks_of(pages: BlockTable, runs: list[Run], size: int) -> list[Block]:
    """Lay the sequences' rows end to end, and cut them into blocks."""
    seen = _rows_seen(runs)
    starts = dict(zip(seen, np.cumsum([0, *seen.values()]).tolist(), strict=False))
    slots = np.concatenate([pages.slots_of(each, np.arange(rows)) for each, rows in seen.items()])
    blocks = [Block(torch.from_numpy(slots[i : i + size]), []) for i in range(0, len(slots), size)]
    for whole in (run for run in runs if run.visible):
        start = starts[whole.sequence]
        # Each piece's own rows lie in its last block, and it sees all of the earlier ones.
        for run in whole.split_at_rows(range(-start % size, whole.visible, size)):
            stop = start + run.visible
            for edge in range(start - start % size, stop, size):
                rows = slice(max(start - edge, 0), min(stop - edge, size))
                causal = run.causal and stop <= edge + size
                visit = Visit(slice(run.start, run.stop), rows, causal, is_first=edge <= start)
                blocks[edge // size].visits.append(visit)
    return blocks
