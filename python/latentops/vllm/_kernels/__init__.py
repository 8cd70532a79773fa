"""The small kernels around a model that vLLM's wheel on PyPI has only for GPUs.

They keep the runner's books and sample tokens, with work that grows with the batch and not with the
model. So NumPy is fast enough. Each takes the arguments that vLLM passes, in its order.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.sample.ops import topk_topp_sampler

from latentops.vllm._kernels import batches, sampling, speculation
from latentops.vllm._scope import has_v1_runner, is_cpu_build

# Under their names in torch.ops._C.
_OPERATORS: dict[str, Callable[..., Any]] = {
    # A rank's threads are bound to one NUMA node, and its pages land where they are first written.
    "init_cpu_memory_env": lambda nodes: None,
    # The runner of 0.33.
    "greedy_argmax": sampling.most_likely,
    "fused_gumbel_argmax": sampling.draw_with_seeds,
    # The runner of 0.34 and later.
    "apply_logit_bias_cpu": sampling.apply_logit_bias,
    "combine_sampled_and_draft_tokens_cpu": batches.write_decode_tokens,
    "compute_slot_mapping_cpu": batches.write_slots,
    "cpu_topk_sampling": sampling.keep_top,
    "cpu_topk_topp_exact": sampling.keep_top,
    "cpu_topk_topp_sampling": sampling.keep_top,
    "cpu_topp_sampling": lambda logits, top_p: sampling.keep_top(logits, None, top_p),
    "gather_block_table_cpu": batches.gather_block_table,
    "get_prompt_logprobs_token_ids_cpu": batches.next_prompt_tokens,
    "gumbel_sample_cpu": sampling.sample,
    "post_update_cpu": batches.record_sampled_tokens,
    "prepare_pos_seq_lens_cpu": batches.write_positions,
    "prepare_prefill_inputs_cpu": batches.write_prompt_tokens,
}
# The Triton kernels of 0.33's runner, under their paths in vllm.v1.
_TRITON_KERNELS: dict[str, Callable[..., Any]] = {
    "worker.block_table.ComputeSlotMappingKernel.kernel": batches.write_slots_in_order,
    "sample.rejection_sampler.expand_kernel": speculation.repeat_for_drafts,
    "sample.rejection_sampler.rejection_greedy_sample_kernel": speculation.verify_greedily,
    "sample.rejection_sampler.rejection_random_sample_kernel": speculation.verify_at_random,
    "sample.rejection_sampler.sample_recovered_tokens_kernel": speculation.draw_replacements,
    "spec_decode.utils.eagle_prepare_inputs_padded_kernel": speculation.find_last_accepted,
    "spec_decode.utils.eagle_prepare_next_token_padded_kernel": speculation.find_next_tokens,
    "spec_decode.utils.eagle_step_slot_mapping_metadata_kernel": speculation.advance_drafter,
}


def _array_of(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    # NumPy has no bf16. Only logits come in it, and only where they are not written.
    return (value.float() if value.dtype is torch.bfloat16 else value).numpy()


def _on_tensors(kernel: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(kernel)
    def call(*arguments: Any) -> Any:
        result = kernel(*map(_array_of, arguments))
        return torch.from_numpy(result) if isinstance(result, np.ndarray) else result

    return call


def _keep_top(logits: torch.Tensor, top_k: Any, top_p: Any, **options: Any) -> torch.Tensor:
    logits = logits.float()
    _on_tensors(sampling.keep_top)(logits, top_k, top_p)
    return logits


@functools.cache
def supply() -> None:
    """Add only what is missing. An x86 CPU build lacks those of the runner without Triton."""
    for name, kernel in _OPERATORS.items():
        if not hasattr(torch.ops._C, name):
            setattr(torch.ops._C, name, _on_tensors(kernel))
    if has_v1_runner() and not is_cpu_build():
        # vLLM's own sorts in torch, and fails on the empty logits of a step without drafts.
        topk_topp_sampler.apply_top_k_top_p_pytorch = _keep_top
        kernels = _TRITON_KERNELS.items()
        register_kernels({f"vllm.v1.{path}": _on_tensors(kernel) for path, kernel in kernels})
