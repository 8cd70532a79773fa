"""The optimiser leaves to torch, or in fp32, the steps whose rounding would matter."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from graph_models import assert_same, block_inputs, check, operators_run, reasons

pytestmark = pytest.mark.usefixtures("seeded_inference")


def mask_with_a_hole():
    mask = torch.ones(1, 64, 32, 32)
    mask[..., 9:22, 9:22] = 0
    return mask


def coverage(mask):
    return functional.conv2d(mask, torch.ones(1, 64, 3, 3), padding=1)


def through_a_write(y):
    buffer = torch.zeros(2, 32, 32)
    row = buffer[1]
    buffer[1:].copy_(y[0])
    return row > 0


MAGNIFYING = {
    "eq": lambda y: torch.where(y == 0, 1.0, 2.0),
    "gt": lambda y: functional.max_pool2d(y.relu() * 2, 2).flatten() > 0,
    "le": lambda y: y.le_(0),
    "ceil": torch.ceil,
    "sign": lambda y: functional.conv2d(y, torch.ones(1, 1, 1, 1)).sign(),
    "remainder": lambda y: y % 64,
    "to": lambda y: y.int(),
    "any": lambda y: y.any(1),
    "argmin": lambda y: y.flatten().argmin(),
    "topk": lambda y: y.flatten().topk(5).indices,
    "reciprocal": lambda y: 9 / (y + 1e-8),
    "div": lambda y: functional.normalize(y, dim=1),
    "log": lambda y: y.clamp(min=1e-9).log(),
    "pow": lambda y: y.abs() ** 0.1,
    "mul": lambda y: (y * 1e6).clamp(0, 1),
    "cond": lambda y: torch.cond(torch.ones(()) > 0, torch.sign, torch.ceil, (y,)),
}


TEMPERATURE = nn.Parameter(torch.tensor(1e-4))
MORE_SPELLINGS = [
    ("gt", through_a_write),
    ("mul", lambda y: (y * 200 * 200).clamp(0, 1)),
    ("add", lambda y: torch.add(torch.zeros_like(y), y, alpha=1e4).clamp(0, 1)),
    ("reciprocal", lambda y: 1 / (y.relu() + 0.004)),
    ("multiply", lambda y: torch.multiply(y, 1e4).clamp(0, 1)),
    ("mul", lambda y: (torch.tensor(1e4) * y).clamp(0, 1)),
    ("div", lambda y: (y / TEMPERATURE).tanh()),
    ("arcsin", lambda y: torch.arcsin(1 - y / 576)),
    ("log1p", lambda y: torch.log1p(y + 1e-3 - 1)),
    ("special_entr", torch.special.entr),
    ("rms_norm", lambda y: functional.rms_norm(y.permute(0, 2, 3, 1), (1,))),
    ("mean", lambda y: y * (y.pow(2).mean(1, True) + 1e-6).rsqrt()),
    ("div", lambda y: y / (y.abs().mean(1, True) + 1e-6)),
]


@pytest.mark.parametrize(("step", "later"), [*MAGNIFYING.items(), *MORE_SPELLINGS])
def test_a_convolution_whose_rounding_is_magnified_stays_torchs(step, later):
    report = check(lambda x: later(coverage(x)), mask_with_a_hole(), tolerance=0, force=True)
    assert f"a later {step} would magnify" in reasons(report, "conv2d_3x3")


@pytest.mark.parametrize(
    "later",
    [
        lambda y: y / 3 * 255,
        lambda y: y / (1 + torch.exp(-y)),
        lambda y: (y - y.mean(1, True)) / (y.var(1, keepdim=True) + 1e-5).sqrt(),
        lambda y: y / (y.pow(2).mean(1, True) + 1e-6).sqrt(),
        lambda y: y.max(1).values ** 2,
        lambda y: torch.where(torch.ones_like(y).cumsum(2) > 3, y, 0),
        lambda y: y.masked_fill(y.isnan(), 0).half().float(),
    ],
)
def test_smooth_steps_leave_it_ours(later):
    conv = nn.Conv2d(4, 8, 3).eval()
    model = lambda x: later(conv(x))  # noqa: E731
    assert (
        "conv2d_3x3" in check(model, torch.randn(1, 4, 8, 8), force=True, tolerance=1e-4).replaced
    )


def test_a_partial_convolution_keeps_the_one_on_its_image():
    def model(x, mask):
        count = coverage(mask)
        return torch.where(count == 0, 0, conv(x * mask) / count.clamp(min=1e-8))

    conv = nn.Conv2d(64, 8, 3, padding=1).eval()
    assert check(model, torch.randn(1, 64, 32, 32), mask_with_a_hole()).replaced == {
        "conv2d_3x3": 1
    }


@pytest.mark.parametrize("breaks", [False, True])
def test_through_torch_compile(breaks):
    def model(mask):
        count = coverage(mask)
        if breaks:
            torch._dynamo.graph_break()
        return count == 0

    torch.compiler.reset()
    assert torch.compile(model, backend="latentops")(mask_with_a_hole()).sum() == 11 * 11


@pytest.mark.parametrize(
    ("excluded", "left"),
    [
        ("conv2d_3x3", {"group_norm_silu", "linear"}),
        ("linear", {"group_norm_silu", "conv2d_3x3"}),
        ("silu", {"conv2d_3x3", "group_norm", "linear"}),
        ("group_norm_silu", {"conv2d_3x3", "group_norm", "linear", "silu"}),
    ],
)
def test_any_operator_may_be_left_out(block, excluded, left):
    inputs, options = block_inputs(), {"exclude": [excluded]}
    assert check(block, *inputs, **options).replaced.keys() == left
    torch.compiler.reset()
    compiled = torch.compile(block, backend="latentops", options=options)
    assert_same(compiled(*inputs), block(*inputs))
    assert set(operators_run(lambda: compiled(*inputs))) == left


def test_every_spelling_of_an_outer_product_stays_fp32():
    def model(p, f):
        return (
            functional.linear(p, f),
            functional.linear(p, f[0]),
            torch.addmm(f[:, 0], p, f.T),
            torch.baddbmm(f[:, 0], p[None], f.T[None]),
            torch.einsum("...k,jk->...j", p, f),
            functional.conv1d(p.T, f[..., None]),
            functional.conv2d(p[None, None], f[..., None, None]),
            functional.conv_transpose2d(p[None, None], f.view(1, -1, 1, 1)),
        )

    check(model, torch.arange(1000.0)[:, None], torch.rand(8, 1), precision="bf16", tolerance=1e-7)


@pytest.mark.parametrize(
    "waves",
    [
        lambda angles: torch.cat([angles, angles], -1).sin(),
        lambda angles: torch.stack([angles, angles], -1).repeat(1, 1, 2)[:, 3].cos(),
        lambda angles: angles[torch.arange(4)].T.contiguous().sin_(),
        lambda angles: torch.view_as_real(torch.exp(1j * angles)),
    ],
)
@pytest.mark.parametrize(
    "product",
    [functional.linear, lambda x, w: functional.conv2d(x[..., None, None], w[..., None, None])],
)
def test_fourier_features_keep_their_phase(product, waves):
    def model(points, frequencies):
        return waves(6.28 * product(points, frequencies).flatten(1))

    check(model, 100 * torch.rand(50, 3), torch.randn(8, 3), precision="bf16", tolerance=0)
