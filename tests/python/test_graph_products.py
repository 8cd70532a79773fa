"""Matrix products in an optimised model: their spellings, their stores and their weights."""

import time

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import latentops as lo
from graph_models import assert_same, check, operators_run, randomised, reasons, small_bert

pytestmark = pytest.mark.usefixtures("seeded_inference")

W, B = torch.arange(32.0 * 32).sin().view(32, 32) / 4, torch.arange(32.0).cos()

PRODUCTS = {
    "linear": lambda x: functional.linear(x, W, B),
    "no bias": lambda x: functional.linear(x, W),
    "matmul": lambda x: x @ W,
    "transposed": lambda x: x @ W.T,
    "addmm": lambda x: torch.addmm(B, x.view(-1, 32), W).view(x.shape),
    "computed": lambda x: functional.linear(x, W * 2 + W.T),
    "with gaps": lambda x: functional.linear(x, W.repeat(2, 2)[::2, ::2]),
    "broadcast": lambda x: functional.linear(x, B[:, None].expand(32, 32) / 8),
}
STORES = {
    "gelu": lambda y, x: functional.gelu(y),
    "tanh": lambda y, x: functional.gelu(y, approximate="tanh"),
    "residual": lambda y, x: x + y,
    "both": lambda y, x: functional.relu(y.add_(x), inplace=True),
    "views": lambda y, x: functional.silu(y.transpose(0, 1) + x.transpose(0, 1)),
}


def torchs_steps(fast, *inputs):
    with torch.profiler.profile() as profile:
        fast(*inputs)
    return {each.name.removeprefix("aten::") for each in profile.events()}


@pytest.mark.parametrize(("product", "store"), [*zip(PRODUCTS, [*STORES] * 2, strict=False)])
@pytest.mark.parametrize("passes", [lo.graph.PASSES, []])
def test_a_product_takes_the_steps_after_it(product, store, passes):
    def model(x):
        return STORES[store](PRODUCTS[product](x), x)

    x = torch.randn(3, 5, 32)
    fast = lo.graph.optimize(model, x, passes=passes)
    assert_same(fast(x), model(x))
    if passes:
        assert operators_run(lambda: fast(x)) == ["linear"]
        assert not torchs_steps(fast, x) & {"add", "add_", "relu", "gelu", "silu"}


def _read_twice(x):
    y = functional.linear(x, W)
    return y.relu() + y


def _written_before_the_sum(x):
    y = functional.linear(x, W)
    return y + x.mul_(2)


@pytest.mark.parametrize(
    "model",
    [
        _read_twice,
        _written_before_the_sum,
        lambda x: (y := functional.linear(x, W)) + y,
        lambda x: torch.add(functional.linear(x, W), x, alpha=2),
        lambda x: functional.linear(x, W) + x[:1],
        lambda x: functional.linear(x[:1], W) + x,
        lambda x: functional.linear(x, W) + x.double(),
        lambda x: functional.linear(x, W).relu() + x,
        lambda x: functional.linear(x, W) + x + x.flip(0),
        lambda x: functional.silu(functional.linear(x, W).relu()),
    ],
)
def test_a_step_that_a_store_cannot_take_stays_right(model):
    assert check(model, torch.randn(4, 32)).replaced["linear"] == 1


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x @ x.T,
        lambda x: x @ B,
        lambda x: torch.addmm(B, x, W, beta=2),
        lambda x: torch.addmm(x, x, W),
        lambda x: x[:, :1] @ W[:1],
        lambda x: x @ W[:, :0],
    ],
)
def test_other_products_are_torchs(model):
    assert check(model, torch.randn(4, 32), tolerance=0).replaced == {}


def test_a_weight_that_torchao_has_quantised_is_torchs():
    from torchao import quantization

    model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)).eval()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    assert check(model, torch.randn(3, 32)).replaced == {"layer_norm": 1}


def test_by_default_no_write_to_a_matrix_can_be_missed():
    model, x = nn.Linear(512, 512).eval(), torch.randn(3, 512)
    fast = lo.graph.optimize(model, x)
    model.weight.data[301, 77] = 1000
    assert_same(fast(x), model(x))
    assert (fast.report.replaced, fast.report.bytes_folded) == ({"linear": 1}, 0)


@pytest.mark.parametrize(
    ("weights", "bits", "tolerance"),
    [("fp32", 32, 2e-5), ("bf16", 16, 2e-3), ("q8_0", 8.5, 1e-2), ("q4_0", 4.5, 0.1)],
)
def test_packed_weights_with_one_product_for_queries_keys_and_values(weights, bits, tolerance):
    model, ids = small_bert(), torch.randint(99, (2, 9))
    report = check(model, ids, weights=weights, tolerance=tolerance)
    assert report.replaced == {"attention": 2, "layer_norm": 5, "linear": 13 - 2 * 2}
    assert report.native_calls == 2  # The pooler's choice of a token is torch's.
    values = sum(each.weight.numel() for each in model.modules() if isinstance(each, nn.Linear))
    embeddings_and_biases = (3 * 9 + 2 * 3) * 64 * 4  # of positions and token types; joined
    assert report.bytes_folded == pytest.approx(values * bits / 8 + embeddings_and_biases, abs=100)


def test_a_bias_that_the_call_computes_keeps_its_product_apart():
    def model(x):
        first = functional.linear(x, W, B)
        return first, functional.linear(x, W.T, first.mean(0))

    assert check(model, torch.randn(3, 32), weights="fp32").replaced == {"linear": 2}


def test_a_pointwise_convolution_is_ours_before_an_argmax():
    layers = randomised(nn.Sequential(nn.Conv2d(8, 5, 1), nn.BatchNorm2d(5)))
    report = check(lambda x: layers(x).argmax(1), torch.randn(2, 8, 3, 3))
    assert report.replaced == {"linear": 1}


def test_packed_weights_follow_the_model():
    model, x = nn.Linear(64, 32).eval(), torch.randn(3, 64)
    fast = lo.graph.optimize(model, x, weights="q8_0")
    model.load_state_dict(nn.Linear(64, 32).state_dict())
    assert_same(fast(x), model(x), tolerance=2e-2)


def test_what_blocks_do_not_suit_is_not_rounded():
    def model(x):
        return functional.linear(x[:, :20], W[:, :20]), functional.linear(x, W).sin()

    report = check(model, torch.randn(3, 32), weights="q4_0")
    assert reasons(report, "pack_weight") == "q4_0 needs a multiple of 32 columns"


def small_resnet():
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[128, 256], depths=[2, 1])
    model = randomised(transformers.ResNetModel(config))
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.running_mean.normal_(std=0.2)
        norm.running_var.uniform_(0.5, 2)
    return model


def test_a_resnet_has_no_steps_between_its_convolutions():
    model = small_resnet()
    fast = lo.graph.optimize(model, force=True)
    for sizes in (2, 3, 64, 64), (3, 3, 48, 41), (5, 3, 33, 70):
        x = torch.randn(sizes)
        assert_same(fast(x), model(x), tolerance=1e-4)
    assert fast.report.replaced == {"conv2d_3x3": 2, "linear": 8}
    assert not torchs_steps(fast, x) & {"batch_norm", "add", "add_"}
    model.encoder.stages[0].layers[0].layer[0].normalization.running_var.data.mul_(3)
    assert_same(fast(x), model(x), tolerance=1e-4)


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize(
    "options", [{"bias": False}, {"groups": 2}, {"stride": (2, 3)}, {"padding": 1}]
)
def test_a_batch_norm_folds_into_any_convolution(affine, options):
    model = randomised(
        nn.Sequential(nn.Conv2d(4, 6, 1, **options), nn.BatchNorm2d(6, affine=affine))
    )
    model[1].running_mean.normal_()
    model[1].running_var.uniform_(0.1, 2)
    report = check(model, torch.randn(2, 4, 7, 8))
    assert "batch_norm" not in report.graphviz
    assert ("linear" in report.replaced) == options.keys().isdisjoint({"groups", "padding"})


def test_the_share_counts_what_torch_multiplies_too():
    def model(x):
        y = functional.linear(x, W)  # 2 * n * 32 * 32 operations
        return y @ y.T  # 2 * n * n * 32

    fast = lo.graph.optimize(model)
    for tokens in 32, 96, 8:
        fast(torch.randn(tokens, 32))
        assert fast.report.share == 32 / (32 + tokens)
    assert "convolutions and attention: 80%" in str(fast.report)


def test_a_comparison_puts_each_second_where_it_was_spent():
    class Slow(nn.Module):
        """Only the original sleeps: a plan has none of a model's Python."""

        def forward(self, x):
            time.sleep(0.01)
            return x.mul_(2)

    model = nn.Sequential()
    model.add_module("slow", Slow())
    model.add_module("layers", nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)))
    x = torch.ones(4, 32)
    fast = lo.graph.optimize(model.eval())
    comparison = lo.graph.compare(fast, x, rounds=2)
    steps = {each.where: each for each in comparison.steps}
    assert min(comparison.original, steps["slow"].original) >= 0.01
    assert steps["layers.*"].operators == ("linear",)
    assert min(steps["layers.*"].original, steps["layers.*"].optimized) > 0
    assert f"a whole call: {comparison.speedup:.2f} times as fast" in str(comparison)
    assert torch.equal(x, torch.ones(4, 32))
    assert not any(each._forward_hooks for each in model.modules())
    with pytest.raises(TypeError, match="fast: expected a result of optimize"):
        lo.graph.compare(model, x)
    with pytest.raises(ValueError, match="rounds: expected"):
        lo.graph.compare(fast, x, rounds=0)
