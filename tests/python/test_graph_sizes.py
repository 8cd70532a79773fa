"""One plan serves all sizes, and gives eager mode's results at each."""

import ctypes
import gc
import itertools
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import latentops as lo
from graph_models import (
    assert_same,
    operators_run,
    plans_of,
    randomised,
    rms_norm,
    rotate_halves,
    small_bert,
)

pytestmark = [
    pytest.mark.usefixtures("seeded_inference"),
    pytest.mark.filterwarnings(r"error:\[optimize\]"),
]


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, length // 2 + 1 :] = 0
    return {"input_ids": torch.randint(99, (batch, length)), "attention_mask": mask}


def test_the_second_length_makes_a_plan_for_all():
    model = small_bert()
    fast = lo.graph.optimize(model)
    # Among them are the numbers of heads, of a head's width and of channels.
    for plans, length in (1, 9), (2, 16), (2, 2), (2, 4), (2, 64), (2, 9), (2, 300):
        inputs = text(3, length)
        assert_same(fast(**inputs), model(**inputs))
        assert plans_of(fast) == plans
    assert fast.report.replaced == {"attention": 2, "layer_norm": 5, "linear": 13}
    assert fast.report.bytes_after > 3 * 300 * 64 * 4


@pytest.mark.parametrize(
    "declared",
    [
        ({0: Dim("batch"), 1: Dim("length", max=512)}, (Dim.AUTO, Dim.DYNAMIC)),
        {"input_ids": {0: Dim.AUTO, -1: Dim.AUTO}, "attention_mask": [Dim.AUTO, Dim.AUTO]},
    ],
)
def test_declared_sizes_need_no_second_plan(declared):
    model = small_bert()
    fast = lo.graph.optimize(model, tuple(text(2, 2).values()), dynamic_shapes=declared)
    for batch, length in (2, 2), (5, 3), (4, 600):
        inputs = tuple(text(batch, length).values())
        assert_same(fast(*inputs), model(*inputs))
    assert plans_of(fast) == 1


def test_the_compile_back_end_traces_once(monkeypatch):
    torch.compiler.reset()
    model, traces, export = small_bert(), [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: traces.append(1) or export(*a, **k))
    compiled = torch.compile(model, backend="latentops", dynamic=True, fullgraph=True)
    for batch, length in (2, 9), (5, 16), (3, 3), (2, 64):
        inputs = text(batch, length)
        assert_same(compiled(**inputs), model(**inputs))
    assert len(traces) == 1
    assert operators_run(lambda: compiled(**inputs)).count("linear") == 13


def test_the_choice_of_kernel_follows_the_image():
    def model(x):
        return functional.gelu(x.flatten(2) + 1), convolution(x)

    convolution = randomised(nn.Conv2d(32, 32, 3, padding=1))
    declared = ({2: Dim.AUTO, 3: Dim.AUTO},)
    fast = lo.graph.optimize(model, torch.randn(1, 32, 5, 6), dynamic_shapes=declared)
    for height, width in (5, 6), (32, 17), (3, 2), (16, 32), (16, 31):
        x = torch.randn(1, 32, height, width)
        assert_same(fast(x), model(x))
        assert ("gelu" in fast.report.replaced) == (x.numel() >= 16384)
    assert plans_of(fast) == 1


def test_a_branch_on_a_size_is_guarded():
    def model(x):
        return functional.layer_norm(x, [4]) * (2 if x.shape[0] > 6 else 3 if x.shape[0] % 2 else 4)

    fast = lo.graph.optimize(model)
    for length in [*range(10), *range(10)]:
        x = torch.randn(length, 4)
        assert_same(fast(x), model(x))
    assert plans_of(fast) == 5  # 0, 1, and one for each branch


def test_sizes_that_the_model_refuses_are_still_refused():
    def model(x, y):
        return functional.silu(x) + y

    fast = lo.graph.optimize(model)
    for length in 3, 4:
        fast(torch.ones(length), torch.ones(length))
    with pytest.raises(ValueError, match=r"broadcast|must match"):
        fast(torch.ones(5), torch.ones(6))
    assert_same(fast(torch.ones(5), torch.ones(1)), model(torch.ones(5), torch.ones(1)))
    fast(torch.ones(7), torch.ones(7))
    assert plans_of(fast) == 5  # The refusal took two.


def test_strides_and_sizes_in_results():
    def model(x):
        rows, columns = x.shape
        return (
            x.T.contiguous(),
            list(x.shape),
            {"half": rows // 2, "root": columns**0.5, "wide": columns > 4},
        )

    fast = lo.graph.optimize(model)
    for rows, columns in (3, 4), (5, 6), (7, 3):
        whole = torch.randn(rows, 2 * columns)
        for x in whole[:, :columns], whole[:, ::2], whole.T.contiguous().T, whole:
            assert_same(fast(x), model(x))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: x * (2 if isinstance(x.shape[0], int) else 3), "whether a size is a number"),
        (lambda x: x * (2 if isinstance(x.shape[0] ** 0.5, float) else 3), "is a number"),
        (lambda x: x * {"3": 5.0}.get(str(x.shape[0]), 1.0), "<lambda> turns a size into text"),
        (lambda x: (x, f"{x.shape[0]} values"), "turns a size into text"),
        (lambda x: x * {2: 1.0, 3: 5.0, 4: 7.0}[x.shape[0]], "unhashable"),
    ],
)
def test_code_that_needs_real_ints_gets_a_plan_for_each_size(model, reason):
    fast = lo.graph.optimize(model, torch.ones(2))
    with pytest.warns(UserWarning, match=f"plans each size on its own.*{reason}"):
        assert_same(fast(torch.ones(3)), model(torch.ones(3)))
    assert_same(fast(torch.ones(4)), model(torch.ones(4)))


def test_a_size_that_becomes_a_plain_number_is_a_warning():
    fast = lo.graph.optimize(lambda x: x / int(x.shape[0]))
    with pytest.warns(UserWarning, match="keeps planning for new sizes"):
        assert [fast(torch.full([n], 60.0))[0] for n in (2, 3, 4, 5, 6, 10)] == [
            30,
            20,
            15,
            12,
            10,
            6,
        ]


def test_strides_may_vary_alone():
    fast = lo.graph.optimize(head := nn.Linear(8, 2).eval())
    for length in 3, 4, 5, 6:
        last = torch.randn(4, length, 8)[:, -1]
        assert_same(fast(last), head(last))
    assert plans_of(fast) == 2


def test_a_constant_argument_may_change_its_size():
    def model(x, prompt):
        keys = project(prompt).unflatten(-1, (2, 4)).transpose(1, 2)
        return functional.scaled_dot_product_attention(x, keys, keys)

    project, x = nn.Linear(8, 8).eval(), torch.randn(2, 2, 5, 4)
    fast = lo.graph.optimize(model, constant=["prompt"])
    for length in 3, 4, 6, 3:
        prompt = torch.ones(2, length, 8).cumsum(1).sin()
        assert_same(fast(x, prompt), model(x, prompt))
        assert operators_run(lambda: fast(x, prompt)) == ["attention"]  # noqa: B023


@pytest.mark.parametrize("is_weight", [False, True])
def test_what_a_size_shapes_is_not_folded(is_weight):
    def model(x, given):
        return x + (weight if is_weight else given).view(x.shape[0], -1).exp().sum(0).max()

    weight, given = torch.randn(2, 24)
    given = given.clone()
    fast = lo.graph.optimize(model, constant=["given"])
    for batch in 2, 3, 4, 6:
        x = torch.randn(batch, 5)
        assert_same(fast(x, given), model(x, given))


def test_a_slice_of_a_longer_buffer_and_a_call_of_int_need_no_plan():
    def model(x):
        return x * int(2.0 if isinstance(x, torch.Tensor) else 3.0)

    fast, buffer = lo.graph.optimize(model), torch.randn(1, 64)
    for x in torch.randn(1, 3), torch.randn(1, 4), buffer[:, :5], buffer[:, :9]:
        assert_same(fast(x), model(x))
    assert plans_of(fast) == 2


def test_a_cache_write_of_any_number_of_tokens():
    def step(latents, keys, kv, cos, sin, slots):
        latents[slots] = rms_norm(kv[:, :16], gamma)
        keys[slots] = rotate_halves(kv[:, 16:], cos, sin)

    gamma = torch.randn(16)
    fast = lo.graph.optimize(step)
    caches, twins = ((torch.zeros(40, 16), torch.zeros(40, 8)) for _ in "ab")
    for tokens in 3, 5, 16, 8:
        inputs = *(torch.randn(tokens, n) for n in (24, 8, 8)), torch.randperm(40)[:tokens].clone()
        fast(*caches, *inputs)
        step(*twins, *inputs)
        assert_same(caches, twins)
    assert (plans_of(fast), fast.report.replaced) == (2, {"cache_write": 1})
    with pytest.raises(RuntimeError, match="shape mismatch"):
        fast(*caches, *inputs[:3], torch.arange(7))


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def test_memory_stays_flat_over_a_thousand_lengths():
    model = randomised(nn.TransformerEncoderLayer(16, 1, 32, activation="gelu", batch_first=True))
    fast = lo.graph.optimize(model, torch.randn(1, 1012, 16), dynamic_shapes=({1: Dim.AUTO},))
    for length in range(1012, 1002, -1):
        fast(torch.randn(1, length, 16))
    before, objects = resident_bytes(), len(gc.get_objects())
    for length in random.Random(0).sample(range(2, 1002), 1000):
        fast(torch.randn(1, length, 16))
    assert resident_bytes() - before < 4 << 20
    assert len(gc.get_objects()) - objects < 500
    assert (plans_of(fast), fast.report.replaced["linear"]) == (1, 4)


def _heads(x):
    return x.unflatten(-1, (2, 4)).transpose(1, 2)


def _attend(a, b, **options):
    attended = functional.scaled_dot_product_attention(_heads(a), _heads(b), _heads(b), **options)
    return attended.transpose(1, 2).flatten(2)


def _convolve(a):
    image = functional.pad(a.permute(2, 0, 1)[None], (0, 1, 0, 1))  # torch takes no empty one
    return functional.conv2d(image, TAPS, BIAS, padding=1).relu()[0, :, 1:, 1:].permute(1, 2, 0)


def _positions(a):
    return torch.arange(a.shape[1])[:, None] * torch.linspace(0, 1, 8)


WEIGHT, BIAS = torch.arange(64.0).sin().view(8, 8) / 2, torch.arange(8.0).cos()
TABLE, TAPS = (
    torch.arange(8.0 * 40).sin().view(40, 8),
    torch.arange(576.0).sin().view(8, 8, 3, 3) / 8,
)
# Each takes two values of [batch, length, 8], and gives another.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a.clone(),
    lambda a, b: a.transpose(0, 1).contiguous().transpose(0, 1),
    lambda a, b: a.reshape(-1, 8).flip(0).view(a.shape),
    lambda a, b: a / (a.shape[1] + 1) ** 0.5,
    lambda a, b: torch.cat([a[:, 1:], b[:, :1]], 1),
    lambda a, b: torch.cat([a, b], 1)[:, a.shape[1] // 2 :][:, : a.shape[1]],
    lambda a, b: a + b.sum(1, keepdim=True) / 8,
    lambda a, b: functional.linear(a, WEIGHT, BIAS),
    lambda a, b: functional.gelu(functional.linear(a, WEIGHT)),
    lambda a, b: (b + torch.addmm(BIAS, a.reshape(-1, 8), WEIGHT).view(a.shape)).relu(),
    lambda a, b: functional.linear(a.transpose(0, 1), WEIGHT).transpose(0, 1) + b,
    lambda a, b: functional.silu(a),
    lambda a, b: a + TABLE[: a.shape[1]].exp() + TABLE[: a.shape[0], None],
    lambda a, b: _convolve(a),
    lambda a, b: functional.gelu(functional.layer_norm(a, [8], eps=1)),
    lambda a, b: rms_norm(a + b, BIAS),
    lambda a, b: rotate_halves(a, _positions(a).cos(), _positions(a).sin()),
    lambda a, b: _attend(a, b),
    lambda a, b: _attend(functional.linear(a, WEIGHT), b, is_causal=True),
    lambda a, b: _attend(a, b, attn_mask=torch.eye(a.shape[1])),
]


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_at_every_size(seed):
    def program(*inputs):
        choose, values = random.Random(seed).choice, list(inputs)
        for _ in range(10):
            values.append(choose(STEPS)(choose(values[-2:]), choose(values)))
        return values[-1], choose(values)

    declared = [{0: Dim.AUTO, 1: Dim.AUTO}] * 2
    options = {"force": seed % 2 == 0, "weights": "fp32" if seed % 3 == 0 else None}
    fast = lo.graph.optimize(program, dynamic_shapes=declared, **options)
    large = [(3, 5), *itertools.product((2, 8), (4, 8, 33))]
    small = [(1, 5), (1, 8), (3, 1), (2, 0), (0, 4), (1, 1), (4, 2), (2, 3)]
    for sizes in large + small:
        inputs = [torch.randn(*sizes, 8) for _ in range(2)]
        twins = [each.clone() for each in inputs]
        assert_same((fast(*inputs), inputs), (program(*twins), twins), tolerance=2e-4)
        assert plans_of(fast) == 1 or sizes in small
