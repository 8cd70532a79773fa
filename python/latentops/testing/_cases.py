"""The sizes and values that an operator is tried on."""

import numpy as np

from latentops._reference import Array
from latentops._results import numpy_type

# Rows and width: nothing, one, around the vectors' lengths, and enough for several threads.
SIZES = ((0, 8), (3, 0), (1, 1), (2, 7), (5, 16), (3, 33), (4, 127), (203, 520))


class Case:
    """What to make a call's arguments from. Its values are the same in every run."""

    def __init__(self, dtype: str, rows: int, width: int) -> None:
        self.dtype, self.rows, self.width = dtype, rows, width
        self.random = np.random.default_rng([rows, width])

    def normal(self, *shape: int, dtype: str | None = None) -> Array:
        """Return standard normal values, of this case's type unless another is named."""
        return np.asarray(self.random.standard_normal(shape)).astype(
            numpy_type(dtype or self.dtype)
        )

    def __str__(self) -> str:
        return f"{self.dtype}, {self.rows} rows of {self.width}"
