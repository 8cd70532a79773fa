"""Our logits and tokens beside llama.cpp's own, from the same GGUF file."""

import unicodedata

import llama_cpp
import numpy as np
import pytest
import torch

from checkpoints import ARCHITECTURES, model_of, tokenizer_metadata, write_gguf
from latentops.transformers import load, load_tokenizer
from models import error_of, logits_in_chunks, tokens
from support import ROOT

TEXTS = [
    *(ROOT / "docs" / "operators.md").read_text().splitlines(keepends=True)[:80],
    "I'VE 12345 HelloWorld's 中文ab, ok!\n\n  x  ",
    "Привет, МИР! こんにちは カタカナ 한국어 ქართული հայերեն नमस्ते 🙂🙂\r\n\t\tdone \n",
]


def their_logits(path, ids):
    f32 = {"type_k": 0, "type_v": 0}
    model = llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, verbose=False, **f32)
    model.eval(ids[0].tolist())
    return torch.from_numpy(np.array(model.scores[: ids.shape[1]]))[None]


def file_of(folder, architecture, kind, splits_kv_b, **changes):
    metadata = tokenizer_metadata("glm4" if architecture == "GLM" else "deepseek-v3", ["a b"])
    if architecture == "V2-Lite":  # llama.cpp knows it by its layers.
        changes["num_hidden_layers"] = 27
    model = model_of(architecture, vocab_size=len(metadata["tokenizer.ggml.tokens"]), **changes)
    options = {"metadata": metadata, "splits_kv_b": splits_kv_b}
    return write_gguf(folder / "model.gguf", model, lambda name: kind, **options)


@pytest.mark.parametrize("splits_kv_b", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_in_floats(tmp_path, architecture, splits_kv_b):
    # llama.cpp ranks V2's groups of experts as V3 does. V2 itself, and we, take each one's best.
    groups = {"n_group": 1, "topk_group": 1} if architecture == "V2" else {}
    path, ids = file_of(tmp_path, architecture, "F32", splits_kv_b, **groups), tokens(1, 100)
    ours = logits_in_chunks(load(path, cache_format="fp32"), ids, [97, 1, 1, 1])[0]
    assert error_of(ours, their_logits(path, ids)) < 1e-4


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_logits_in_blocks(tmp_path, kind):
    experts = {"n_routed_experts": 3, "n_group": 1, "topk_group": 1}  # all are chosen
    path, ids = file_of(tmp_path, "V3", kind, True, **experts), tokens(1, 100)
    ours = logits_in_chunks(load(path), ids, [97, 1, 1, 1])[0]
    assert error_of(ours, their_logits(path, ids)) < 0.045  # Each rounds x to 8 bits.


@pytest.mark.parametrize("kind", ["deepseek-llm", "deepseek-v3", "kimi-k2", "glm4"])
def test_tokens(tmp_path, kind):
    metadata = tokenizer_metadata(kind, TEXTS + 20 * TEXTS[-2:])
    model = model_of("V3", vocab_size=len(metadata["tokenizer.ggml.tokens"]))
    path = write_gguf(tmp_path / "model.gguf", model, metadata=metadata)
    ours, theirs = load_tokenizer(path), llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    for text in TEXTS:
        # Unlike llama.cpp, Kimi's own pattern starts a word at a capital, and keeps marks in it.
        if kind == "kimi-k2":
            text = "".join(c for c in text.lower() if not unicodedata.category(c).startswith("M"))
        expected = theirs.tokenize(text.encode(), add_bos=False)
        assert ours.encode(text, add_special_tokens=False) == expected, text
