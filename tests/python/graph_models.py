"""Small models for the graph optimiser's tests, and the comparison with eager mode."""

import copy

import diffusers
import torch
import transformers
from torch import nn
from torch.utils import _pytree as pytree

import latentops as lo


def randomised(model):
    """Norms start with weights of 1 and biases of 0, which would hide a mix-up."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def assert_same(got, expected, tolerance=2e-5):
    """The structure, types and strides must be equal, and the values near in relative L2 error."""
    got, got_structure = pytree.tree_flatten(got)
    expected, expected_structure = pytree.tree_flatten(expected)
    assert got_structure == expected_structure
    for a, b in zip(got, expected, strict=True):
        if not isinstance(b, torch.Tensor):
            assert a == b
            continue
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a.is_contiguous() or not b.is_contiguous()
        assert (a.double() - b.double()).norm() <= tolerance * b.double().norm()


def check(model, *args, tolerance=2e-5, kwargs=None, **options):
    """Compare two calls with eager mode, written inputs and buffers too. Return the report."""
    kwargs = kwargs or {}
    twin = copy.deepcopy(model) if isinstance(model, nn.Module) else model
    twin_args, twin_kwargs = copy.deepcopy((args, kwargs))
    fast = lo.graph.optimize(model, args, kwargs, **options)
    with torch.no_grad():
        for _ in range(2):
            assert_same(fast(*args, **kwargs), twin(*twin_args, **twin_kwargs), tolerance)
            assert_same((args, kwargs), (twin_args, twin_kwargs), tolerance)
    if isinstance(model, nn.Module):
        assert_same(dict(model.named_buffers()), dict(twin.named_buffers()), tolerance)
    return fast.report


def reasons(report, op):
    return " | ".join(miss.reason for miss in report.near_misses if miss.op == op)


def rms_norm(x, gamma):
    wide = x.float()
    return gamma * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotate_halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat((-b, a), -1) * sin


def rotate_pairs(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def rotate_pairs_to_halves(x, cos, sin):
    in_order = x.unflatten(-1, (-1, 2)).transpose(-1, -2).reshape(x.shape)
    return rotate_halves(in_order, cos, sin)


class Block(nn.Module):
    """A residual block with a prompt, as in a diffusion model."""

    def __init__(self, channels=32):
        super().__init__()
        self.norms = nn.ModuleList(nn.GroupNorm(4, channels) for _ in range(2))
        self.convs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.project = nn.Linear(8, channels)

    def forward(self, x, prompt):
        h = x + self.project(prompt)[:, :, None, None]
        for norm, conv in zip(self.norms, self.convs, strict=True):
            h = conv(nn.functional.silu(norm(h)))
        return x + h


def block_inputs(side=16):
    """From a side of 14, the convolutions' weights are worth packing."""
    return torch.randn(3, 32, side, side), torch.randn(3, 8)


def small_text_encoder():
    config = transformers.CLIPTextConfig(
        vocab_size=99, hidden_size=32, intermediate_size=64, num_hidden_layers=2, eos_token_id=2
    )
    return randomised(transformers.CLIPTextModel(config))


SMALL_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "vocab_size": 99,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def small_llama(attention="sdpa"):
    config = transformers.LlamaConfig(**SMALL_DECODER, attn_implementation=attention)
    return randomised(transformers.LlamaForCausalLM(config))


def small_bert():
    config = transformers.BertConfig(**SMALL_DECODER, max_position_embeddings=1100)
    return randomised(transformers.BertModel(config))


def small_unet():
    model = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=4,
    )
    return randomised(model)


def small_vae():
    model = diffusers.AutoencoderKL(
        block_out_channels=(32, 32),
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
    )
    return randomised(model)


def operators_run(call):
    with lo.profile() as profile:
        call()
    return [each.op for each in profile.calls]


def plans_of(fast):
    return fast._planner.plans_made


def step_fused(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()
