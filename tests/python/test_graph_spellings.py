"""Each way to write an operator is recognised, and what only looks like one is left alone."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import graph_models as models
import latentops as lo
from graph_models import check, reasons, rms_norm

ROTATIONS = [models.rotate_halves, models.rotate_pairs, models.rotate_pairs_to_halves]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def variance(x, axis=-1):
    return x.pow(2).mean(axis, keepdim=True) + 1e-3


ROW_SPELLINGS = {
    "llama": (rms_norm, "rms_norm"),
    "gemma": (lambda x, g: (x * variance(x).rsqrt() * (1 + g)).type_as(x), "rms_norm"),
    "division": (lambda x, g: x / torch.sqrt((x * x).mean(-1, True) + 1e-3) * g, "rms_norm"),
    "no weight": (lambda x, g: x * variance(x).pow(-0.5), "rms_norm"),
    "torch's": (lambda x, g: functional.rms_norm(x, [16], g), "rms_norm"),
    "residual": (lambda x, g: (rms_norm(s := x + x.flip(0), g), s), "add_rms_norm"),
    "gelu": (lambda x, g: functional.gelu(functional.layer_norm(x, [16], g)), "layer_norm_gelu"),
    "erf": (lambda x, g: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "gelu"),
    "gpt2": (
        lambda x, g: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        "gelu",
    ),
    "swish": (lambda x, g: x * x.sigmoid(), "silu"),
    "in place": (lambda x, g: functional.silu(x + g, inplace=True), "silu"),
    "another axis": (lambda x, g: g * (x * variance(x, 1).rsqrt()), None),
    "another value": (lambda x, g: g * (x * variance(x + 1).rsqrt()), None),
    "another power": (lambda x, g: x * (x.pow(4).mean(-1, True) + 1e-3).rsqrt(), None),
    "another factor": (lambda x, g: x * 0.6 * (1 + torch.erf(x / math.sqrt(2))), None),
    "two axes": (lambda x, g: functional.layer_norm(x, [16, 16]), None),
    "fp64": (lambda x, g: functional.layer_norm(x.double(), [16]), None),
}


@pytest.mark.parametrize("name", ROW_SPELLINGS)
def test_a_norm_or_an_activation(name):
    function, op = ROW_SPELLINGS[name]
    report = check(function, torch.randn(2, 16, 16), torch.randn(16), force=True)
    assert report.replaced == ({op: 1} if op else {})


def test_a_16_bit_norm_loses_its_casts():
    x, gamma = torch.randn(4, 16).bfloat16(), torch.randn(16).bfloat16()
    report = check(lambda x, g: rms_norm(x + x.flip(0), g), x, gamma, tolerance=8e-3)
    assert report.replaced == {"add_rms_norm": 1}


def in_parts(pick, join):
    def rotate(x, cos, sin):
        (a, b), cos, sin = pick(x), cos[..., :4], sin[..., :4]
        return join((a * cos - b * sin, b * cos + a * sin))

    return rotate


def by_complex_numbers(x, cos, sin):
    turn = torch.complex(cos[..., :4], sin[..., :4])
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turn).flatten(-2)


@pytest.mark.parametrize(
    "rotate",
    [
        *ROTATIONS,
        in_parts(lambda x: x.chunk(2, -1), lambda ab: torch.cat(ab, -1)),
        in_parts(lambda x: (x[..., ::2], x[..., 1::2]), lambda ab: torch.cat(ab, -1)),
        in_parts(lambda x: (x[..., ::2], x[..., 1::2]), lambda ab: torch.stack(ab, -1).flatten(-2)),
        by_complex_numbers,
    ],
)
def test_a_rotation(rotate):
    report = check(rotate, torch.randn(2, 3, 5, 8), torch.randn(5, 8), torch.randn(5, 8))
    assert report.replaced == {"rope": 1}


def test_a_rotation_the_other_way_round_is_left_alone():
    def rotate(x, cos, sin):
        return x * cos + torch.cat((-x[..., :4], x[..., 4:]), -1) * sin

    assert check(rotate, *torch.randn(3, 5, 8).unbind()).replaced == {}


def sdpa(q, k, v, **options):
    return functional.scaled_dot_product_attention(q, k, v, **options)


def repeated(x):
    return x[:, :2, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


ATTENTIONS = {
    "plain": lambda q, k, v, m: sdpa(q, k, v),
    "causal": lambda q, k, v, m: sdpa(q, k, v, is_causal=True, scale=0.3),
    "bias": lambda q, k, v, m: sdpa(q, k, v, attn_mask=m),
    "mask": lambda q, k, v, m: sdpa(q, k, v, attn_mask=m > -0.5),
    "groups": lambda q, k, v, m: sdpa(q, k[:, :2], v[:, :2], enable_gqa=True),
    "repeats": lambda q, k, v, m: sdpa(q, repeated(k), repeated(v)),
    "tiles": lambda q, k, v, m: sdpa(q, k[:, :2].repeat(1, 2, 1, 1), repeated(v)),
    "written out": lambda q, k, v, m: (q @ k.mT / 3 + m).softmax(-1) @ v,
    "filled": lambda q, k, v, m: (q @ k.mT * 0.2).masked_fill(m > 1, -math.inf).softmax(-1) @ v,
    "three axes": lambda q, k, v, m: sdpa(q[0], k[0], v[0], attn_mask=m),
    "batched": lambda q, k, v, m: torch.baddbmm(m, q[0], k[0].mT, alpha=0.3).softmax(2).bmm(v[0]),
    "unmasked": lambda q, k, v, m: torch.baddbmm(m, q[0], k[0].mT, beta=0).softmax(-1).bmm(v[0]),
}


@pytest.mark.parametrize("passes", [lo.graph.PASSES, []])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_the_same_from_us_and_from_the_host(name, passes):
    q, k, v = (torch.randn(2, 20, 4, 8).transpose(1, 2) for _ in range(3))
    report = check(ATTENTIONS[name], q, k, v, torch.randn(20, 20), passes=passes)
    assert report.replaced == ({"attention": 1} if passes else {})


@pytest.mark.parametrize(
    ("width", "key_heads", "reason"), [(32, 2, ""), (192, 8, ""), (256, 8, "wider than 192")]
)
def test_attention_is_claimed_unless_its_heads_are_wide(width, key_heads, reason):
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    k, v = torch.randn(2, 1, key_heads, 40, width).unbind()
    report = check(attend, torch.randn(1, 8, 1, width), k.clone(), v.clone())
    assert report.replaced == ({} if reason else {"attention": 1})
    assert reason in reasons(report, "attention")


@pytest.mark.parametrize("repeat", [repeated, lambda x: x[:, :2].repeat_interleave(2, 1)])
@pytest.mark.parametrize("writes_again", [False, True])
def test_a_written_cache_is_read_unrepeated_unless_it_is_written_again(repeat, writes_again):
    def step(q, keys, values, token, position):
        keys.index_copy_(2, position, token)
        values[:, :, position] = -token
        k, v = repeat(keys), repeat(values)
        if writes_again:
            values.mul_(2)
        return functional.scaled_dot_product_attention(q, k, v)

    q, token = torch.randn(1, 4, 1, 64), torch.randn(1, 2, 1, 64)
    keys, values = torch.randn(1, 2, 512, 64), torch.randn(1, 2, 512, 64)
    report = check(step, q, keys, values, token, torch.tensor([5]))
    assert report.replaced == {"attention": 1}
    assert ('label="fp32 [1, 512, 2, 64]"' in report.graphviz) != writes_again


def test_attention_that_ours_would_change_is_left_alone():
    q, k = torch.randn(1, 2, 16, 8), torch.randn(1, 2, 20, 8)
    report = check(lambda q, k: sdpa(q, k, k, is_causal=True), q, k)
    assert "unequal lengths" in reasons(report, "attention")
    report = check(lambda q, k: ((w := (q @ k.mT).softmax(-1)) @ k, w), q, k)
    assert reasons(report, "attention") == "a step inside it has another reader: the caller"
    for weigh in lambda s: s.softmax(2), lambda s: s.masked_fill(s > 1, -1e9).softmax(-1):
        report = check(lambda q, k: weigh(q @ k.mT) @ k, q, k)  # noqa: B023
        assert "unknown spelling" in reasons(report, "attention")


@pytest.mark.parametrize(
    ("channels", "side", "options", "reason"),
    [
        (32, 16, {"padding": 1}, ""),
        (32, 18, {"padding": "valid", "bias": False}, ""),
        (4, 16, {"padding": "same"}, "below 16 input channels"),
        (32, 4, {"padding": 1}, "below 4 tiles"),
        (32, 16, {"stride": 2}, "a stride"),
        (32, 16, {"groups": 2, "padding": "same"}, "a stride"),
    ],
)
def test_a_convolution_is_claimed_where_it_is_faster(channels, side, options, reason):
    model = nn.Conv2d(channels, 6, 3, **options).eval()
    report = check(model, torch.randn(1, channels, side, side))
    assert report.replaced == ({} if reason else {"conv2d_3x3": 1})
    assert reason in reasons(report, "conv2d_3x3")
    forced = check(model, torch.randn(1, channels, side, side), force=True)
    assert forced.replaced == ({} if reason == "a stride" else {"conv2d_3x3": 1})


def normed_and_rotated(kv, gamma, cos, sin, rotate=models.rotate_halves):
    latent, key = kv.split([16, 8], -1)
    return rms_norm(latent, gamma), rotate(key, cos, sin)


def by_slots(cache, index, latent, key):
    rows = cache.view(-1, 24)
    rows[:, :16][index.flatten()] = latent.flatten(0, 1)
    rows[:, 16:].index_copy_(0, index.flatten() % 24, key.flatten(0, 1))


def whole_rows(cache, index, latent, key):
    cache.view(-1, 1, 24)[index] = torch.cat([latent, key], -1).unsqueeze(2)


def by_pages(cache, index, latent, key):
    page, row = index // 12, index % 12
    cache[..., :16][page, row] = latent
    cache[..., 16:][page, row] = key


def by_positions(cache, index, latent, key):
    cache[:, index[1]] = torch.cat([latent, key], -1).to(cache.dtype)


def by_range(cache, index, latent, key):
    cache[:, 4:7, :16] = latent
    cache[:, 4:7, 16:] = key


def write_inputs():
    angles = torch.randn(2, 3, 8).unbind()
    index = torch.tensor([[20, -1, 15], [7, 0, 3]])
    return torch.randn(2, 12, 24), index, torch.randn(2, 3, 24), torch.randn(16), *angles


@pytest.mark.parametrize("passes", [lo.graph.PASSES, []])
@pytest.mark.parametrize("write", [whole_rows, by_pages, by_positions, by_range])
def test_a_cache_write(write, passes):
    def step(cache, index, *token):
        write(cache, index, *normed_and_rotated(*token))
        return cache.sum(1)

    report = check(step, *write_inputs(), passes=passes)
    assert report.replaced == ({"cache_write": 1} if passes else {})


def test_a_cache_is_read_after_its_write_whatever_its_strides():
    def step(cache, index, *token):
        by_range(cache, index, *normed_and_rotated(*token))
        return functional.layer_norm(cache.mT, [12])

    assert check(step, *write_inputs()).replaced == {"cache_write": 1, "layer_norm": 1}


def test_a_cast_that_loses_more_than_the_cache_does_is_kept():
    def step(cache, index, *token):
        latent, key = normed_and_rotated(*token)
        by_range(cache, index, latent.to(torch.int8), key)

    assert "cache_write" not in check(step, *write_inputs()).replaced


def test_torchs_group_norm_is_not_taken_for_ours():
    model = nn.Sequential(nn.GroupNorm(2, 8, eps=1e-6), nn.SiLU()).double().eval()
    assert check(model, torch.randn(1, 8, 8, 8).double()).replaced == {}


def test_writes_to_other_slots_are_not_fused():
    def step(cache, index, *token):
        by_slots(cache, index, *normed_and_rotated(*token))

    report = check(step, *write_inputs())
    assert report.replaced == {"rms_norm": 1, "rope": 1}
    assert "no write_rows fits" in reasons(report, "cache_write")


class MlaWrite(nn.Module):
    def __init__(self, rotate):
        super().__init__()
        self.rotate, self.project = rotate, nn.Linear(32, 24)
        self.gamma = nn.Parameter(torch.randn(16))
        self.register_buffer("latents", torch.zeros(24, 16))
        self.register_buffer("keys", torch.zeros(24, 8), persistent=False)

    def forward(self, hidden, cos, sin, slots):
        latent, key = self.project(hidden).split([16, 8], -1)
        self.latents[slots] = rms_norm(latent, self.gamma)
        self.keys[slots] = self.rotate(key.unsqueeze(1), cos[:, None], sin[:, None]).squeeze(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rotate", ROTATIONS)
def test_an_mla_layer_writes_its_buffers_in_one_operator(rotate, dtype):
    model, (cos, sin) = MlaWrite(rotate).to(dtype).eval(), torch.randn(2, 3, 2, 8).to(dtype)
    inputs = torch.randn(3, 2, 32).to(dtype), cos, sin, torch.tensor([[5, 1], [9, -2], [0, 3]])
    report = check(model, *inputs, tolerance=2e-5 if dtype == torch.float32 else 8e-3)
    assert report.replaced == {"cache_write": 1, "linear": 1}


@pytest.mark.parametrize("slot", [24, -25])
def test_a_slot_out_of_range_is_an_index_error_as_in_torch(slot):
    model, inputs = MlaWrite(models.rotate_halves).eval(), torch.randn(1, 48).split([32, 8, 8], 1)
    fast = lo.graph.optimize(model, (*inputs, torch.tensor([0])))
    with torch.no_grad(), pytest.raises(IndexError):
        fast(*inputs, torch.tensor([slot]))
    assert not model.latents.any()
    assert not model.keys.any()


def test_nothing_is_fused_over_another_reader_or_a_write():
    def read(x):
        normed = functional.layer_norm(x, [16])
        return functional.gelu(normed) + normed

    def written(x):
        total = x + x.flip(0)
        total[0] = 1
        return rms_norm(total, x[1])

    def written_inside(x):
        scale = variance(x).rsqrt()
        x.mul_(2)
        return x * scale

    x = torch.randn(4, 16)
    report = check(read, x)
    assert report.replaced == {"layer_norm": 1, "gelu": 1}
    assert reasons(report, "layer_norm_gelu") == "the result of layer_norm has another reader: add"
    assert check(written, x).replaced == {"rms_norm": 1}
    assert check(written_inside, x).replaced == {}
