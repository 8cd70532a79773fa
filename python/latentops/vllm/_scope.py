"""Says which models, and which of vLLM's options, the plug-in serves."""

import importlib.util
import json
from typing import Any

from vllm import platforms

from latentops._models.scaled import KNOWN_SCHEMES, is_known_scheme

WORKER = "latentops.vllm.worker.LatentOpsWorker"
FORMATS_AT_LOAD = "q4_0", "q8_0"
# vLLM's names for a cache's format, and ours. None is the type of the cache's own tensor.
CACHE_FORMATS: dict[str, Any] = {
    "auto": None,
    "bfloat16": None,
    "float16": None,
    "fp8": "fp8_e4m3fn",
    "fp8_e4m3": "fp8_e4m3fn",
    "fp8_e5m2": "fp8_e5m2",
    "fp8_ds_mla": "fp8_ds_mla",
}
_MODEL_TYPES = (
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "kimi_k2",
)
_SPECULATION = "ngram", "mtp"


def is_cpu_build() -> bool:
    """Whether vLLM has CPU kernels of its own. The wheel on PyPI has none."""
    return bool(platforms.vllm_version_matches_substr("cpu"))


def has_v1_runner() -> bool:
    """vLLM's Model Runner V1, the only one that speculates without Triton, was removed in 0.34."""
    return importlib.util.find_spec("vllm.v1.worker.cpu_model_runner") is not None


def scheme_of(model_config: Any) -> dict[str, Any] | None:
    """Return the checkpoint's quantization_config."""
    scheme: dict[str, Any] | None = model_config.model_arch_config.quantization_config
    return scheme


def why_weights_are_not_ours(model_config: Any) -> str | None:
    if (scheme := scheme_of(model_config)) is not None and not is_known_scheme(scheme):
        return f"quantization_config: expected {KNOWN_SCHEMES}, got {json.dumps(scheme):.300}"
    method = model_config.quantization
    is_at_load = scheme is None and method not in (None, *FORMATS_AT_LOAD)
    if is_at_load or model_config.quantization_config is not None:
        return f"--quantization: expected {' or '.join(FORMATS_AT_LOAD)}, got {method}"
    return None


def why_model_is_not_ours(model_config: Any) -> str | None:
    text = model_config.hf_text_config
    if (kind := text.model_type) not in _MODEL_TYPES:
        return f"model_type: expected one of {', '.join(_MODEL_TYPES)}, got {kind}"
    # vLLM's classes for these models would ignore both, and give wrong tokens.
    for name, usual in (("attention_bias", False), ("rope_interleave", True)):
        if bool(getattr(text, name, usual)) != usual:
            return f"{name} in config.json: expected {usual}, got {not usual}"
    return None if model_config.use_mla else "MLA: expected it to be on, got VLLM_MLA_DISABLE"


def why_options_are_not_ours(config: Any) -> str | None:
    parallel, text = config.parallel_config, config.model_config.hf_text_config
    unsupported = {
        "--enable-lora": config.lora_config is not None,
        "--kv-transfer-config": config.kv_transfer_config is not None,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--enable-eplb": parallel.enable_eplb,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--worker-cls": parallel.worker_cls not in ("auto", WORKER),
        "--model-impl": config.model_config.model_impl not in ("auto", "vllm"),
        "--attention-backend": config.attention_config.backend is not None,
    }
    if given := [flag for flag, is_given in unsupported.items() if is_given]:
        return f"{given[0]}: not supported"
    if (cache := config.cache_config.cache_dtype) not in CACHE_FORMATS:
        return f"--kv-cache-dtype: expected one of {', '.join(CACHE_FORMATS)}, got {cache}"
    latent, rope = text.kv_lora_rank, text.qk_rope_head_dim
    if cache == "fp8_ds_mla" and (latent, rope) != (512, 64):  # vLLM allots any row 656 bytes.
        return f"--kv-cache-dtype: fp8_ds_mla needs rows of 512 + 64 values, got {latent} + {rope}"
    speculation = config.speculative_config
    return None if speculation is None else _why_not_to_speculate(speculation)


def _why_not_to_speculate(speculation: Any) -> str | None:
    if not has_v1_runner() and not is_cpu_build():
        return "--speculative-config: with the wheel from PyPI it needs vLLM 0.33"
    if speculation.method not in _SPECULATION:
        expected = " or ".join(_SPECULATION)
        return f"--speculative-config: expected the method {expected}, got {speculation.method}"
    if (rule := speculation.rejection_sample_method) != "standard":
        return f"--speculative-config: expected the standard rejection_sample_method, got {rule}"
    return None
