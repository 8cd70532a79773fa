"""The sizes and values that an operator is tried on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from latentops._reference import Array
from latentops._results import numpy_type

# Rows and width: nothing, one, around the vectors' lengths, and enough for several threads.
SIZES = ((0, 8), (3, 0), (1, 1), (2, 7), (5, 16), (3, 33), (4, 127), (203, 520))


@dataclass
class Case:
    """What to make a call's arguments from. Its values are the same in every run."""

    dtype: str
    rows: int
    width: int
    rank: int = 2  # of `shape`
    repeats: bool = False  # whether `normal` broadcasts along the first of several axes

    def __post_init__(self) -> None:
        self.random = np.random.default_rng([self.rows, self.width])

    @property
    def shape(self) -> tuple[int, ...]:
        return (2, self.rows, self.width)[3 - self.rank :]

    def normal(self, *shape: int, dtype: str | None = None) -> Array:
        """Return standard normal values, of this case's type unless another is named."""
        values = np.asarray(self.random.standard_normal(shape)).astype(
            numpy_type(dtype or self.dtype)
        )
        return np.broadcast_to(values[:1], shape) if self.repeats and len(shape) > 1 else values

    def __str__(self) -> str:
        notes = ", repeated" * self.repeats + f", rank {self.rank}" * (self.rank != 2)
        return f"{self.dtype}, {self.rows} rows of {self.width}{notes}"


def cases_of(dtype: str, sizes: Sequence[tuple[int, int]], varies_rank: bool) -> Iterator[Case]:
    yield from (Case(dtype, *size) for size in sizes)
    for size in [size for size in sizes if min(size) > 1][:1]:
        yield Case(dtype, *size, repeats=True)
        yield from (Case(dtype, *size, rank) for rank in (1, 3) if varies_rank)
