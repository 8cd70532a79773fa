"""Packed weights as one of vLLM's schemes of quantisation: its methods for each kind of layer."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    QKVParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)
from vllm.model_executor.models.utils import WeightsMapper

import latentops as lo
from latentops._models.floats import FLOAT_FORMATS
from latentops._models.stored import InMemory, Weight
from latentops.vllm._scope import FORMATS_AT_LOAD, scheme_of
from latentops.vllm._shards import SCALES, UNUSED, VALUES, Cut, Shards

_EXPERT_PARTS = {"w1": "gate", "w3": "up", "w2": "down"}  # by vLLM's names


class PackedWeights(QuantizationConfig):  # type: ignore[misc]
    """`format` is what to quantise to at load. None keeps each tensor as it was published."""

    def __init__(self, format: str | None = None, *, has_scales: bool = False) -> None:
        super().__init__()
        self.format, self.has_scales = format, has_scales

    @classmethod
    def for_model(cls, model_config: Any) -> "PackedWeights":
        format = model_config.quantization if model_config.quantization in FORMATS_AT_LOAD else None
        return cls(format, has_scales=scheme_of(model_config) is not None)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, QKVParallelLinear):  # a vision tower's
            return UnquantizedLinearMethod()
        if isinstance(layer, LinearBase):
            return IndexerKeys(self) if prefix.endswith("indexer.wk") else PackedLinear(self)
        if isinstance(layer, RoutedExperts):
            return PackedExperts(self, layer.moe_config)
        if isinstance(layer, ParallelLMHead):
            model = get_current_vllm_config().model_config
            return PackedHead(self) if model.head_dtype == model.dtype else None
        if isinstance(layer, MLAAttention) and self.has_scales:
            # It loads the checkpoint's scale for an e4m3 cache, and would refuse an e5m2 one.
            return None if layer.kv_cache_dtype == "fp8_e5m2" else BaseKVCacheMethod(self)
        return None

    @staticmethod
    def get_cache_scale_mapper() -> Any:
        """vLLM's own would look for a checkpoint's scale on a layer that MLA models do not have."""
        names = re.compile(r"\.self_attn\.(?:[kv]_proj\.|attn\.)?([qkv])_scale$")
        return WeightsMapper(orig_to_new_regex={names: r".self_attn.mla_attn.mla_attn.\1_scale"})

    def type_to_hold(self, model_type: torch.dtype) -> torch.dtype | None:
        """Floats take the model's type, unless they are to be quantised and would round twice."""
        return model_type if self.format is None else None

    def pack(self, weight: Weight) -> lo.PackedWeight:
        return weight.packed(weight.format_for(self.format))

    def expect(self, layer: Any, start: str, dtype: torch.dtype, load: Callable[..., Any]) -> None:
        """Give the layer an empty parameter for each name that a checkpoint may have for it."""
        for ending in (*VALUES, *SCALES, *UNUSED) if self.has_scales else VALUES[:1]:
            if not hasattr(layer, start + ending):
                layer.register_parameter(start + ending, _placeholder(dtype))
            getattr(layer, start + ending).weight_loader = functools.partial(load, ending)

    # vLLM makes a first instance to check `--quantization`, which `for_model` then replaces.

    @classmethod
    def override_quantization_method(cls, scheme: Any, user_quant: Any, **options: Any) -> Any:
        return user_quant if user_quant in FORMATS_AT_LOAD else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PackedWeights":
        return cls()

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_name(self) -> str:
        return "latentops"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOAT_FORMATS)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0


def register_formats() -> None:
    for format in FORMATS_AT_LOAD:
        register_quantization_config(format)(PackedWeights)


def _placeholder(dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)


def _is_dummy() -> bool:
    return bool(get_current_vllm_config().load_config.load_format == "dummy")


class _Gathering:
    """Leaves a packed weight in an attribute of a layer, once all of its shards have come."""

    def __init__(self, config: PackedWeights, layer: Any, attribute: str, shards: Shards) -> None:
        self._config, self._layer, self._attribute, self._shards = config, layer, attribute, shards

    def add(self, part: str, ending: str, tensor: torch.Tensor) -> None:
        if (weight := self._shards.add(part, ending, tensor)) is not None:
            setattr(self._layer, self._attribute, self._config.pack(weight))

    def finish(self) -> None:
        if _is_dummy():
            setattr(self._layer, self._attribute, self._config.pack(self._shards.random()))
        self._shards.check_whole()


class PackedLinear(LinearMethodBase):  # type: ignore[misc]
    def __init__(self, config: PackedWeights) -> None:
        self.config = config

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        ranks = input_size * output_size // (shape[0] * shape[1])  # 1 if each rank has it whole
        cut = Cut(int(shape[1] < input_size), layer.tp_rank % ranks, ranks)
        rows = {f"part {number}": count for number, count in enumerate(output_partition_sizes)}
        shards = Shards(layer.prefix, rows, shape, cut, self.config.type_to_hold(params_dtype))
        self._weight = _Gathering(self.config, layer, "packed", shards)
        self.config.expect(layer, "", params_dtype, self._load)

    def _load(self, ending: str, parameter: Any, tensor: torch.Tensor, number: int = 0) -> None:
        self._weight.add(f"part {number}", ending, tensor)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._weight.finish()

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return lo.linear(x, layer.packed, bias)


class IndexerKeys(UnquantizedLinearMethod):  # type: ignore[misc]
    """From 0.35 vLLM joins this small matrix with another in floats, so it is decoded at load."""

    def __init__(self, config: PackedWeights) -> None:
        super().__init__()
        self.config = config

    def create_weights(self, layer: Any, *sizes: Any, **attributes: Any) -> None:
        shape, dtype = (layer.output_size, layer.input_size), layer.params_dtype
        layer.weight = nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)
        self._shards = shards = Shards(layer.prefix, {"wk": shape[0]}, shape, Cut(0, 0, 1), None)

        def load(ending: str, parameter: Any, tensor: torch.Tensor) -> None:
            if (weight := shards.add("wk", ending, tensor)) is not None:
                layer.weight.data.copy_(weight.unpacked(dtype))

        self.config.expect(layer, "", dtype, load)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not _is_dummy():
            self._shards.check_whole()


class PackedHead(UnquantizedEmbeddingMethod):  # type: ignore[misc]
    """vLLM loads it in floats, since it pads the vocabulary."""

    def __init__(self, config: PackedWeights) -> None:
        self.config = config

    def process_weights_after_loading(self, layer: Any) -> None:
        floats = InMemory("lm_head", layer.weight)
        layer.packed = self.config.pack(Weight(floats.matrices(), floats.shape))
        layer.weight = _placeholder(layer.weight.dtype)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return lo.linear(x, layer.packed, bias)


def routing_of(experts: Any) -> dict[str, Any]:
    """Return the keywords for `route`. As in vLLM, a bias means V3's way of ranking groups."""
    bias = experts.e_score_correction_bias
    return {
        "top_k": experts.top_k,
        "bias": bias,
        "scoring": experts.scoring_func,
        "groups": experts.num_expert_group or 1,
        "top_groups": experts.topk_group or 1,
        "group_score": "max" if bias is None else "top2",
        "normalize": bool(experts.renormalize),
        "scale": float(experts.routed_scaling_factor),
    }


class PackedExperts(FusedMoEMethodBase):  # type: ignore[misc]
    is_monolithic = True  # It does the routing too.

    def __init__(self, config: PackedWeights, moe: Any) -> None:
        super().__init__(moe)
        self.config = config

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        inner, dtype = intermediate_size_per_partition, self.config.type_to_hold(params_dtype)

        def gathering(name: str, rows: int, columns: int, cut_axis: int) -> _Gathering:
            parts = name.split("_")
            each = {f"expert {e}'s {part}": rows for e in range(num_experts) for part in parts}
            shape = num_experts, len(parts) * rows, columns
            cut = Cut(cut_axis, self.moe.tp_rank, self.moe.tp_size)
            return _Gathering(
                self.config, layer, name, Shards(layer.layer_name, each, shape, cut, dtype)
            )

        self._gate_up = gathering("gate_up", inner, hidden_size, cut_axis=0)
        self._down = gathering("down", hidden_size, inner, cut_axis=1)

        def load(
            ending: str,
            parameter: Any,
            tensor: torch.Tensor,
            name: str,
            shard_id: str,
            expert_id: int,
            **options: Any,
        ) -> bool:
            """Return whether this rank has that expert."""
            own = expert_id if layer.expert_map is None else int(layer.expert_map[expert_id])
            if own >= 0:
                part = _EXPERT_PARTS[shard_id]
                weight = self._down if part == "down" else self._gate_up
                weight.add(f"expert {own}'s {part}", ending, tensor)
            return own >= 0

        for start in ("w13_", "w2_"):
            self.config.expect(layer, start, params_dtype, load)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._gate_up.finish()
        self._down.finish()

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply_monolithic(
        self, layer: Any, x: torch.Tensor, router_logits: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        ids, factors = lo.route(router_logits, **routing_of(layer))
        if layer.expert_map is not None:  # Another rank's expert becomes -1, which `moe` skips.
            ids = layer.expert_map[ids]
        return lo.moe(x, layer.gate_up, layer.down, ids, factors)
