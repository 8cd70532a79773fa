"""GGUF files with DeepSeek-V2-Lite's sizes and random weights."""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import transformers
from numpy.typing import NDArray

import gguf_writer

_POOL_VALUES = 1 << 22
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "mscale": 0.707,
    "mscale_all_dim": 0.707,
}


def v2_lite(is_whole: bool) -> Any:
    """The whole model, or its dense layer and two with experts, and a vocabulary in proportion.

    ik_llama.cpp takes a direct query projection only with 26 or 27 layers. So the cut model has a
    low-rank one of about the same size.
    """
    sizes: dict[str, Any] = {
        "num_hidden_layers": 27 if is_whole else 3,
        "vocab_size": 102400 if is_whole else 8192,
        "q_lora_rank": None if is_whole else 1280,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "intermediate_size": 10944,
        "moe_intermediate_size": 1408,
        "first_k_dense_replace": 1,
        "num_experts_per_tok": 6,
        "max_position_embeddings": 163840,
        "rope_parameters": dict(_YARN),
    }
    return transformers.DeepseekV2Config(**sizes)


def write_random(path: Path, config: Any, format: str) -> None:
    """Each matrix is a stretch of one pool of blocks, which is quantised only once."""
    random, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[format.upper()]
    floats = 0.02 * random.standard_normal((_POOL_VALUES // 32, 32), np.float32)
    blocks = gguf.quantize(floats, kind).view(np.uint8)
    # Tensors of one size share their memory here, so that a model of 9 GB can be written in less.
    pool = np.resize(
        blocks,
        (
            max(map(math.prod, gguf_writer.shapes_of(config, True).values())) // 32 + len(blocks),
            blocks.shape[1],
        ),
    )

    def contents(name: str, shape: tuple[int, ...]) -> tuple[Any, NDArray[Any]]:
        if len(shape) == 1:
            return gguf.GGMLQuantizationType.F32, np.ones(shape, np.float32)
        if "gate_inp" in name:
            return gguf.GGMLQuantizationType.F32, 0.02 * random.standard_normal(shape, np.float32)
        first = random.integers(len(blocks))
        return kind, pool[first : first + math.prod(shape) // 32].reshape(*shape[:-1], -1)

    gguf_writer.write(path, config, contents)
