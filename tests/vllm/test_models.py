"""Each architecture, cache format and type, against transformers."""

import pytest
from engines import engine
from served_models import (
    ALL_EXPERTS,
    ARCHITECTURES,
    assert_agrees,
    error_of_all,
    prompts_of,
    save,
)

LAYERS = 3
PUBLISHED_ROW = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}


def in_ci(names, *chosen):
    return [pytest.param(n, marks=[pytest.mark.short] * (n in chosen)) for n in names]


@pytest.mark.parametrize("architecture", in_ci(ARCHITECTURES, "V3.2"))
def test_it_is_transformers_model_in_chunks_and_in_mixed_batches(tmp_path, architecture):
    stock, prompts = save(tmp_path, architecture), prompts_of(1, 5, 23, 70, 300, 150)
    # Each long prompt takes several steps, which it shares with the others' decoding.
    with engine(tmp_path, max_num_batched_tokens=100, max_num_seqs=8, block_size=16) as served:
        answers, (calls,) = served.counted(prompts)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_agrees(stock, prompt, answer)
    assert calls["cache_write"] >= LAYERS * 5
    assert calls["moe"] >= (LAYERS - 1) * 12
    if hasattr(stock.config, "index_topk"):
        assert calls["sparse_mla_attention"] >= LAYERS * 12
        assert calls["lightning_indexer"] >= 2 * 12
    else:
        assert calls["attention"] >= LAYERS  # the expanded form
        assert calls["mla_prolog"] >= LAYERS * 5  # the replay


@pytest.mark.parametrize("block_size", [1, 7, 256])
def test_any_block_size_shares_a_prefix(tmp_path, block_size):
    stock, (shared, *ends) = save(tmp_path), prompts_of(260, 9, 40)
    with engine(tmp_path, block_size=block_size) as served:
        answers = [served.generate([shared + end])[0] for end in ends]
        assert served.on_workers("cache_rows") == [[(4 * (128 + 16), block_size)]]
    assert [each.cached for each in answers] == [0, 260 // block_size * block_size]
    for end, answer in zip(ends, answers, strict=True):
        assert_agrees(stock, shared + end, answer)


# A format's own rounding is in docs/latent-cache.md: 2.6% for e4m3 and 5.3% for e5m2. A layer's
# attention has about that error, and the logits of three layers less than twice as much.
@pytest.mark.parametrize(
    ("dtype", "cache", "row_bytes", "bound"),
    [
        ("bfloat16", "auto", 1152, 0.03),
        ("float16", "auto", 1152, 0.004),
        ("bfloat16", "fp8", 576, 0.06),
        ("float16", "fp8_e5m2", 576, 0.11),
        pytest.param("bfloat16", "fp8_ds_mla", 656, 0.06, marks=pytest.mark.short),
    ],
)
def test_each_type_and_cache_format(tmp_path, dtype, cache, row_bytes, bound):
    stock, prompts = save(tmp_path, **ALL_EXPERTS, **PUBLISHED_ROW), prompts_of(3, 40, 200)
    options = {"dtype": dtype, "kv_cache_dtype": cache, "max_num_batched_tokens": 128}
    with engine(tmp_path, **options, max_num_seqs=4, block_size=32) as served:
        answers, (calls,) = served.counted(prompts)
        assert served.on_workers("cache_rows") == [[(row_bytes, 32)]]
    assert error_of_all(stock, prompts, answers) < bound
    assert calls["mla_attention"] >= LAYERS * 11


def test_an_8_bit_cache_has_8_bit_indexer_keys(tmp_path):
    # All but two of a query's rows are selected, so that other choices change little.
    sizes = ALL_EXPERTS | PUBLISHED_ROW | {"index_head_dim": 128, "index_topk": 98}
    stock, prompts = save(tmp_path, "V3.2", **sizes), prompts_of(96, 97)
    with engine(tmp_path, dtype="bfloat16", kv_cache_dtype="fp8_ds_mla", block_size=64) as served:
        answers, (calls,) = served.counted(prompts, max_tokens=4)
        assert served.on_workers("cache_rows") == [[(128 + 4, 64), (656, 64)]]
    assert error_of_all(stock, prompts, answers) < 0.1
    assert calls["sparse_mla_attention"] >= LAYERS


def test_a_long_prompt_needs_no_more_memory_than_a_short_one(tmp_path):
    # Expanded at once, the keys and values of 6,000 tokens would take 1 GB.
    sizes = {"num_attention_heads": 128, "num_key_value_heads": 128, "num_hidden_layers": 1}
    sizes |= {"first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]}
    sizes |= {"qk_nope_head_dim": 128, "v_head_dim": 128, "qk_rope_head_dim": 64}
    save(tmp_path, "GLM-4.7-Flash", **sizes, max_position_embeddings=8192)
    peaks = []
    with engine(tmp_path, max_model_len=8192, max_num_batched_tokens=512) as served:
        for prompt in prompts_of(1024, 6000):
            served.on_workers("peak_memory")
            served.generate([prompt], max_tokens=1)
            peaks += served.on_workers("peak_memory")
    assert peaks[1] - peaks[0] < 200e6
