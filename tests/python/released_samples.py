"""What the files in tests/released were made from. A change here would orphan those files.

The numbers come from NumPy's RandomState, whose stream is the same in every version.
"""

import zlib
from pathlib import Path

import numpy as np
import torch

from models import CACHE, small_model

LATENT_DIM, ROPE_DIM = 128, 32
SLOTS = np.array([3, 0, 2])  # of 2 pages of 2 rows


def _integers(bound, *shape):
    return np.random.RandomState(0).randint(-bound, bound + 1, shape)


# Every plain format holds these exactly, down to fp8_e5m2.
ROWS = _integers(7, len(SLOTS), LATENT_DIM + ROPE_DIM).astype(np.float32)

# On every instruction set, 70 output channels are some whole panels and a part of one.
TAPS = _integers(1, 70, 2, 3, 3).astype(np.float32)

# A PagedCache has seen this left-padded prompt, kept these sequences, and lost its last tokens.
PROMPT = torch.from_numpy(_integers(40, 2, 11) + 50)
MASK = (torch.arange(11) >= torch.tensor([[0], [5]])).long()
CALL = {"input_ids": PROMPT, "attention_mask": MASK, "position_ids": MASK.cumsum(1) - 1}
KEPT, CROPPED = torch.tensor([1, 0, 0]), 2
PAGED = [
    *(("youtu", format) for format in ("fp32", "fp16", "bf16", "int8_tiled", "fp8_ds_mla")),
    ("deepseek_v32", "fp32"),
]
PAGE_SIZE = 4


@torch.no_grad()
def fixed_model(family):
    """A model whose weights depend on their names alone, and on no library's initialisation."""
    model = small_model(family)
    for name, weight in model.named_parameters():
        random = np.random.RandomState(zlib.crc32(name.encode()))
        if weight.ndim == 1:
            values = random.uniform(0.5, 1.5, weight.shape)
        else:
            values = random.normal(0, weight.shape[-1] ** -0.5, weight.shape)
        weight.copy_(torch.from_numpy(values))
    return model


@torch.no_grad()
def cache_of(model):
    cache = model(**CALL)[CACHE]
    cache.batch_select_indices(KEPT)
    cache.crop(-CROPPED)
    return cache


def machine_line():
    """How version 1 of the tuning file names this kind of CPU."""
    first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    pairs = (line.partition(":")[::2] for line in first_cpu.splitlines())
    facts = {key.strip(): " ".join(value.partition("#")[0].split()) for key, value in pairs}
    keys = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
    return f"machine {', '.join(filter(None, map(facts.get, keys)))}".strip()
