"""kv_b_proj, which attention folds into its other products instead of calling it."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import nn

import latentops as lo
from latentops.torch._eager import aligned
from latentops.transformers._checks import refuse
from latentops.transformers._modules import bare_weight, is_ours_faster, stock_class
from latentops.transformers._tensor import SplitKvB

# A module that rounds its input to 8 bits is about 1% from linear.
_MOST_NONLINEARITY = 0.1


def halves_of(weight: Any) -> tuple[Any, Any]:
    """Return the weights that hold the key projections and the value projections."""
    return (weight.keys, weight.values) if isinstance(weight, SplitKvB) else (weight, weight)


class KvB(NamedTuple):
    weight: Any  # [H * (nope + value), Dv]: each head's key projection, then its value's
    heads: int
    nope: int

    def absorb(self, q_nope: torch.Tensor) -> torch.Tensor:
        """[T, H, nope] becomes [T, H, Dv]."""
        is_split = isinstance(self.weight, SplitKvB)
        return lo.head_linear(q_nope, halves_of(self.weight)[0], transposed=not is_split)

    def values_of(self, latents: torch.Tensor) -> torch.Tensor:
        """[T, H, Dv] becomes [T, H, value]."""
        first_row = 0 if isinstance(self.weight, SplitKvB) else self.nope
        return lo.head_linear(latents, halves_of(self.weight)[1], first_row=first_row)

    def expand(self, latents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """[T, Dv] becomes the keys [T, H, nope] and the values [T, H, value]."""
        weight = self.weight
        if isinstance(weight, SplitKvB):
            return weight.expand(latents)
        is_torchs = getattr(weight, "dtype", None) == latents.dtype and not is_ours_faster(latents)
        both = latents @ weight.T if is_torchs else lo.linear(latents, weight)
        both = both.unflatten(1, (self.heads, -1))
        return both[..., : self.nope], both[..., self.nope :]

    def last_value_rows(self) -> torch.Tensor:
        """Return each head's last row, [H, Dv]. Multiplying it by 1 reads it from any format."""
        values = halves_of(self.weight)[1]
        rows = values.shape[-2] // (self.heads if len(values.shape) == 2 else 1)
        ones = torch.ones(self.heads, 1, dtype=torch.float32, device="cpu")
        return lo.head_linear(ones, values, first_row=rows - 1, transposed=True)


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
