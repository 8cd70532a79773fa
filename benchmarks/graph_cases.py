"""Whole models: Stable Diffusion 1.5's three, with random weights, and two pretrained ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import diffusers
import torch
import transformers

_DIFFUSERS: Any = diffusers
_TRANSFORMERS: Any = transformers


@dataclass
class Case:
    name: str
    model: torch.nn.Module
    inputs: dict[str, Any]
    at_least: float  # the target for our speed over eager's
    peers: tuple[str, ...] = ("eager", "torch.compile")
    options: dict[str, Any] = field(default_factory=dict)
    is_convolutional: bool = False
    most_memory: float | None = None  # the target for our peak over eager's


def text_encoder() -> Case:
    config = _TRANSFORMERS.CLIPTextConfig(
        hidden_size=768, intermediate_size=3072, num_attention_heads=12, eos_token_id=2
    )
    inputs = {"input_ids": torch.randint(49408, (2, 77))}
    return Case("Text encoder", _TRANSFORMERS.CLIPTextModel(config), inputs, 1)


def unet() -> Case:
    """One step for an image of 512 x 512, with and without the prompt."""
    inputs = {
        "sample": torch.randn(2, 4, 64, 64),
        "timestep": torch.tensor(500),
        "encoder_hidden_states": torch.randn(2, 77, 768),
    }
    model = _DIFFUSERS.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    return Case(
        "UNet, one step",
        model,
        inputs,
        1.7,
        options={"constant": ["encoder_hidden_states"]},
        most_memory=1.3,
        is_convolutional=True,
    )


def vae_decoder() -> Case:
    model = _DIFFUSERS.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    return Case(
        "VAE decoder",
        model.decoder,
        {"sample": torch.randn(1, 4, 64, 64)},
        1.4,
        is_convolutional=True,
    )


def gpt2(tokens: int = 256) -> Case:
    model = _TRANSFORMERS.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    return Case(
        "GPT-2" + ", one token" * (tokens == 1),
        model,
        {"input_ids": torch.randint(50257, (1, tokens)), "use_cache": False},
        1,
        ("eager",),
    )


def whisper() -> Case:
    model = _TRANSFORMERS.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    inputs = {
        "input_features": torch.randn(1, 80, 3000) / 2,
        "decoder_input_ids": torch.randint(50257, (1, 32)),
        "use_cache": False,
    }
    return Case("Whisper tiny", model, inputs, 1, ("eager",))


CASES: dict[str, Callable[[], Case]] = {
    "encoder": text_encoder,
    "unet": unet,
    "vae": vae_decoder,
    "gpt2": gpt2,
    "gpt2-token": lambda: gpt2(tokens=1),
    "whisper": whisper,
}
