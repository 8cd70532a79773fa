"""Numbers that Python holds: their checks, and their way into a tensor of any kind."""

import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentops import _results


def integer(op: str, name: str, value: Any, least: int = 0, most: int | None = None) -> int:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if is_integer and value >= least and (most is None or value <= most):
        return int(value)
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
    error = ValueError if is_integer else TypeError
    raise error(f"[{op}] {name}: expected an integer {bounds}, got {value!r}")


def integers(op: str, name: str, values: Any) -> NDArray[np.int64]:
    """Take nested lists, or an array or tensor on the CPU."""
    problem = f"[{op}] {name}: expected integers, in a list or an array on the CPU, got"
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{problem} a {type(values).__name__} that NumPy cannot read") from error
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{problem} a {type(values).__name__} of {array.dtype}")
    return array.astype(np.int64)


def integer_list(op: str, name: str, values: Any) -> list[int]:
    array = integers(op, name, values)
    if array.ndim != 1:
        got = f"shape {list(array.shape)}" if array.ndim else "a single one"
        raise ValueError(f"[{op}] {name}: expected a list of integers, got {got}")
    listed: list[int] = array.tolist()
    return listed


def tensor_like(like: Any, values: NDArray[Any], dtype: str) -> Any:
    """Return the values in torch or CuPy and on its device, as `like` is, or else in NumPy."""
    if torch := _results.torch_for(like):
        wanted = getattr(torch, _results.long_name(dtype))
        return torch.from_numpy(values).to(wanted).to(like.device)
    values = values.astype(_results.numpy_type(dtype))
    if cupy := _results.cupy_for(like):
        with like.device:
            return cupy.asarray(values)
    return values
