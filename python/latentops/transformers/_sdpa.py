"""Registers `lo.attention` with transformers as "latentops", for models without MLA."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import latentops as lo
from latentops._models.floats import FLOAT_FORMATS

NAME = "latentops"


def attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Computes what "sdpa" does, and leaves to it the calls that we have no kernel for."""
    if kwargs.get("s_aux") is not None:
        raise ValueError(f'[{NAME}] s_aux: expected no attention sinks; this model needs "eager"')
    tensors = query, key, value
    mask_types = torch.bool, torch.float32, query.dtype
    if (
        dropout
        or any(kwargs.get(name) is not None for name in ("position_bias", "softcap"))
        or not (query.is_cpu and query.dtype == key.dtype == value.dtype in FLOAT_FORMATS)
        or (attention_mask is not None and attention_mask.dtype not in mask_types)
        or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
    ):
        options: Any = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, **options, **kwargs
        )

    q, k, v = (each.transpose(1, 2) for each in tensors)
    queries = q.shape[1]
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(causal) and attention_mask is None and queries > 1
    if causal:  # SDPA aligns its triangle to the start. The keys beyond are a static cache's room.
        k, v = k[:, :queries], v[:, :queries]
    mask = None if attention_mask is None else attention_mask[..., : k.shape[1]]
    return lo.attention(q, k, v, scale=scaling, causal=causal, mask=mask), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, sdpa_mask)


def selected(model: Any) -> Any:
    """Only in place of "sdpa": a model that has another may need what that lacks."""
    if model.config._attn_implementation == "sdpa" and model._supports_attention_backend:
        model.set_attn_implementation(NAME)
    return model
