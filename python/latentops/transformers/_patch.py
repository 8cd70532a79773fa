"""patch and unpatch."""

from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from latentops._cache import Format, LatentCache
from latentops._ranks import Ranks
from latentops.transformers._checks import (
    attentions_of,
    check_options,
    check_weights,
    refuse,
    refuse_architecture,
)
from latentops.transformers._decoder import PagedForward
from latentops.transformers._families import Family, family_of
from latentops.transformers._modules import mix_in, mix_out
from latentops.transformers._packing import check_packable, pack_in_place
from latentops.transformers._stand_in import StandIn
from latentops.transformers._storage import rows_of
from latentops.transformers._tensor import PackedTensor
from latentops.transformers._trial import try_on_twin

Model = TypeVar("Model", bound=nn.Module)

_MOST_PAGE_SIZE = 1 << 16


def patch(
    model: Model,
    cache_format: Format | None = None,
    *,
    weights: str | None = None,
    page_size: int = 64,
    group: "dist.ProcessGroup | None" = None,
) -> Model:
    """Give an MLA model latentops' attention, paged cache and products, in place, and return it.

    Without `weights`, the weights and the keys of `state_dict` stay as they are. A model that is
    refused is unchanged.

    Args:
        model: In eval mode on the CPU. It may wrap the language model, as a multimodal one does.
        cache_format: Any that `LatentCache.allocate` takes for the model's rows, such as "bf16",
            "int8_tiled" or DeepSeek V4's "fp8_ds_v4". The model's own type if left out.
        weights: Also packs the weights in this format, as `quantize` does. That cannot be undone.
        page_size: Tokens in a page.
        group: Spreads a dense model's context over these ranks, which all make the same calls.
    """
    decoders = [(m, family) for m in _modules_of("patch", model) if (family := family_of(m))]
    if not decoders:
        refuse_architecture(model)
    if weights is not None:
        check_packable("patch", model, weights)
    ranks = None if group is None else Ranks("patch", group)
    forwards = []
    for decoder, family in decoders:
        if not isinstance(vars(decoder).get("forward"), PagedForward | None):
            refuse("model", "its class's forward", "another, as offloading installs")
        is_hybrid = "linear_attention" in (getattr(decoder.config, "layer_types", None) or ())
        if ranks is not None and (family.is_sparse or family.is_v4 or is_hybrid):
            refuse(
                "group",
                "None for a model with sparse attention or linear layers",
                "a process group",
            )
        attentions = attentions_of(decoder, family)
        check_weights(decoder, family, attentions)
        check_options(decoder.config, {})
        format = checked_format(decoder, family, cache_format, page_size, "patch")
        is_packed = any(isinstance(each, PackedTensor) for each in decoder.parameters())
        try_on_twin(decoder, family, is_packed or weights is not None)
        forwards.append(PagedForward(decoder, family, attentions, format, int(page_size), ranks))
    if weights is not None:
        pack_in_place(model, weights)
    for forward in forwards:
        forward.install()
    mix_in(model)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, and return the model. Packed weights stay packed."""
    modules = _modules_of("unpatch", model)
    paged = [module for module in modules if isinstance(module, StandIn)]
    decoders = [module for module in modules if family_of(module) and "forward" in vars(module)]
    if paged and not (decoders and all(isinstance(d.forward, PagedForward) for d in decoders)):
        raise ValueError(
            "[unpatch] model: expected one as patch left it, got a part of one, or one whose"
            " forward has been wrapped since. Remove that wrapper first."
        )
    for attention in paged:
        attention.__class__ = attention.stock
    for decoder in decoders if paged else ():
        del decoder.forward
    if paged:
        mix_out(model)
    return model


def _modules_of(caller: str, model: object) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"[{caller}] model: expected a torch module, got {type(model).__name__}")
    return list(model.modules())


def checked_format(
    decoder: Any, family: Family, format: Format | None, page_size: int, caller: str
) -> Any:
    """Let a cache of no pages check the options."""
    rows = rows_of(list(attentions_of(decoder, family).values()), family).values()
    try:
        for widths in {(each.latent_dim, each.rope_dim) for each in rows}:
            cache = LatentCache.allocate(
                0, page_size, *widths, format="fp32" if format is None else format
            )
    except (TypeError, ValueError) as error:
        message = (
            str(error).replace("[LatentCache]", f"[{caller}]").replace("] format", "] cache_format")
        )
        message = message.replace("latent_dim", "head_dim" if family.is_v4 else "kv_lora_rank")
        raise type(error)(message.replace("rope_dim", "qk_rope_head_dim")) from None
    if page_size > _MOST_PAGE_SIZE:
        refuse("page_size", f"at most {_MOST_PAGE_SIZE}", page_size)
    return format and cache.format
