"""Finds the matrix of a kv_b_proj that has an adapter, or another library's quantised weight."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import nn

import latentops as lo
from latentops.torch._eager import aligned
from latentops.transformers._checks import refuse
from latentops.transformers._modules import bare_weight, stock_class

# A module that rounds its input to 8 bits is about 1% from linear.
_MOST_NONLINEARITY = 0.1


class _Measured(NamedTuple):
    response: torch.Tensor  # to the probe
    weight: torch.Tensor


_measured: weakref.WeakKeyDictionary[nn.Module, _Measured] = weakref.WeakKeyDictionary()


def weight_of(module: Any, width: int, dtype: torch.dtype) -> Any:
    """Return the matrix that a module multiplies by.

    With an adapter, or another library's quantised weight, that is its response to the identity.
    One random probe at each call shows whether the module has changed since.
    """
    if (weight := bare_weight(module)) is not None:
        return weight
    if stock_class(module) is nn.Linear and type(module.weight) is nn.Parameter:
        return aligned(module.weight.contiguous())
    random = torch.Generator().manual_seed(0)
    probe = torch.randn(1, 1, width, generator=random, dtype=torch.float32, device="cpu").to(dtype)
    response = module(probe)
    known = _measured.get(module)
    if known is None or not torch.equal(known.response, response):
        weight = module(torch.eye(width, dtype=dtype, device="cpu")[None])[0].T.contiguous()
        error = (lo.linear(probe.float(), weight) - response).norm() / response.float().norm()
        has_bias = bool(module(torch.zeros_like(probe)).any())
        if has_bias or error > _MOST_NONLINEARITY:
            fault = "has a bias" if has_bias else f"is {error:.0%} from one"
            got = f"a {type(module).__name__} that {fault}"
            refuse("kv_b_proj", "a linear map, with no bias or dropout", got, TypeError)
        known = _measured[module] = _Measured(response, weight)
    return known.weight
