"""Norms and rotations along the last axes."""

import torch
from torch import Tensor

import latentops as lo
from latentops.torch_npu._checks import FLOATS, one_of, refuse, tensor
from latentops.torch_npu._operator import operator


def _rows(name: str, x: Tensor, gamma: Tensor) -> Tensor:
    """Return x with the axes that `gamma` covers joined into one."""
    axes = tensor("gamma", gamma).ndim
    if axes == 0 or tensor(name, x).shape[-axes:] != gamma.shape:
        refuse("gamma", f"the last axes of {name}, {list(tensor(name, x).shape)}", gamma)
    return x.flatten(-axes)


def _rstd(rows: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    """Return 1 / RMS in fp32, with an axis of 1 for each of `gamma`'s."""
    mean_square = rows.detach().float().square().mean(-1)
    return (mean_square + epsilon).rsqrt().view((*rows.shape[:-1], *[1] * gamma.ndim))


@operator(names={"x": "self"}, is_traced=True)
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Return (y, rstd): RMSNorm over the axes of `gamma`, and the factor that normalised them."""
    rows = _rows("self", self, gamma)
    y = lo.rms_norm(rows, gamma.flatten(), epsilon=epsilon)
    return y.view(self.shape), _rstd(rows, gamma, epsilon)


@operator(names={"x": "x1", "residual": "x2"}, is_traced=True)
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (y, rstd, x): `npu_rms_norm` of x = x1 + x2, and that sum."""
    rows = _rows("x1", x1, gamma)
    residual = tensor("x2", x2, x1.shape).flatten(-gamma.ndim)
    y, x = lo.add_rms_norm(rows, residual, gamma.flatten(), epsilon=epsilon)
    return y.view(x1.shape), _rstd(x, gamma, epsilon), x.view(x1.shape)


@operator(names={"x": "self", "cos": "r1", "sin": "r2"}, is_traced=True)
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """Rotate by the cosines `r1` and sines `r2`: "half" as "halves", and "interleave" as "pairs".

    With a matrix `rotate` [D, D], return self * r1 + (self @ rotate) * r2.
    """
    one_of("rotary_mode", rotary_mode, ("half", "interleave"))
    if rotate is None:
        return lo.rope(self, r1, r2, rope="halves" if rotary_mode == "half" else "pairs")
    x = tensor("self", self, dtypes=FLOATS).float()
    turned = x @ tensor("rotate", rotate, x.shape[-1:] * 2, FLOATS).float()
    for name, angles in (("r1", r1), ("r2", r2)):
        sizes = zip(tensor(name, angles, dtypes=FLOATS).shape[::-1], x.shape[::-1], strict=False)
        if angles.ndim > x.ndim or any(size not in (1, full) for size, full in sizes):
            refuse(name, f"a shape that broadcasts to {list(x.shape)}", list(angles.shape))
    return torch.addcmul(x * r1, turned, r2).to(self.dtype)


@operator(is_traced=True)
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return `latentops.rope(x, cos, sin, rope="pairs_to_halves")`."""
    return lo.rope(x, cos, sin, rope="pairs_to_halves")
