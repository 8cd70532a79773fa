"""Tries the patch on a small twin of the model, as any release may change its class."""

import copy
from itertools import chain
from typing import Any

import torch

from latentops.transformers._checks import attentions_of, refuse_layout
from latentops.transformers._decoder import PagedForward
from latentops.transformers._families import Family
from latentops.transformers._packing import pack_in_place

# The heads' widths, the rotation and every switch stay as the model has them.
_SMALL = {
    "vocab_size": 16,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 48,
    "kv_lora_rank": 64,
    "index_n_heads": 32,
    "index_topk": 5,
    "intermediate_size": 16,
    "moe_intermediate_size": 16,
    "ffn_hidden_size": 16,
    "expert_ffn_hidden_size": 16,
    "shared_experts_intermediate_size": 16,
    "linear_num_heads": 2,
    "o_groups": 2,
    "o_lora_rank": 16,
    "sliding_window": 4,
}
# Groups so small, and so few selected, that a short prompt passes every boundary.
_SMALL_V4 = {
    "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 3},
    "index_topk": 2,
}
_SMALL_POOLED = {"index_kpool": 2, "index_topk": 4}
_LAYER_LISTS = "layer_types", "indexer_types", "no_rope_layers", "kv_sharing_modes"
_PROMPT, _POSITION_STEP, _TOLERANCE = 8, 1237, 1e-3


def _layers_needed(config: Any) -> int:
    """The fewest first layers that include one of each kind, but four at least."""
    lists = [each for name in _LAYER_LISTS if (each := getattr(config, name, None))]
    kinds = list(zip(*lists, strict=False))
    return min(int(config.num_hidden_layers), max([4, *(kinds.index(kind) + 1 for kind in kinds)]))


def _small_config(decoder: Any, family: Family) -> Any:
    config = copy.deepcopy(decoder.config)
    sizes = _SMALL | (
        _SMALL_V4 if family.is_v4 else _SMALL_POOLED if family.pools_index_keys else {}
    )
    layers = _layers_needed(config)
    # Some layers may have sizes of their own, which the config then refuses to give as the model's.
    per_layer = config.to_dict().get("per_layer_config") or {}
    own_sizes = {int(i): each for i, each in per_layer.items() if int(i) < layers}
    if own_sizes:
        config.per_layer_config = None
    for name, size in sizes.items():
        if getattr(config, name, None) is not None:
            setattr(config, name, size)
    for name in ("layer_types", "mlp_layer_types"):
        if (value := vars(config).get(name)) is not None:
            vars(config)[name] = value[:layers]
    config.num_hidden_layers, config.pad_token_id = layers, None
    if own_sizes:
        config.per_layer_config = {
            i: {name: sizes.get(name, size) for name, size in each.items()}
            for i, each in own_sizes.items()
        }
    config._attn_implementation = "sdpa" if decoder._supports_sdpa else "eager"
    config._experts_implementation = "eager"
    return config


def _twin_of(decoder: Any, family: Family, is_packed: bool, random: torch.Generator) -> Any:
    config = _small_config(decoder, family)
    with torch.device("meta"):  # Its own initialisation would draw the user's random numbers.
        twin = type(decoder)(config)
    twin = twin.to_empty(device="cpu").float().eval()
    for name, tensor in chain(twin.named_parameters(), twin.named_buffers()):
        # Unless we compute the experts too, a near tie among them must not decide the trial.
        if (".mlp" in name and not is_packed) or not tensor.is_floating_point():
            tensor.fill_(tensor.ndim == 0)  # A lone number is a scale.
        elif "embed_tokens" in name:
            tensor.normal_(generator=random)
        elif tensor.ndim < 2:
            tensor.uniform_(0.5, 1.5, generator=random)
        else:
            tensor.normal_(std=tensor.shape[-1] ** -0.5, generator=random)
    for module in list(twin.modules()):
        if (rotation := module._modules.get("rotary_emb")) is not None:
            module.rotary_emb = type(rotation)(config)
    return twin


def _prefill_and_decode(twin: Any, cache_name: str) -> torch.Tensor:
    ids = torch.arange(_PROMPT + 1)[None]
    positions = ids * _POSITION_STEP
    cache, states = None, []
    for tokens in (slice(_PROMPT), slice(_PROMPT, None)):
        options = {cache_name: cache, "use_cache": True, "return_dict": True}
        out = twin(input_ids=ids[:, tokens], position_ids=positions[:, tokens], **options)
        cache = out[cache_name]
        states.append(out.last_hidden_state)
    return torch.cat(states, dim=1)


def _difference(decoder: Any, family: Family, is_packed: bool) -> float:
    random = torch.Generator().manual_seed(0)
    twin = _twin_of(decoder, family, is_packed, random)
    forward = PagedForward(twin, family, attentions_of(twin, family))
    # On a copy, since a dynamic rotation remembers the positions that it has seen.
    stock = _prefill_and_decode(copy.deepcopy(twin), forward.cache_name)
    if is_packed:
        pack_in_place(twin, None)
    forward.install()
    patched = _prefill_and_decode(twin, forward.cache_name)
    return float((patched - stock).norm() / stock.norm())


def try_on_twin(decoder: Any, family: Family, is_packed: bool) -> None:
    name = type(decoder).__name__
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        try:
            difference = _difference(decoder, family, is_packed)
        except Exception as error:
            refuse_layout(f"a small {name} of this configuration fails with {error!r}")
    if not difference < _TOLERANCE:
        refuse_layout(f"patching changes a small {name}'s results by {difference:.1%}")
