"""The optimiser as a back end of torch.compile."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

from graph_models import Block, assert_same, block_inputs, operators_run, randomised, step_fused


@pytest.fixture(autouse=True)
def _fresh_compiler(seeded_inference):
    torch.compiler.reset()


def test_each_layer_keeps_its_weights_and_gradients():
    blocks, inputs = [randomised(Block()) for _ in range(2)], block_inputs(4)
    expected = ["linear", *["group_norm_silu", "conv2d_3x3"] * 2]
    for block in blocks:
        compiled = torch.compile(block, backend="latentops", options={"force": True})
        assert_same(compiled(*inputs), block(*inputs))
        assert operators_run(lambda: compiled(*inputs)) == expected  # noqa: B023
    with torch.enable_grad(), pytest.warns(UserWarning, match="gradients are on"):
        compiled(*inputs).sum().backward()
    assert block.project.weight.grad.any()


@pytest.mark.parametrize(
    "change",
    [
        step_fused,
        lambda block: block.load_state_dict(Block().state_dict()),
        lambda block: block.half().float(),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_to_the_weights_is_followed(change, mode):
    block, inputs = randomised(Block()), block_inputs()
    compiled = mode()(torch.compile(block, backend="latentops"))
    compiled(*inputs)
    change(block)
    assert_same(compiled(*inputs), block(*inputs))


def test_weights_die_with_their_model():
    block = randomised(Block())
    torch.compile(block, backend="latentops")(*block_inputs())
    memory = weakref.ref(block.convs[0].weight.untyped_storage())
    del block
    gc.collect()  # the model
    gc.collect()  # its plans
    assert memory() is None


@pytest.mark.parametrize("dynamic", [None, True])
def test_floats_may_change(dynamic):
    for epsilon in 1e-5, 0.5, 2.0:
        model, x = nn.LayerNorm(8, epsilon).eval(), torch.randn(3, 8)
        compiled = torch.compile(model, backend="latentops", dynamic=dynamic)
        assert_same(compiled(x), model(x))
        assert operators_run(lambda: compiled(x)) == ["layer_norm"]  # noqa: B023


def test_a_part_that_cannot_be_exported_runs_as_it_is():
    def model(x, epsilon):
        return functional.layer_norm(x, [8], eps=epsilon.item())

    inputs = torch.randn(8), torch.tensor(0.5)
    compiled = torch._dynamo.lookup_backend("latentops")(torch.fx.symbolic_trace(model), inputs)
    with pytest.warns(UserWarning, match="cannot follow a part"):
        assert_same(compiled(*inputs), model(*inputs))


@pytest.mark.parametrize("given", [{"mode": "max-autotune"}, {"options": {"forse": True}}])
def test_bad_options(given):
    with pytest.raises(RuntimeError, match=rf"\[optimize\] {next(iter(given))}: expected"):
        torch.compile(lambda x: x + 1, backend="latentops", **given)(torch.ones(1))
