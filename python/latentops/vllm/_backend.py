"""The attention back end, through which vLLM allots the cache and describes each step's batch.

It computes nothing. `_attention.py` replaces the layer around it, so that the norm and the rotation
are fused with the cache write.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, ClassVar, NoReturn

import torch
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder, MLAAttentionImpl

from latentops._models.floats import FLOAT_FORMATS
from latentops._models.plan import Plan, Sizes, choose_forms
from latentops._pages import BlockTable, Integers
from latentops._runs import Run
from latentops.vllm._scope import CACHE_FORMATS


@dataclass
class Batch:
    """One step's sequences, whose new tokens lie end to end."""

    slots: torch.Tensor  # [T]
    block_table: Integers  # [B, pages of the longest sequence]
    seq_lens: Integers  # [B], the new tokens included
    query_starts: Integers  # [B + 1]
    _plan: Plan | None = field(default=None, repr=False)

    def plan(self, page_size: int, sizes: Sizes) -> Plan:
        if self._plan is None:
            bounds = zip(pairwise(self.query_starts.tolist()), self.seq_lens.tolist(), strict=True)
            runs = [
                Run(sequence, start, stop, visible, causal=True)
                for sequence, ((start, stop), visible) in enumerate(bounds)
                if stop > start
            ]
            pages = BlockTable(self.block_table, page_size)
            self._plan = Plan(self.slots, *choose_forms(pages, runs, sizes))
        return self._plan


def batch_of(layer_name: str) -> Batch | None:
    """None in the run with which vLLM measures memory, before there is a cache."""
    metadata = get_forward_context().attn_metadata
    return metadata[layer_name] if metadata else None


def check_one_block_table(*layer_names: str) -> None:
    """We use one slot mapping for all of these layers, so they must share a block table."""
    metadata = get_forward_context().attn_metadata
    if len({metadata[name].block_table.ctypes.data for name in layer_names}) > 1:
        raise RuntimeError(f"[latentops] expected one block table for {layer_names}, got several")


class Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)  # It is complete, but is marked as abstract.

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **options: Any) -> Batch:
        common, count = common_attn_metadata, common_attn_metadata.num_reqs
        seq_lens = common.seq_lens.numpy()[:count]
        pages = -(-max(1, *seq_lens.tolist()) // self.kv_cache_spec.block_size)
        return Batch(
            common.slot_mapping[: common.num_actual_tokens],
            common.block_table_tensor.numpy()[:count, :pages],
            seq_lens,
            common.query_start_loc.numpy()[: count + 1],
        )


class Impl(MLAAttentionImpl):  # type: ignore[misc]
    # As with its AMX kernel, vLLM then leaves kv_b_proj to us, and makes no float copies of it.
    uses_amx_bmm = True

    def __init__(self, *, kv_b_proj: Any, **sizes: Any) -> None:
        self._kv_b_proj = kv_b_proj

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        from vllm.model_executor.layers.quantization.utils.quant_utils import (
            get_and_maybe_dequant_weights,
        )

        self.kv_b = getattr(self._kv_b_proj, "packed", None)
        if self.kv_b is None:  # It has one of vLLM's own schemes of quantisation.
            self.kv_b = get_and_maybe_dequant_weights(self._kv_b_proj, act_dtype).contiguous()

    def forward_mqa(self, *arguments: Any, **options: Any) -> NoReturn:
        raise RuntimeError("[latentops] this model calls its attention in an unknown way")


class SparseImpl(Impl):
    is_sparse = True


class Backend(AttentionBackend):  # type: ignore[misc]
    supported_dtypes: ClassVar[list[torch.dtype]] = list(FLOAT_FORMATS)
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(CACHE_FORMATS)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # The one name for others' back ends in vLLM's enumeration.

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def is_mla(cls) -> bool:
        return True


class SparseBackend(Backend):
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return SparseImpl

    @classmethod
    def is_sparse(cls) -> bool:
        return True
