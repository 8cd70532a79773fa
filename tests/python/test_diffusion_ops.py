"""The norms and the convolution at Stable Diffusion's sizes, their gradients and their errors."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck
from torch.nn import functional

import latentops as lo


def sample(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.manual_seed(sum(shape)))


def relative_error(got, exact):
    return float((got.double() - exact).norm() / exact.norm())


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lo.silu, [(3, 5)]),
        (lo.gelu, [(3, 5)]),
        (partial(lo.gelu, approximate="tanh"), [(3, 5)]),
        (lo.layer_norm, [(2, 3, 5)]),
        (lo.layer_norm_gelu, [(3, 5), (5,), (5,)]),
        (partial(lo.layer_norm_gelu, approximate="tanh"), [(3, 5), (5,)]),
        (lambda x, *rest: lo.group_norm(x, 3, *rest), [(2, 2, 3, 6), (6,), (6,)]),
        (lambda x, *rest: lo.group_norm_silu(x, 2, *rest), [(2, 2, 3, 6), (6,), (6,)]),
        (lo.add_rms_norm, [(3, 5), (3, 5), (5,)]),
    ],
)
def test_gradcheck(function, shapes):
    assert gradcheck(function, [(sample(*s) + i).requires_grad_() for i, s in enumerate(shapes)])


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-3)])
def test_a_wide_convolution_is_accurate(isa, dtype, bound):
    x, weight = (sample(1, 9, 10, 1280) + 1).to(dtype), sample(70, 1280, 3, 3).to(dtype)
    exact = functional.conv2d(x.double().permute(0, 3, 1, 2), weight.double(), padding=1)
    got = lo.conv2d_3x3(x, lo.pack_conv2d_3x3(weight))
    assert relative_error(got, exact.permute(0, 2, 3, 1)) < bound
    # fp32 weights keep to Winograd's form on a matrix unit too.
    assert torch.equal(got, lo.conv2d_3x3(x, weight.float()))


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-3)])
@pytest.mark.parametrize("side", [4, 8, 10])
def test_a_convolution_is_accurate_in_each_form_with_either_layout(isa, dtype, bound, side):
    x, weight = (sample(1, side, side, 1280) + 1).to(dtype), sample(40, 1280, 3, 3).to(dtype)
    exact = functional.conv2d(x.double().permute(0, 3, 1, 2), weight.double(), padding=1)
    got = lo.conv2d_3x3(x, weight)
    assert relative_error(got, exact.permute(0, 2, 3, 1)) < bound
    assert torch.equal(got, lo.conv2d_3x3(x, weight.contiguous(memory_format=torch.channels_last)))


NONLINEARITIES = {
    "none": lambda sums: sums,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


@pytest.mark.parametrize("name", NONLINEARITIES)
def test_a_convolution_adds_a_residual_of_any_layout_before_its_nonlinearity(isa, name):
    x, weight, bias = sample(2, 40, 7, 9), sample(37, 40, 3, 3) / 20, sample(37)
    operands = x.float().permute(0, 2, 3, 1), weight.float(), bias.float()
    image = sample(2, 37, 7, 9)
    layouts = image.contiguous(memory_format=torch.channels_last), image, sample(2, 37, 1, 1)
    for residual in layouts:
        exact = NONLINEARITIES[name](functional.conv2d(x, weight, bias, padding=1) + residual)
        given = residual.float().expand_as(image).permute(0, 2, 3, 1)
        got = lo.conv2d_3x3(*operands, residual=given, nonlinearity=name)
        assert relative_error(got, exact.permute(0, 2, 3, 1)) < 1e-5


@pytest.mark.parametrize("name", NONLINEARITIES)
def test_a_convolution_keeps_nan_through_its_nonlinearity(isa, name):
    residual = torch.zeros(1, 4, 4, 2)
    residual[0, 1, 2, 1] = torch.nan
    x, weight = torch.ones(1, 4, 4, 3), torch.ones(2, 3, 3, 3)
    got = lo.conv2d_3x3(x, weight, residual=residual, nonlinearity=name)
    assert torch.equal(got.isnan(), residual.isnan())


def test_a_large_group_is_accurate(isa):
    x = (sample(1, 256, 256, 16) + 100).float()
    exact = functional.silu(functional.group_norm(x.double().permute(0, 3, 1, 2), 4))
    assert relative_error(lo.group_norm_silu(x, 4), exact.permute(0, 2, 3, 1)) < 1e-6


@pytest.mark.parametrize("width", [40, 64, 80, 160, 512])
def test_attention_over_a_prompt(isa, width):
    q, k, v = (
        sample(2, 100, 2, width),
        sample(2, 77, 2, width),
        sample(77, 2, 2, width).transpose(0, 1),
    )
    exact = functional.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)))
    got = lo.attention(q.float(), k.float(), v.float())
    assert relative_error(got, exact.transpose(1, 2)) < 1e-5


def test_the_convolution_refuses_a_backward_pass():
    out = lo.conv2d_3x3(torch.ones(1, 2, 2, 1, requires_grad=True), torch.ones(1, 1, 3, 3))
    with pytest.raises(RuntimeError, match=r"\[conv2d_3x3\] has no backward pass"):
        out.sum().backward()


ones = partial(np.ones, dtype=np.float32)
X, TAPS = ones((1, 4, 4, 6)), ones((2, 6, 3, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lo.group_norm_silu(X, 4), "groups: expected a number that divides the 6 channels"),
        (lambda: lo.group_norm(X, 0), "groups: expected"),
        (lambda: lo.group_norm(ones(6), 2), r"x: expected shape \[B, ..., C\]"),
        (lambda: lo.layer_norm_gelu(X, ones(4)), r"weight: expected shape \[6\]"),
        (lambda: lo.layer_norm(X, None, ones(4)), r"bias: expected shape \[6\]"),
        (lambda: lo.layer_norm(X, epsilon=-1), "epsilon: expected"),
        (lambda: lo.gelu(X, approximate="erf"), "approximate: expected"),
        (lambda: lo.add_rms_norm(X, X[0], ones(6)), "residual: expected shape"),
        (lambda: lo.conv2d_3x3(X, ones((2, 6, 5, 5))), r"weight: expected shape \[Cout, Cin, 3, 3"),
        (lambda: lo.pack_conv2d_3x3(ones((2, 6, 1, 1))), "weight: expected shape"),
        (lambda: lo.conv2d_3x3(X, lo.pack_conv2d_3x3(TAPS[:, :5])), "weight: expected the 6 input"),
        (lambda: lo.conv2d_3x3(X, ones((2, 7, 36))), "weight: expected"),
        (lambda: lo.conv2d_3x3(X, TAPS, ones(6)), r"bias: expected shape \[2\]"),
        (lambda: lo.conv2d_3x3(X, TAPS, padding=2), "padding: expected 0 or 1"),
        (lambda: lo.conv2d_3x3(X, TAPS, residual=X), r"residual: expected shape \[1, 4, 4, 2\]"),
        (lambda: lo.conv2d_3x3(X, TAPS, nonlinearity="tanh"), "nonlinearity: expected"),
        (lambda: lo.conv2d_3x3(X[:, :1], TAPS, padding=0), "x: expected a height"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
