"""quantize, for any model."""

from typing import TypeVar

from torch import nn

from latentops.transformers._packing import check_packable, pack_in_place

Model = TypeVar("Model", bound=nn.Module)


def quantize(model: Model, weights: str) -> Model:
    """Pack a model's linear layers and experts, in place, and return it.

    Routers, norms and embeddings keep their floats. The packed weights cannot be trained, changed
    or written by `save_pretrained`. A model that is refused is unchanged.

    Args:
        model: Any transformers model on the CPU, in fp32, bf16 or fp16.
        weights: "q4_0", "q8_0", "bf16", "fp16" or "fp32".
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"[quantize] model: expected a torch module, got {type(model).__name__}")
    check_packable("quantize", model, weights)
    pack_in_place(model, weights)
    return model
