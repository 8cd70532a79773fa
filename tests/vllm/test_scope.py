"""When the plug-in steps aside, and what it refuses."""

import os
import subprocess
import sys

import pytest
import transformers
from engines import assert_refused
from served_models import save, save_tokenizer

# vLLM settles on a platform once, so each case has an interpreter of its own.
REPORT = """
import sys
from vllm import platforms, version
{change}
import _latentops_vllm
print("chose", _latentops_vllm.platform(), "latentops" in sys.modules)
"""
OURS = "chose latentops.vllm.platform.LatentOpsPlatform False\n"
ASIDE = "chose None False\n"
HAS_GPU = "platforms.builtin_platform_plugins['cuda'] = lambda: 'vllm.platforms.cuda.CudaPlatform'"
UNTESTED = "version.__version__ = '0.99.0'"


def said(change="", **environment):
    command = [sys.executable, "-c", REPORT.format(change=change)]
    return subprocess.check_output(
        command, env=os.environ | environment, stderr=subprocess.STDOUT, text=True
    )


@pytest.mark.short
def test_it_steps_aside_in_silence_and_loads_nothing():
    assert said() == OURS
    assert said(HAS_GPU) == said(f"{HAS_GPU}; {UNTESTED}") == said(LATENTOPS_VLLM="0") == ASIDE


def test_another_plug_ins_platform_comes_first(tmp_path):
    """vLLM would stop if both answered."""
    (tmp_path / "other.py").write_text("def find(): return 'other.Platform'")
    (record := tmp_path / "other-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: other\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[vllm.platform_plugins]\nother = other:find\n")
    assert said(PYTHONPATH=str(tmp_path)) == ASIDE
    assert said(PYTHONPATH=str(tmp_path), VLLM_PLUGINS="latentops") == OURS


@pytest.mark.parametrize("release", ["0.99.0", "0.32.0", "0.36.1.dev5+g1234"])
def test_an_untested_release_gets_a_warning(release):
    change = f"version.__version__ = {release!r}"
    warning, choice = said(change).splitlines(keepends=True)
    assert choice == ASIDE
    assert f"tested with vLLM 0.33 to 0.36, and this is {release}." in warning
    assert said(change, LATENTOPS_VLLM="untested") == OURS


def test_a_mistyped_switch_is_named():
    assert said(LATENTOPS_VLLM="off").endswith(f"expected 0, 1 or untested, got 'off'\n{ASIDE}")


@pytest.mark.parametrize("variables", [{"VLLM_TARGET_DEVICE": "cpu"}, {}])
def test_it_serves_on_the_cpu_beside_hidden_gpus(tmp_path, variables):
    """With the one variable vLLM asks no platform plug-in; with the other it counts on Triton."""
    save(tmp_path)
    script = (
        "import sys, vllm\n"
        "llm = vllm.LLM(sys.argv[1], kv_cache_memory_bytes=1 << 24, max_model_len=64)\n"
        "llm.generate('w3 w4')"
    )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | variables
    log = subprocess.check_output([sys.executable, "-c", script, tmp_path], env=environment)
    assert b"dense attention in 3 layers" in log


def test_a_model_without_mla_is_refused_where_vllm_has_no_kernels(tmp_path):
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    assert_refused(tmp_path, "model_type: expected one of deepseek_v2, .* got llama")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_lora": True}, "--enable-lora: not supported"),
        ({"hf_overrides": {"rope_interleave": False}}, "rope_interleave in config.json"),
        ({"hf_overrides": {"attention_bias": True}}, "attention_bias in config.json"),
        ({"kv_cache_dtype": "fp8_ds_mla"}, r"rows of 512 \+ 64 values, got 128 \+ 16"),
        ({"quantization": "fp8", "dtype": "bfloat16"}, "--quantization: expected q4_0 or q8_0"),
    ],
)
def test_an_option_that_cannot_work_is_refused_by_name(tmp_path, options, message):
    save(tmp_path)
    assert_refused(tmp_path, message, **options)


def test_a_length_past_the_rotary_table_is_refused_at_the_start(tmp_path):
    save(tmp_path, max_position_embeddings=4096)  # YaRN's factor gives it 512.
    assert_refused(tmp_path, "--max-model-len: expected at most 512", max_model_len=513)


def test_a_stage_cannot_start_at_a_layer_without_an_indexer(tmp_path, capfd):
    save(tmp_path, "GLM-5")
    environment = {"VLLM_PP_LAYER_PARTITION": "1,2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    script = "import sys, vllm; vllm.LLM(sys.argv[1], pipeline_parallel_size=2, max_model_len=64)"
    assert subprocess.call([sys.executable, "-c", script, tmp_path], env=os.environ | environment)
    assert "expected stages that start at a layer with an indexer" in "".join(capfd.readouterr())


# The kernels are never called, so the wheel can pass for a CPU build. Arm needs no Triton.
CONFIGURE = """
import sys, vllm.platforms
vllm.platforms.vllm_version_matches_substr = lambda part: part == "cpu"
vllm.platforms.Platform.get_cpu_architecture = classmethod(lambda _: vllm.platforms.CpuArchEnum.ARM)
config = vllm.EngineArgs(sys.argv[1], max_model_len=64).create_engine_config()
print("\\n", type(vllm.platforms.current_platform).__name__)
print(config.parallel_config.worker_cls, config.parallel_config.distributed_executor_backend)
print(config.quant_config, config.compilation_config.mode, config.cache_config.block_size)
"""


def test_a_cpu_build_configures_a_model_without_mla_as_it_would_without_us(tmp_path):
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    (ours, *with_us), (stock, *without) = (
        subprocess.check_output(
            [sys.executable, "-c", CONFIGURE, tmp_path],
            env=os.environ | {"LATENTOPS_VLLM": switch},
            text=True,
        ).splitlines()[-3:]
        for switch in "10"
    )
    assert (ours.strip(), stock.strip()) == ("LatentOpsPlatform", "CpuPlatform")
    assert with_us == without
