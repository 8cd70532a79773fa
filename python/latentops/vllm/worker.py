"""vLLM's CPU worker, which puts our kernels into the model once it is loaded."""

import logging
from collections import Counter
from contextlib import nullcontext
from typing import Any
from unittest import mock

from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.utils.cpu_resource_utils import (
    get_allowed_cpu_list,
    get_memory_node_info,
    get_visible_memory_node,
)
from vllm.v1.worker.cpu_worker import CPUWorker

import latentops as lo
from latentops.vllm._kernels import supply
from latentops.vllm._modules import take_over
from latentops.vllm._replay import install_replay
from latentops.vllm._weights import PackedWeights

logger = logging.getLogger("vllm.latentops")

_STOCK_MEMORY_FRACTIONS = None, 0.92  # What vLLM's option holds if it was not given.


def _read_in_place(method: Any, layer: Any) -> None:
    """For the layers that a model keeps from any scheme of quantisation, such as its routers."""
    layer.cpu_linear = lo.linear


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

    def load_model(self, **options: Any) -> None:
        config = self.vllm_config
        is_packed = isinstance(config.quant_config, PackedWeights)
        in_place = mock.patch.object(
            UnquantizedLinearMethod, "process_weights_after_loading", _read_in_place
        )
        with in_place if is_packed else nullcontext():
            super().load_model(**options)

        model = self.model_runner.get_model()
        attentions = take_over(model, config.model_config)
        drafter = getattr(self.model_runner, "drafter", None)
        if hasattr(drafter, "model"):
            take_over(drafter.model, config.model_config)
        has_replay = is_packed and install_replay(model, attentions, config)

        kind = "dense" if attentions[0].sizes.top_k is None else "sparse"
        taken = [f"{kind} attention in {len(attentions)} layers"]
        taken += [f"linear layers and experts from {_formats_in(model)}"] * is_packed
        taken += ["decode steps as one native call"] * has_replay
        logger.info("latentops %s (%s) runs %s", lo.__version__, lo.info()["isa"], "; ".join(taken))

    def sample_tokens(self, grammar_output: Any) -> Any:
        """Hide the seeded generators of the requests that are still within their prompts.

        vLLM 0.33 draws a token for these too, and then rewinds them as only a GPU's can be.
        """
        if not hasattr(self.model_runner, "discard_request_mask"):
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
        is_default = cache.gpu_memory_utilization in _STOCK_MEMORY_FRACTIONS
        if cache.kv_cache_memory_bytes is None and is_default:
            free = get_memory_node_info(get_allowed_cpu_list()[0].numa_node).available_memory
            sharers = -(-self.parallel_config.local_world_size // len(get_visible_memory_node()))
            cache.kv_cache_memory_bytes = free // 2 // sharers
        return super().determine_available_memory()
