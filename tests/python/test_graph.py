"""An optimised model behaves like the original: plans, results, threads and errors."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import latentops as lo
from graph_models import (
    assert_same,
    block_inputs,
    check,
    operators_run,
    rms_norm,
)
from torch_support import misalign

PASSES = lo.graph.PASSES


pytestmark = pytest.mark.usefixtures("seeded_inference")


def test_the_report(block):
    report = check(block, *block_inputs())
    assert report.replaced == {"conv2d_3x3": 2, "group_norm_silu": 2, "linear": 1}
    assert (report.operators, report.native_calls, report.folded) == (5, 2, 2)
    image, projected = 3 * 32 * 16 * 16 * 4, 3 * 32 * 4
    assert (report.bytes_before, report.bytes_after) == (3 * image + projected, 2 * image)
    assert (report.share, report.bytes_folded) == (1, 2 * 32 * 33 * 36 * 4)
    assert "2 x conv2d_3x3" in str(report)
    assert "288.4 KiB each on its own, 192.0 KiB as planned" in str(report)
    assert report.graphviz.startswith("digraph {")
    assert r'"conv2d_3x3\nconvs.1"' in report.graphviz


@pytest.mark.parametrize("passes", [*([p for p in PASSES if p != off] for off in PASSES), []])
def test_each_pass_may_be_left_out(block, passes):
    check(block, *block_inputs(), passes=passes)


def test_weights_may_start_at_any_byte(block):
    assert check(misalign(block), *block_inputs()).replaced["conv2d_3x3"] == 2


def test_other_shapes_are_planned_again_with_the_same_packed_weights(block):
    fast = lo.graph.optimize(block, block_inputs())
    for side in 20, 4, 16:
        x, prompt = block_inputs(side)
        assert "pack_conv2d_3x3" not in operators_run(lambda: fast(x, prompt))  # noqa: B023
        assert_same(fast(x, prompt=prompt), block(x, prompt))
        assert ("conv2d_3x3" in fast.report.replaced) == (side > 4)


def test_plain_arguments_and_structures():
    def model(pair, *, scale, name):
        return {"a": [functional.silu(pair["x"]) * scale, None], "name": name, "b": (pair["y"], 3)}

    pair = {"x": torch.randn(4), "y": torch.randn(2)}
    fast = lo.graph.optimize(model, (pair,), {"scale": 2, "name": "a"}, force=True)
    for options in {"scale": 2, "name": "a"}, {"scale": 0.5, "name": 'b"'}:
        assert_same(fast(pair, **options), model(pair, **options))


def test_an_optimised_model_may_be_part_of_another(block):
    inputs = block_inputs()
    inner = lo.graph.optimize(block, inputs)
    outer = lo.graph.optimize(lambda *given: inner(*given) * 2, inputs)
    assert_same(outer(*inputs), block(*inputs) * 2)


def test_an_opaque_region_gets_the_strides_that_it_had(block):
    def model(x, prompt):
        y = block.convs[0](x)
        with torch.autocast("cpu"):
            return y.view(2, -1) + 1

    assert check(model, *block_inputs()).replaced == {"conv2d_3x3": 1}


def test_angles_keep_their_precision():
    def model(frequencies, positions):
        with torch.autocast("cpu", enabled=False):
            exact = frequencies.T @ frequencies
        outer = torch.einsum("i,j->ij", frequencies[:, 0], positions[0])
        return (frequencies @ positions).sin(), outer, exact

    check(model, torch.rand(8, 1), torch.arange(1000.0)[None], precision="bf16", tolerance=0)


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, m: torch.baddbmm(m, q, q.mT, beta=0.5).softmax(-1) @ q,
        lambda q, m: torch.einsum("bid,bjd->bij", 300 * q, 300 * q).mul(1e-5).softmax(-1) @ q,
        lambda q, m: functional.scaled_dot_product_attention(q[0], q[0], q[0], m[0]),
    ],
)
def test_scores_and_masks_need_not_fit_fp16(attend):
    mask = torch.zeros(2, 20, 20)
    mask[:, 0] = -1e9
    check(attend, torch.randn(2, 20, 8), mask, precision="fp16", tolerance=2e-3)


def test_a_constant_input_is_folded_again_only_when_it_changes():
    def model(x, prompt):
        return x + functional.layer_norm(prompt, [8])

    x, prompt = torch.randn(2, 4, 8)
    fast = lo.graph.optimize(model, (x, prompt.clone()), constant=["prompt"])
    assert operators_run(lambda: fast(x, prompt.clone())) == ["layer_norm"]
    assert operators_run(lambda: fast(x + 1, prompt.clone())) == []
    prompt = prompt.clone()
    prompt.numpy()[0, 0] = 5
    assert_same(fast(x, prompt), model(x, prompt))


@pytest.mark.parametrize(
    "model",
    [
        lambda x, w: functional.layer_norm(x, [8]),
        lambda x, w: functional.layer_norm(x, [8])[1:].T,
        lambda x, w: functional.layer_norm(x, [8]).T.contiguous().T.contiguous(),
        lambda x, w: torch.broadcast_tensors(functional.layer_norm(x, [8]), w)[0],
        lambda x, w: functional.layer_norm(w, [8]),
        lambda x, w: w.clone(),
        lambda x, w: torch.tensor([1.0, 2.0]),
    ],
)
def test_results_belong_to_the_caller(model):
    x, w = torch.randn(4, 8), torch.randn(8)
    fast = lo.graph.optimize(model, (x, w), constant=["w"])
    first, expected = fast(x, w), model(x, w)
    fast(-x, w).fill_(7)
    assert_same(first, expected)
    assert_same(fast(x, w), expected)


def test_threads_share_a_model(block):
    fast = lo.graph.optimize(block, block_inputs())
    inputs = [block_inputs(16 + i % 2 * 4) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda given: fast(*given)), inputs))
    for result, given in zip(results, inputs, strict=True):
        assert_same(result, block(*given))


def test_inference_mode_and_no_grad_mix(block):
    inputs = block_inputs()
    with torch.inference_mode():
        fast = lo.graph.optimize(block, inputs, constant=["prompt"])
        fast(*inputs)
    assert_same(fast(*inputs), block(*inputs))


def test_a_call_that_needs_gradients_keeps_them(block):
    inputs = block_inputs()
    fast = lo.graph.optimize(block, inputs)
    with torch.enable_grad():
        with pytest.warns(UserWarning, match="gradients are on"):
            loss = fast(*inputs).sum()
        weight = block.convs[0].weight
        assert_same(*(torch.autograd.grad(y, weight) for y in (loss, block(*inputs).sum())))


def test_other_kinds_of_gradient_are_kept():
    def model(x):
        with torch.enable_grad():
            return functional.layer_norm(x, [8])

    x = torch.randn(8)
    fast = lo.graph.optimize(model, x)
    assert operators_run(lambda: fast(x)) == ["layer_norm"]
    with pytest.warns(UserWarning, match="turns gradients on"):
        assert fast(x.clone().requires_grad_()).requires_grad
    with pytest.warns(UserWarning, match="forward-mode"):
        assert_same(*(torch.func.jvp(each, (x,), (x.sin(),)) for each in (fast, model)))


def test_planning_without_end_is_a_warning():
    fast = lo.graph.optimize(lambda x, n: x + n)
    with pytest.warns(UserWarning, match="over 32 kinds of call"):
        assert [fast(torch.ones(1), n).item() for n in range(33)] == list(range(1, 34))


def test_inputs_that_share_memory():
    def model(a, b):
        before = b.clone()
        a.add_(1)
        return functional.layer_norm(before * b, [8])

    fast = lo.graph.optimize(model, tuple(torch.randn(8) for _ in range(2)), constant=["b"])
    x = torch.randn(8)
    twin = x.clone()
    assert_same(fast(x, x), model(twin, twin))


def test_random_steps_draw_the_same_numbers_at_each_call(block):
    def model(x, prompt):
        y = block(x, prompt)
        return y + torch.randn_like(y) + torch.rand(1)

    inputs = block_inputs()
    fast = lo.graph.optimize(model, inputs)
    results = []
    for each in fast, model:
        torch.manual_seed(1)
        results.append([each(*inputs), each(*inputs)])
    assert_same(*results)


@pytest.mark.parametrize("inductor", [False, True])
def test_our_own_operators_in_a_model_are_sunk(inductor):
    cache, twin = (lo.LatentCache.allocate(2, 4, 16, 8, like=torch.ones(1)) for _ in "ab")

    def step(cache, kv, gamma, slots):
        lo.cache_write(cache, lo.sigmoid(kv), gamma, None, None, slots)
        return lo.cache_read(cache, slots)[0]

    inputs = torch.randn(3, 24), torch.randn(16), torch.tensor([5, 0, 2])
    fast = lo.graph.optimize(step, (cache, *inputs), inductor=inductor)
    assert_same((fast(cache, *inputs), cache), (step(twin, *inputs), twin), tolerance=0)
    assert (fast.report.operators, fast.report.native_calls) == (3, 1)


def test_control_flow_and_sizes_that_depend_on_data():
    def model(x):
        x = functional.layer_norm(x, [8])
        y = torch.cond(x[0, 0] > 0, torch.sin, torch.cos, (x,))
        return functional.silu(y[y[:, 0] > 0.3]), y.max(1).indices

    for sign in 1, -1:
        assert check(model, sign * torch.arange(32.0).sin().view(4, 8)).replaced == {
            "layer_norm": 1
        }


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a[:, :2].mul_(-1)._base if a._base is None else a.neg_(),
    lambda a, b: a.transpose(2, 3),
    lambda a, b: a.contiguous(),
    lambda a, b: a.clone(),
    lambda a, b: a.reshape(-1).view(a.shape),
    lambda a, b: a.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
    lambda a, b: functional.silu(functional.group_norm(a, 2)),
    lambda a, b: functional.group_norm(a, 2),
    lambda a, b: functional.silu(a),
    lambda a, b: functional.gelu(functional.layer_norm(a, [4])),
    lambda a, b: rms_norm(a + b, torch.arange(4.0)),
    lambda a, b: functional.conv2d(a, torch.arange(144.0).sin().view(4, 4, 3, 3) / 4, padding=1),
    lambda a, b: functional.scaled_dot_product_attention(a, b, b),
]


@pytest.mark.parametrize("seed", range(16))
def test_a_random_program_with_writes_and_views(seed):
    def program(*inputs):
        choose, values = random.Random(seed).choice, list(inputs)
        for _ in range(16):
            values.append(choose(STEPS)(choose(values[-3:]), choose(values)))
        return values[-1], choose(values)

    passes = [name for name in PASSES if name != (*PASSES, "", "")[seed % 8]]
    inputs = torch.randn(1, 4, 4, 4), torch.randn(1, 4, 4, 4)
    check(program, *inputs, force=True, passes=passes, tolerance=2e-4)


def test_inductor_compiles_the_rest(block):
    class Writing(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = block
            self.register_buffer("total", torch.zeros(16))

        def forward(self, x, prompt):
            y = self.block(x, prompt)
            self.total += y.mean((0, 1, 2))
            return y.tanh()

    report = check(Writing().eval(), *block_inputs(), inductor=True, constant=["prompt"])
    assert report.replaced == {"conv2d_3x3": 2, "group_norm_silu": 2, "linear": 1}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": 3}, TypeError, "model: expected a module or a function"),
        ({"model": nn.SiLU()}, ValueError, r"model: expected one in eval\(\) mode"),
        ({"model": lambda x: x if x.sum() > 0 else -x}, ValueError, "torch.export can follow"),
        ({"example_inputs": 3}, TypeError, "example_inputs: expected a tuple"),
        ({"example_inputs": (object(),)}, TypeError, "argument 0: expected strided tensors"),
        ({"precision": "int8"}, ValueError, "precision: expected"),
        ({"force": "yes"}, TypeError, "force: expected True or False"),
        ({"constant": "x"}, TypeError, "constant: expected a list of names"),
        ({"constant": ["y"]}, ValueError, "constant: expected one of the model's arguments"),
        ({"weights": "q6_k"}, ValueError, "weights: expected None or one of"),
        ({"weights": "q8_0", "passes": []}, ValueError, "weights: expected None, unless"),
        ({"dynamic_shapes": 3}, TypeError, "dynamic_shapes: expected a dict or a tuple"),
        ({"dynamic_shapes": {"y": None}}, ValueError, "dynamic_shapes: expected one of the model"),
        ({"dynamic_shapes": ({0: "n"},)}, ValueError, "dynamic_shapes: expected a torch.export"),
        ({"dynamic_shapes": ({1: Dim.AUTO},)}, ValueError, "expected one of the 1 axes of argum"),
        ({"dynamic_shapes": (Dim.AUTO,)}, ValueError, "dynamic_shapes: expected a dict or a tuple"),
        ({"passes": ["fuze"]}, ValueError, "passes: expected cancel_transposes, fuse"),
        ({"passes": ["reuse_memory", "fuse"]}, ValueError, "passes: expected none after"),
    ],
)
def test_bad_arguments(options, error, message):
    given = {"model": lambda x: functional.layer_norm(x, [4]) + 1, "example_inputs": torch.ones(4)}
    with pytest.raises(error, match=message):
        lo.graph.optimize(**{**given, **options})
