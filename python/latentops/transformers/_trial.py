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
}
_PROMPT, _POSITION_STEP, _TOLERANCE = 8, 1237, 1e-3


def _twin_of(decoder: Any, is_packed: bool, random: torch.Generator) -> Any:
    config = copy.deepcopy(decoder.config)
    for name, size in _SMALL.items():
        if getattr(config, name, None) is not None:
            setattr(config, name, size)
    config.num_hidden_layers, config.pad_token_id = min(config.num_hidden_layers, 4), None
    config._attn_implementation, config._experts_implementation = "sdpa", "eager"
    with torch.device("meta"):  # Its own initialisation would draw the user's random numbers.
        twin = type(decoder)(config)
    twin = twin.to_empty(device="cpu").float().eval()
    for name, tensor in chain(twin.named_parameters(), twin.named_buffers()):
        # Unless we compute the experts too, a near tie among them must not decide the trial.
        if (".mlp" in name and not is_packed) or not tensor.is_floating_point():
            tensor.zero_()
        elif tensor.ndim < 2:
            tensor.uniform_(0.5, 1.5, generator=random)
        else:
            tensor.normal_(std=tensor.shape[-1] ** -0.5, generator=random)
    twin.rotary_emb = type(twin.rotary_emb)(config)
    return twin


def _prefill_and_decode(twin: Any, cache_name: str, embeds: torch.Tensor) -> torch.Tensor:
    positions = torch.arange(embeds.shape[1])[None] * _POSITION_STEP
    cache, states = None, []
    for tokens in (slice(_PROMPT), slice(_PROMPT, None)):
        options = {cache_name: cache, "use_cache": True, "return_dict": True}
        out = twin(inputs_embeds=embeds[:, tokens], position_ids=positions[:, tokens], **options)
        cache = out[cache_name]
        states.append(out.last_hidden_state)
    return torch.cat(states, dim=1)


def _difference(decoder: Any, family: Family, is_packed: bool) -> float:
    random = torch.Generator().manual_seed(0)
    twin = _twin_of(decoder, is_packed, random)
    forward = PagedForward(twin, family, attentions_of(twin, family))
    embeds = torch.randn(1, _PROMPT + 1, twin.config.hidden_size, generator=random).float()
    # On a copy, since a dynamic rotation remembers the positions that it has seen.
    stock = _prefill_and_decode(copy.deepcopy(twin), forward.cache_name, embeds)
    if is_packed:
        pack_in_place(twin, None)
    forward.install()
    patched = _prefill_and_decode(twin, forward.cache_name, embeds)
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
