"""vLLM's CPU worker, which puts our kernels into the model once it is loaded."""

import logging
from collections import Counter
from contextlib import nullcontext
from typing import Any

from vllm.platforms import current_platform
from vllm.utils.cpu_resource_utils import (
    get_allowed_cpu_list,
    get_memory_node_info,
    get_visible_memory_node,
)
from vllm.v1.worker.cpu_worker import CPUWorker

import latentops as lo
from latentops.vllm._kernels import supply
from latentops.vllm._loading import loading_packed
from latentops.vllm._modules import take_over
from latentops.vllm._replay import install_replay
from latentops.vllm._scope import has_v1_runner
from latentops.vllm._weights import PackedWeights

logger = logging.getLogger("vllm.latentops")


def _formats_in(model: Any) -> str:
    sizes: Counter[str] = Counter()
    for value in (value for module in model.modules() for value in vars(module).values()):
        if isinstance(value, lo.PackedWeight):
            sizes[value.format] += value.nbytes
    return " and ".join(f"{size / 1e9:.3g} GB of {format}" for format, size in sizes.most_common())


class LatentOpsWorker(CPUWorker):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        supply()
        super().__init__(*arguments, **options)
        # vLLM tells which ranks share a host from the number of devices, and counts all CPUs as
        # one. Several hosts with more than one rank each would then fail to start.
        current_platform.device_count = lambda: self.parallel_config.local_world_size

    def load_model(self, **options: Any) -> None:
        config = self.vllm_config
        is_packed = isinstance(config.quant_config, PackedWeights)
        with loading_packed(config.model_config) if is_packed else nullcontext():
            super().load_model(**options)

        model = self.model_runner.get_model()
        if has_v1_runner():
            # A later stage's inputs. That runner makes them in its warm-up, which we never need.
            self.model_runner.intermediate_tensors = model.make_empty_intermediate_tensors(
                self.model_runner.max_num_tokens, config.model_config.dtype, self.device
            )
        attentions = take_over(model, config.model_config)
        for name in ("drafter", "speculator"):  # in vLLM's runners V1 and V2
            if draft := getattr(getattr(self.model_runner, name, None), "model", None):
                take_over(draft, config.model_config)
        has_replay = is_packed and install_replay(model, attentions, config)

        kind = "dense" if attentions[0].sizes.top_k is None else "sparse"
        taken = [f"{kind} attention in {len(attentions)} layers"]
        taken += [f"linear layers and experts from {_formats_in(model)}"] * is_packed
        taken += ["decode steps as one native call"] * has_replay
        logger.info("latentops %s (%s) runs %s", lo.__version__, lo.info()["isa"], "; ".join(taken))

    def sample_tokens(self, grammar_output: Any) -> Any:
        """Hide the seeded generators of the requests that are still within their prompts.

        vLLM 0.33 draws a token for these too, and then rewinds the generator, as only CUDA's allow.
        """
        if not hasattr(self.model_runner, "discard_request_mask"):  # Only its runner V1 has that.
            return super().sample_tokens(grammar_output)
        generators = self.model_runner.input_batch.generators
        is_mid_prompt = self.model_runner.discard_request_mask.np
        hidden = {row: generators.pop(row) for row in list(generators) if is_mid_prompt[row]}
        try:
            return super().sample_tokens(grammar_output)
        finally:
            generators.update(hidden)

    def determine_available_memory(self) -> Any:
        """By default, give the cache half of the memory that the model leaves free.

        vLLM would claim 92% of all there is, and stop if other programs hold the rest.
        """
        cache = self.cache_config
        is_default = cache.gpu_memory_utilization == type(cache)().gpu_memory_utilization
        if cache.kv_cache_memory_bytes is None and is_default:
            free = get_memory_node_info(get_allowed_cpu_list()[0].numa_node).available_memory
            sharers = -(-self.parallel_config.local_world_size // len(get_visible_memory_node()))
            cache.kv_cache_memory_bytes = free // 2 // sharers
        return super().determine_available_memory()
