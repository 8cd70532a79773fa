"""Refuses the models that the paged attention would compute wrongly."""

from itertools import chain
from typing import Any, NoReturn

import torch
import transformers
from packaging.version import Version
from torch import nn

from latentops._models.floats import FLOAT_FORMATS
from latentops.transformers._families import (
    BORROWERS,
    FAMILIES,
    NEWER_FAMILIES,
    NEWER_RELEASE,
    Family,
)
from latentops.transformers._modules import has_hooks, stock_class
from latentops.transformers._tensor import PackedTensor

TESTED = "5.17 to 5.27"

_PARTS = {
    *("q_proj", "q_a_proj", "q_a_layernorm", "q_b_proj", "o_proj"),
    *("kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj"),
}
_V4_PARTS = {
    *("q_a_proj", "q_a_norm", "q_b_proj", "q_b_norm", "kv_proj", "kv_norm"),
    *("o_a_proj", "o_b_proj", "sinks", "compressor"),
}
# The submodules whose forward never runs, since our operators do their work, and their classes.
_UNCALLED = {"kv_a_layernorm": "RMSNorm", "indexer": "Indexer"}
_V4_UNCALLED = {
    "kv_norm": "RMSNorm",
    "q_b_norm": "UnweightedRMSNorm",
    "compressor": "Compressor",
    "compressor.kv_norm": "RMSNorm",
    "compressor.indexer": "Indexer",
    "compressor.indexer.kv_norm": "RMSNorm",
    "compressor.indexer.scorer": "IndexerScorer",
}


def refuse(
    name: str, expected: object, got: object, kind: type[Exception] = ValueError
) -> NoReturn:
    raise kind(f"[patch] {name}: expected {expected}, got {got}")


def refuse_layout(problem: str) -> NoReturn:
    got = f"{transformers.__version__}, where {problem}"
    refuse("transformers", f"the layout of versions {TESTED}", got)


def refuse_architecture(model: nn.Module) -> NoReturn:
    """Say why no part of a model is a decoder that we know."""
    kinds = dict.fromkeys(type(module) for module in model.modules())
    known = {family.class_name(family.decoder) for family in FAMILIES.values()}
    imitations = [kind for kind in kinds if known & {base.__name__ for base in kind.__mro__}]
    if not any(
        hasattr(module, "kv_b_proj") or hasattr(module, "o_a_proj") for module in model.modules()
    ):
        why = "which has no multi-head latent attention (MLA)"
    elif any(kind.__module__.startswith("transformers_modules.") for kind in kinds):
        why = "whose code came with the checkpoint; load it without trust_remote_code"
    elif imitations:
        why = f"whose decoder {imitations[0].__name__} is a subclass or a copy of transformers' own"
    else:
        why = "which has MLA, but no whole decoder of those families"
    expected = f"one of transformers' MLA families ({', '.join(sorted([*FAMILIES, *BORROWERS]))})"
    refuse("model", expected, f"{type(model).__name__}, {why}", TypeError)


def _parts_of(family: Family) -> set[str | None]:
    """The submodules and parameters that its attention may have."""
    if family.is_v4:
        return set(_V4_PARTS)
    wanted = {
        "indexer": family.is_sparse,
        "sinks": family.has_sinks,
        "k_rope_only_layernorm": family.norms_rotary_key,
        "softmax_scaling": family.scales_each_head,
    }
    return {*_PARTS, family.gate, *(name for name in wanted if wanted[name])}


def attentions_of(decoder: Any, family: Family) -> dict[str, Any]:
    """Return the attention modules by name, once they are known to have the usual parts."""
    if family in NEWER_FAMILIES and Version(transformers.__version__) < Version(NEWER_RELEASE):
        refuse(
            "transformers",
            f"{NEWER_RELEASE} or later, for {type(decoder).__name__}",
            transformers.__version__,
        )
    found: dict[str, Any] = {}
    linear: set[str] = set()
    types = dict(enumerate(getattr(decoder.config, "layer_types", None) or ()))
    for path, module in decoder.named_modules():
        if "self_attn" not in path.split(".")[-2:] or isinstance(module, nn.ModuleList):
            continue
        if (parent := path.rpartition(".")[0]) in found or parent in linear:
            continue
        if types.get(getattr(module, "layer_idx", -1)) == "linear_attention":
            linear.add(path)
            continue
        stock, expected = getattr(module, "stock", type(module)), family.prefix + family.attention
        if (stock.__module__, stock.__name__) != (type(decoder).__module__, expected):
            refuse(path, f"transformers' {expected}", stock.__name__, TypeError)
        if "forward" in vars(module):
            refuse(path, "its class's forward", "another, as offloading installs")
        parts = chain(module.named_children(), module.named_parameters(recurse=False))
        if extra := {name for name, _ in parts} - _parts_of(family):
            refuse_layout(f"{path} also has {', '.join(sorted(extra))}")
        found[path] = module
    numbers = [getattr(module, "layer_idx", None) for module in found.values()]
    if not found or len(set(numbers)) != len(numbers):
        refuse_layout(f"the attention modules are numbered {numbers}")
    return found


def check_options(config: Any, call: dict[str, Any]) -> None:
    if call.get("output_attentions", config.output_attentions):
        refuse("output_attentions", "False, as the weights are never formed", True)
    if call.get("is_causal", getattr(config, "is_causal", None)) is False:
        refuse("is_causal", True, False)
    if call.get("cu_seq_lens_q") is not None:
        refuse("cu_seq_lens_q", "one sequence in each row", "several, packed")


def check_weights(decoder: Any, family: Family, attentions: dict[str, Any]) -> None:
    """Check what may change after patching. Some submodules are never called, only read."""
    if decoder.training:
        refuse(
            "model", "eval mode, as there is no backward pass; call model.eval()", "training mode"
        )
    for path, attention in attentions.items():
        if not family.is_v4 and (problem := _why_unreadable(getattr(attention, "kv_b_proj", None))):
            needed = "a linear map on the CPU, with no bias and no hooks"
            refuse(f"{path}.kv_b_proj", needed, problem, TypeError)
        for name, suffix in (_V4_UNCALLED if family.is_v4 else _UNCALLED).items():
            module, expected = attention, family.class_name(suffix)
            for attribute in name.split("."):
                module = None if module is None else module._modules.get(attribute)
            is_needed = name == "kv_a_layernorm" and attention.kv_a_proj_with_mqa is not None
            if module is None and not is_needed:
                continue
            if suffix == "RMSNorm":
                if problem := _why_not_plain(module, expected):
                    needed = f"a plain {expected} on the CPU, in fp32, bf16 or fp16"
                    refuse(f"{path}.{name}", needed, problem, TypeError)
            elif type(module).__name__ != expected or has_hooks(module):
                refuse(
                    f"{path}.{name}",
                    f"a plain {expected}",
                    "one that is wrapped or hooked",
                    TypeError,
                )
            elif suffix == "Indexer" and module.index_topk != (top_k := decoder.config.index_topk):
                refuse(f"{path}.{name}.index_topk", f"the config's {top_k}", module.index_topk)


def _why_unreadable(module: Any) -> str | None:
    """kv_b_proj is folded into other products, and so never sees the latents."""
    if not isinstance(module, nn.Module):
        return type(module).__name__
    if any(map(has_hooks, module.modules())):
        return "one with hooks, which would never run"
    if module._parameters.get("bias") is not None:
        return "one with a bias"
    weight = module._parameters.get("weight")
    if weight is not None and not isinstance(weight, PackedTensor):
        is_raw = type(weight) is nn.Parameter and stock_class(module) is nn.Linear
        if not weight.is_cpu or (is_raw and weight.dtype not in FLOAT_FORMATS):
            return f"a weight of {weight.dtype} on {weight.device}"
    return None


def _why_not_plain(module: Any, expected: str) -> str | None:
    kind = stock_class(module)
    if kind.__name__ != expected or not kind.__module__.startswith("transformers."):
        return f"{kind.__module__}.{kind.__name__}"
    weight = module.weight
    if type(weight) not in (nn.Parameter, torch.Tensor):
        return f"a weight of class {type(weight).__name__}"
    if weight.dtype not in FLOAT_FORMATS or not weight.is_cpu:
        return f"a weight of {weight.dtype} on {weight.device}"
    if has_hooks(module):
        return "one with hooks, which would never run"
    return None
