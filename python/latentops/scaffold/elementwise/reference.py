from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def reference(gate: Array, up: Array, alpha: float = 1.0) -> Any:
    return np.tanh(alpha * gate) * up
