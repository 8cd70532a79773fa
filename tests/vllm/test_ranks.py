"""Two ranks on loopback, through vLLM's own parallelism, against transformers and against one."""

import numpy as np
import pytest
from engines import engine
from served_models import ALL_EXPERTS, assert_agrees, error_of_all, prompts_of, save

from folders import quantise_folder

# vLLM would give each rank a NUMA node of its own.
ONE_NODE = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
CHUNKED = {"max_num_batched_tokens": 100, "max_num_seqs": 8}
TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("V3", TENSOR),
        ("V3", PIPELINE),
        ("V2-Lite", TENSOR | {"enable_expert_parallel": True}),
        ("V3.2", TENSOR),
    ],
)
def test_two_ranks_generate_what_one_does(tmp_path, architecture, options):
    stock, prompts = save(tmp_path, architecture), prompts_of(2, 30, 250)
    with engine(tmp_path, **CHUNKED) as served:
        alone = served.generate(prompts)
    with engine(tmp_path, ONE_NODE, **CHUNKED, **options) as served:
        answers, calls = served.counted(prompts)
    for prompt, answer, expected in zip(prompts, answers, alone, strict=True):
        assert answer.tokens == expected.tokens
        np.testing.assert_allclose(answer.log_probabilities, expected.log_probabilities, atol=1e-4)
        assert_agrees(stock, prompt, answer)
    assert [each["moe"] >= 12 and each["cache_write"] >= 3 for each in calls] == [True, True]
    if options is PIPELINE:
        assert all(each["mla_prolog"] >= 9 for each in calls)


@pytest.mark.parametrize(("scheme", "bound"), [("fp8_block", 0.03), ("int4_g32", 0.05)])
def test_scales_are_cut_with_their_values(tmp_path, scheme, bound):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 256}
    sizes |= {"qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 128}
    save(tmp_path, **ALL_EXPERTS, **sizes)
    stock, prompts = quantise_folder(tmp_path, scheme), prompts_of(4, 90)
    with engine(tmp_path, ONE_NODE, dtype="bfloat16", **TENSOR) as served:
        assert error_of_all(stock, prompts, served.generate(prompts)) < bound


@pytest.mark.parametrize("options", [TENSOR, PIPELINE])
def test_a_step_sends_what_the_manual_says(tmp_path, options):
    stock = save(tmp_path, vocab_size=128)
    layers, row_bytes, steps = stock.config.num_hidden_layers, 4 * stock.config.hidden_size, 5
    with engine(tmp_path, ONE_NODE, **options) as served:
        served.on_workers("watch_traffic")
        served.generate(prompts_of(1), max_tokens=steps)
        first, _ = served.on_workers("traffic")
    if options is TENSOR:
        reduced = ["all_reduce", row_bytes, steps * (2 * layers + 1)]
        assert first == [reduced, ["all_gather_into_tensor", 4 * 128, steps]]
    else:
        assert ["isend", row_bytes, 2 * steps] in first


def test_ranks_know_that_they_share_a_host(tmp_path):
    save(tmp_path)
    with engine(tmp_path, ONE_NODE, **TENSOR) as served:
        assert served.on_workers("replies_through_shared_memory") == [True, True]
