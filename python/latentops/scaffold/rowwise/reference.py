from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def reference(x: Array, alpha: float = 1.0) -> Any:
    weights = np.exp(alpha * x - np.max(alpha * x, -1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(-1, keepdims=True)
