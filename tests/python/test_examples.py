"""The examples, and the code in the manual, run against the installed package."""

import copy
import re
import runpy
import shlex
import shutil
import sys
from types import SimpleNamespace

import diffusers
import numpy as np
import PIL.Image
import pytest
import tokenizers
import torch
import transformers
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek_v3

import graph_models
import latentops as lo
import models
from support import ROOT, run

EXPECTED = """\
latent: 1.00 -2.00 3.00 -4.00
key: -2.00 -4.00 1.00 3.00
refused: [kv_rmsnorm_rope_cache] index: expected values below 8, the cache's slots, got 8 at \
position 0
"""


@pytest.mark.parametrize("language", ["c", "cpp"])
def test_an_example_builds_shared_and_static(language, tmp_path):
    source = ROOT / "examples" / language
    run("cmake", "-G", "Ninja", "-S", source, "-B", tmp_path, f"-Dlatentops_DIR={lo.cmake_dir()}")
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "write_cache") == EXPECTED
    assert run(tmp_path / "write_cache_static") == EXPECTED
    if language == "cpp":
        printed = run(tmp_path / "graph")
        assert "2 x group_norm_silu" in printed
        assert printed.endswith("same results: yes\n")


def test_the_c_example_links_by_name(tmp_path):
    source, program = ROOT / "examples" / "c" / "write_cache.c", tmp_path / "program"
    libraries = lo.pkg_config_dir().parent
    folders = [f"-I{libraries.parent}/include", f"-L{libraries}"]
    run("cc", source, *folders, "-llatentops", "-o", program)
    assert run(program, LD_LIBRARY_PATH=str(libraries)) == EXPECTED


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="this machine lacks pkg-config")
def test_the_c_example_links_through_pkg_config(tmp_path):
    source, program = ROOT / "examples" / "c" / "write_cache.c", tmp_path / "program"
    folder = run(sys.executable, "-m", "latentops", "pkg-config-dir").strip()
    flags = run("pkg-config", "--cflags", "--libs", "latentops", PKG_CONFIG_PATH=folder)
    run("cc", source, *shlex.split(flags), "-o", program)
    assert run(program) == EXPECTED


def test_the_int8_example_is_within_half_a_step():
    assert run(sys.executable, ROOT / "examples" / "int8_cache.py") == "largest error: 0.02\n"


def test_continuous_batching_gives_each_request_what_transformers_does():
    example = SimpleNamespace(**runpy.run_path(ROOT / "examples" / "continuous_batching.py"))
    config = transformers.DeepseekV3Config(
        hidden_size=example.HIDDEN,
        num_attention_heads=example.HEADS,
        num_key_value_heads=example.HEADS,
        q_lora_rank=example.Q_RANK,
        kv_lora_rank=example.LATENT,
        v_head_dim=example.VALUE,
        max_position_embeddings=40 * 4096,
        attn_implementation="eager",
        **copy.deepcopy(example.CONFIG),
    )
    assert config.rope_parameters["rope_type"] == "yarn"
    stock = deepseek_v3.DeepseekV3Attention(config, 0).double()
    rotary = deepseek_v3.DeepseekV3RotaryEmbedding(config)
    names = {
        "q_a_proj": "q_a",
        "q_a_layernorm": "q_gamma",
        "q_b_proj": "q_b",
        "kv_a_proj_with_mqa": "kv_a",
        "kv_a_layernorm": "kv_gamma",
        "kv_b_proj": "kv_b",
        "o_proj": "o",
    }
    stock.load_state_dict(
        {f"{key}.weight": torch.tensor(getattr(example.layer, name)) for key, name in names.items()}
    )

    assert all(count > 0 for count in example.counts.values()), example.counts
    assert len(example.counts) == 4
    assert len({tuple(request.tokens) for request in example.finished}) == 8
    for request in example.finished:
        x = torch.tensor(example.embeddings[request.tokens]).double()[None]
        mask = torch.full((request.length, request.length), -torch.inf).triu(1)
        expected = stock(x, rotary(x, torch.arange(request.length)[None]), mask)[0][0].detach()
        assert request.length - 2 in request.results
        got = np.stack(list(request.results.values()))
        np.testing.assert_allclose(got, expected[list(request.results)], rtol=0, atol=2e-5)


@pytest.mark.parametrize("example", ["torch_compile", "torch_npu_on_cpu"])
def test_a_torch_example_writes_its_rows(example):
    printed = run(sys.executable, ROOT / "examples" / f"{example}.py")
    assert printed.splitlines()[-1] == "rows written: 64"


@pytest.fixture
def model_folder(tmp_path):
    words = {f"w{number}": number for number in range(models.VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    models.small_model("youtu").save_pretrained(tmp_path)
    return tmp_path


def test_the_generate_example_prints_the_stock_models_text(model_folder):
    example = ROOT / "examples" / "generate.py"
    printed = run(sys.executable, example, model_folder, "w5 w9 w7", "--max-new-tokens=10")
    ids = models.generate(
        models.small_model("youtu"), input_ids=torch.tensor([[5, 9, 7]])
    ).sequences
    assert " ".join(f"w{number}" for number in ids[0, 3:]) in printed.splitlines()


def test_the_text_to_image_example_draws_the_stock_pipelines_picture(tmp_path):
    words = {"<|startoftext|>": 0, "a</w>": 1, "<|endoftext|>": 2}
    pipeline = diffusers.StableDiffusionPipeline(
        graph_models.small_vae(),
        graph_models.small_text_encoder(),
        transformers.CLIPTokenizer(words, [], model_max_length=77),
        graph_models.small_unet(),
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        None,
        None,
        requires_safety_checker=False,
    )
    pipeline.save_pretrained(tmp_path)
    example, output = ROOT / "examples" / "text_to_image.py", tmp_path / "image.png"
    assert "conv2d_3x3" in run(
        sys.executable, example, tmp_path, "a", "--steps=3", f"--output={output}"
    )
    expected = pipeline("a", num_inference_steps=3, generator=torch.Generator().manual_seed(0))
    difference = np.asarray(PIL.Image.open(output), int) - np.asarray(expected.images[0], int)
    assert np.abs(difference).max() <= 1


def test_the_readmes_python_runs():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert "The capital of France is Paris." in run(sys.executable, "-c", "\n".join(blocks))


@pytest.mark.parametrize(
    ("page", "shape"),
    [
        ("diffusion.md", "(1, 64, "),
        ("graph.md", "(1, 9, 384)"),
        ("mla-layer.md", "(1, 2048)"),
        ("deepseek-v4.md", "(1, 64, 512)"),
    ],
)
def test_a_pages_first_example_runs(page, shape):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]
    assert shape in run(sys.executable, "-c", f"{code}\nprint(tuple(out.shape))")
