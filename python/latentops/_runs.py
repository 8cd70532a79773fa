"""Says which rows of a PagedBatch its newest tokens see, in the terms that the operators take."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from latentops._block_table import BlockTable
from latentops._pages import PagedBatch


class Run(NamedTuple):
    """Neighbouring queries of one sequence, numbered through the batch.

    The last sees the sequence's first `visible` rows. In a causal run each query has a row, and
    sees one more than the query before. In any other they all see the same.
    """

    sequence: int
    start: int
    stop: int
    visible: int
    causal: bool

    @property
    def queries(self) -> int:
        return self.stop - self.start

    @property
    def pairs(self) -> int:
        """How many scores the run has."""
        return self.queries * self.visible - self.causal * self.queries * (self.queries - 1) // 2

    def split(self, counts: Iterable[int]) -> Iterator["Run"]:
        """Cut after each of those counts of queries."""
        cuts = [self.start + count for count in counts if 0 < count < self.queries]
        for start, stop in pairwise([self.start, *cuts, self.stop]):
            visible = self.visible - self.causal * (self.stop - stop)
            yield Run(self.sequence, start, stop, visible, self.causal)

    def split_at_rows(self, rows: Iterable[int]) -> Iterator["Run"]:
        """Cut before each query whose own row is among those."""
        return self.split(row - self.visible + self.queries for row in rows if self.causal)


def runs_of(pages: PagedBatch, columns: int) -> list[Run]:
    """Cover the tokens of the last `columns` columns."""
    has_rows = pages.has_row(pages.columns - columns)
    runs = []
    for sequence, length in enumerate(pages.lengths.tolist()):
        first, has_row = sequence * columns, has_rows[sequence]
        if columns == 1:  # A lone query sees every row, so it counts as causal.
            runs.append(Run(sequence, first, first + 1, length, True))
            continue
        visible = length - int(has_row.sum())
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(has_row)) + 1).tolist(), columns]):
            causal = bool(has_row[start])
            visible += causal * (stop - start)
            runs.append(Run(sequence, first + start, first + stop, visible, causal))
    return runs


class Span(NamedTuple):
    """Neighbouring queries that one call of `mla_attention` or `lightning_indexer` can take."""

    queries: slice
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    query_lens: torch.Tensor
    causal: bool

    @property
    def sequences(self) -> dict[str, Any]:
        """The keywords of that call."""
        return dict(zip(self._fields[1:], self[1:], strict=True))


def _continues(group: list[Run], run: Run, most_queries: int) -> bool:
    is_next = group[-1].stop == run.start and group[-1].causal == run.causal
    return is_next and run.stop - group[0].start <= most_queries


def spans_of(pages: BlockTable, runs: Iterable[Run], most_queries: int) -> list[Span]:
    groups: list[list[Run]] = []
    for whole in runs:
        for run in whole.split(range(most_queries, whole.queries, most_queries)):
            if groups and _continues(groups[-1], run, most_queries):
                groups[-1].append(run)
            else:
                groups.append([run])
    return [
        Span(
            slice(group[0].start, group[-1].stop),
            torch.from_numpy(pages.table[[run.sequence for run in group]]),
            torch.from_numpy(np.array([run.visible for run in group])),
            torch.from_numpy(np.array([run.queries for run in group])),
            group[0].causal,
        )
        for group in groups
    ]
