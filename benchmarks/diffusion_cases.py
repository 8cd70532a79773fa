"""Sigmoid, the norms and the convolution: ours and torch's, each checked against float64."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import latentops as lo
from turns import Run


@dataclass
class Case:
    """The fastest of `peers` counts. `group` names the figure that it is part of."""

    group: str
    shape: str
    ours: Run
    peers: dict[str, Run]
    copies: dict[str, Run] = field(default_factory=dict)


def checked(case: Case, exact: Tensor, tolerance: float) -> Case:
    for name, run in ({"ours": case.ours} | case.peers).items():
        got = torch.as_tensor(run()).double()
        error = float((got - exact).norm() / exact.norm())
        if not error <= (tolerance if name == "ours" else 4 * tolerance):
            raise SystemExit(f"{case.group}, {case.shape}: {name} has an error of {error:.2g}")
    return case


def compiled(function: Callable[[], Tensor]) -> Run:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def sigmoids() -> Iterator[Case]:
    for count in (60_000, 250_000, 1_000_000, 32_000_000):
        x, y = 4 * torch.randn(count), torch.empty(count)
        copies: dict[str, Run] = {
            "copy": partial(y.copy_, x),
            "memcpy": partial(np.copyto, y.numpy(), x.numpy()),
        }
        in_dram = count > 10**7
        case = Case(
            f"Sigmoid in {'DRAM' if in_dram else 'cache'}",
            f"{count:,}",
            partial(lo.sigmoid, x, out=y),
            {"eager": partial(torch.sigmoid, x, out=y)},
            copies if in_dram else {},
        )
        yield checked(case, x.double().sigmoid(), 1e-7)


def _layer_norm_gelu(rows: int, width: int, dtype: torch.dtype, mean: int = 0) -> Case:
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((rows, width), width, width))
    x += mean

    def plain(x: Tensor = x, weight: Tensor = weight, bias: Tensor = bias) -> Tensor:
        return functional.gelu(functional.layer_norm(x, [width], weight, bias))

    case = Case(
        f"LayerNorm + GELU, {_NAMES[dtype]}" + f", rows with a mean of {mean}" * (mean != 0),
        f"{rows:,} x {width:,}",
        partial(lo.layer_norm_gelu, x, weight, bias),
        {"eager": plain, "compiled": compiled(plain)},
    )
    return checked(case, plain(x.double(), weight.double(), bias.double()), _TOLERANCES[dtype])


def _group_norm_silu(side: int, channels: int, dtype: torch.dtype) -> Case:
    x, weight, bias = (
        torch.randn(shape).to(dtype) for shape in ((1, side, side, channels), channels, channels)
    )
    last = x.permute(0, 3, 1, 2)

    def plain(x: Tensor = last, weight: Tensor = weight, bias: Tensor = bias) -> Tensor:
        return functional.silu(functional.group_norm(x, 32, weight, bias), inplace=True).permute(
            0, 2, 3, 1
        )

    compiled = torch.compile(plain, dynamic=False)
    torch.compiler.reset()
    peers: dict[str, Run] = {
        f"{name}, {order}": partial(run, given)
        for name, run in (("eager", plain), ("compiled", compiled))
        for order, given in (("NHWC", last), ("NCHW", last.contiguous()))
    }
    case = Case(
        f"GroupNorm + SiLU, {_NAMES[dtype]}",
        f"{side} x {side} x {channels}",
        partial(lo.group_norm_silu, x, 32, weight, bias),
        peers,
    )
    return checked(case, plain(last.double(), weight.double(), bias.double()), _TOLERANCES[dtype])


_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16"}
_TOLERANCES = {torch.float32: 1e-6, torch.bfloat16: 3e-3}


def norms() -> Iterator[Case]:
    for dtype in _NAMES:
        for rows, width in ((78, 768), (4096, 320), (32768, 1024)):
            yield _layer_norm_gelu(rows, width, dtype)
        yield _group_norm_silu(64, 320, dtype)
    yield _layer_norm_gelu(4096, 320, torch.float32, mean=30)


def _convolution(
    group: str,
    side: int,
    inputs: int,
    outputs: int,
    dtype: torch.dtype = torch.float32,
    *,
    packs: bool = False,
) -> Case:
    x, bias = torch.randn(1, side, side, inputs).to(dtype), torch.randn(outputs).to(dtype)
    weight = (torch.randn(outputs, inputs, 3, 3) / (3 * inputs**0.5)).to(dtype)
    last, ones = x.permute(0, 3, 1, 2), [1, 1]
    # What torch.compile calls for frozen weights.
    mkldnn = torch.ops.mkldnn
    packed = mkldnn._reorder_convolution_weight(weight, ones, ones, ones, 1, last.shape)
    weight_last = weight.contiguous(memory_format=torch.channels_last)
    peers: dict[str, Run] = {
        "packed": lambda: mkldnn._convolution_pointwise(
            last, packed, bias, ones, ones, ones, 1, "none", [], ""
        ).permute(0, 2, 3, 1),
        "eager": lambda: functional.conv2d(last, weight_last, bias, padding=1).permute(0, 2, 3, 1),
    }
    ours = partial(lo.conv2d_3x3, x, lo.pack_conv2d_3x3(weight) if packs else weight, bias)
    exact = functional.conv2d(last.double(), weight.double(), bias.double(), padding=1)
    case = Case(group, f"{side} x {side}, {inputs} to {outputs}", ours, peers)
    return checked(case, exact.permute(0, 2, 3, 1), max(1e-4, _TOLERANCES[dtype]))


def convolutions() -> Iterator[Case]:
    for dtype, name in _NAMES.items():
        if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            continue  # There is no peer: oneDNN refuses it on this CPU.
        for side, channels in ((64, 320), (64, 512), (256, 128)):
            yield _convolution(f"Winograd, {name}", side, channels, channels, dtype, packs=True)
        # Stable Diffusion's UNet and ResNet-50, where the optimiser does not pack.
        for side, channels in ((32, 640), (16, 1280), (28, 128), (14, 256), (7, 512)):
            yield _convolution(f"Unpacked convolution, {name}", side, channels, channels, dtype)


def crossover() -> Iterator[Case]:
    """Few channels and small images, where the optimiser's rules come from. Nothing is packed."""
    few_channels = (64, 4, 320), (64, 16, 16), (64, 32, 32), (64, 320, 4), (256, 128, 3)
    small_images = (8, 64, 64), (16, 64, 64), (8, 320, 320), (8, 1280, 1280), (16, 1280, 1280)
    for side, inputs, outputs in (*few_channels, *small_images):
        group = f"{inputs:,} to {outputs:,} channels at {side} x {side}"
        yield _convolution(group, side, inputs, outputs)
