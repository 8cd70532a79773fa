"""MindSpore's tensors as NumPy arrays. `asnumpy` would copy a strided view."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from latentops import _results
from latentops.mindspore import _eager
from latentops.mindspore._call import Array, Spec


def array_at(address: int, spec: Spec, strides: Sequence[int] | None = None) -> Array:
    """The array does not keep its memory alive. Strides are in elements, and dense if left out."""
    dtype = np.dtype(_results.numpy_type(_results.short_name(spec.dtype)))
    if 0 in spec.shape:
        return np.empty(spec.shape, dtype)
    interface = {
        "data": (address, False),
        "shape": tuple(spec.shape),
        "strides": strides and tuple(each * dtype.itemsize for each in strides),
        "typestr": f"u{dtype.itemsize}",
        "version": 3,
    }
    array: Array = np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)
    return array


def spec_of(tensor: Any) -> Spec:
    return Spec(tensor.shape, _eager.type_name(tensor.dtype))


def array_of(tensor: Any) -> Array:
    if tensor.has_init:
        tensor.init_data()
    return array_at(tensor.data_ptr(), spec_of(tensor), tensor.stride())
