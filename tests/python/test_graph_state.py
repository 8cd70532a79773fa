"""An optimised model shares the original's state, follows its changes, and can be saved."""

import copy
import pickle

import pytest
import torch
from torch import nn

import latentops as lo
from graph_models import Block, assert_same, block_inputs, randomised, step_fused

pytestmark = pytest.mark.usefixtures("seeded_inference")


def test_the_original_is_unchanged_and_shared(block):
    before = copy.deepcopy(block.state_dict())
    fast = lo.graph.optimize(block, block_inputs())
    fast(*block_inputs())
    assert_same(block.state_dict(), before, tolerance=0)
    assert fast.original is block
    assert fast.project is block.project


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.load_state_dict(Block().state_dict()),
        lambda block: block.convs[0].weight.mul_(2),
        lambda block: setattr(block.convs[1], "weight", nn.Parameter(torch.randn(32, 32, 3, 3))),
        lambda block: block.convs.__setitem__(0, nn.Identity().eval()),
        step_fused,
        lambda block: lo.set_max_isa("portable"),
        lambda block: setattr(block.project, "bias", None),
    ],
)
def test_a_change_to_the_model_is_followed(block, change):
    inputs = block_inputs()
    fast = lo.graph.optimize(block, inputs)
    fast(*inputs)
    change(block)
    assert_same(fast(*inputs), block(*inputs))


def test_what_is_added_or_switched_is_followed():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Dropout(1)).eval()
    x = torch.randn(2, 8)
    fast = lo.graph.optimize(model, x)
    for change in (
        lambda: setattr(model[0], "bias", nn.Parameter(torch.randn(8))),
        lambda: model.append(nn.ReLU()),
        model[1].train,
    ):
        change()
        assert_same(fast(x), model(x))


def test_a_function_follows_the_modules_that_it_names(block):
    inputs = block_inputs()
    fast = lo.graph.optimize(lambda *given: block(*given) + 1, inputs)
    block.load_state_dict(Block().state_dict())
    assert_same(fast(*inputs), block(*inputs) + 1)
    with torch.enable_grad(), pytest.warns(UserWarning, match="gradients are on"):
        assert fast(*inputs).requires_grad
    with pytest.raises(ValueError, match=r"eval\(\) mode"):
        lo.graph.optimize(block.train().forward, inputs)


def test_a_model_with_python_state_is_refused():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.position = 0

        def forward(self, x):
            self.position += 1
            return x * self.position

    model = Counting().eval()
    with pytest.raises(ValueError, match="changes the attribute position of a Counting"):
        lo.graph.optimize(model, torch.ones(2))
    assert model.position == 0
    with pytest.raises(ValueError, match="changes a list or a dict among its arguments"):
        lo.graph.optimize(lambda x, cache: cache.append(x + 1), (torch.ones(2), []))


def test_a_reset_finds_a_write_that_no_sample_meets():
    model, x = nn.Linear(512, 512).eval(), torch.randn(6, 512)
    fast = lo.graph.optimize(model, x, weights="fp32")
    assert fast.report.bytes_folded == model.weight.nbytes
    model.weight.data[5, 7] = 9
    fast.reset()
    assert_same(fast(x), model(x))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("total", lambda model, x: setattr(model, "total", model.total + x)),
        ("last", lambda model, x: setattr(model, "last", x + 1)),
        ("is_first", lambda model, x: setattr(model, "is_first", False)),
        ("new", lambda model, x: setattr(model, "new", 1)),
        ("_past", lambda model, x: model._past.append(x + 1)),
    ],
)
def test_every_kind_of_attribute_counts_as_state(name, change):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))
            self.last, self.is_first, self._past = None, True, []

        def forward(self, x):
            change(self, x)
            return x + self.total

    model = Stateful().eval()
    with pytest.raises(ValueError, match=f"changes the attribute {name} of a Stateful"):
        lo.graph.optimize(model, torch.ones(2))
    assert (model.total.tolist(), model.last, model.is_first) == ([0, 0], None, True)
    assert model._past == []


def test_a_functions_new_module_is_found(block):
    inputs = block_inputs()
    fast = lo.graph.optimize(lambda *given: block(*given), inputs)
    block = randomised(Block())
    fast(*inputs)
    block.convs[0].weight.neg_()
    assert_same(fast(*inputs), block(*inputs))


def test_checkpoints_have_the_originals_keys(block):
    parent, stock = nn.Sequential(lo.graph.optimize(block)), nn.Sequential(Block())
    assert dict(parent.named_parameters()).keys() == dict(stock.named_parameters()).keys()
    stock.load_state_dict(parent.state_dict())
    assert_same(stock[0].state_dict(), block.state_dict(), tolerance=0)
    for target, source in (parent, nn.Sequential(Block())), (parent[0], Block()):
        target.load_state_dict(source.state_dict())
        assert_same(list(block.parameters()), list(source.parameters()), tolerance=0)


def test_attributes_modes_and_types_reach_the_original():
    model, x = nn.GroupNorm(2, 8).eval(), torch.randn(1, 8, 4, 4)
    fast = lo.graph.optimize(model, x)
    fast.eps = 4
    assert_same(fast(x), nn.functional.group_norm(x, 2, eps=4))
    assert fast.train().training is model.training is True
    assert fast.eval().half() is fast
    assert (model.training, model.weight.dtype) == (False, torch.float16)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_weights(block, duplicate):
    inputs = block_inputs(4)
    twin, expected = duplicate(lo.graph.optimize(block, inputs, force=True)), block(*inputs)
    block.convs[0].weight.neg_()
    assert_same(twin(*inputs), expected)
    assert twin.report.replaced["conv2d_3x3"] == 2
