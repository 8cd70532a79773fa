"""load and load_tokenizer. The modules for GGUF are imported late, as they need its package."""

import math
import os
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from latentops._cache import Format
from latentops._models.floats import FLOAT_FORMATS
from latentops.transformers import _sdpa
from latentops.transformers._checkpoints.checkpoint import Checkpoint, MissingTensorError, refuse
from latentops.transformers._checkpoints.fill import Plan, check_memory, empty_model
from latentops.transformers._checkpoints.gguf_config import ARCHITECTURE
from latentops.transformers._checkpoints.gguf_tokenizer import is_known, tokenizer_of
from latentops.transformers._checkpoints.kimi_tokenizer import kimi_tokenizer
from latentops.transformers._checkpoints.locate import locate
from latentops.transformers._checkpoints.safetensors_checkpoint import (
    SafetensorsCheckpoint,
    read_config,
)
from latentops.transformers._checkpoints.stock import stock_model
from latentops.transformers._families import family_named, family_of
from latentops.transformers._packing import check_format, pack_in_place
from latentops.transformers._patch import checked_format, patch

_TYPES = {str(each).removeprefix("torch."): each for each in FLOAT_FORMATS}
_TYPES |= {name: dtype for dtype, name in FLOAT_FORMATS.items()}


def load(
    name_or_path: str | os.PathLike[str],
    *,
    weights: str | None = None,
    cache_format: Format | None = None,
    dtype: torch.dtype | str | None = None,
) -> Any:
    """Return a causal language model of transformers' own class, with packed weights.

    One with MLA is patched. Any other gets our attention, if it can take it.

    Args:
        name_or_path: A .gguf file or any of its shards, a folder of safetensors, or on the hub
            "owner/repository" or "owner/repository/file.gguf".
        weights: "q4_0", "q8_0", "bf16", "fp16" or "fp32". None keeps the published formats.
        cache_format: As for `patch`. By default "bf16" for a GGUF file, or else the model's type.
        dtype: Of the activations. By default fp32 for a GGUF file, or else the checkpoint's.
    """
    if weights is not None:
        check_format("load", weights)
    dtype = None if dtype == "auto" else dtype
    dtype = _TYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype in FLOAT_FORMATS):
        refuse("dtype", "torch.float32, torch.bfloat16 or torch.float16", repr(dtype))
    path = locate(name_or_path, ["*.json", "model*.safetensors"])
    with torch.inference_mode(False), torch.no_grad():
        if path.is_dir():
            return _load_folder(path, weights, cache_format, dtype)
        return _load_gguf(path, weights, cache_format, dtype or torch.float32)


def _load_gguf(path: Path, weights: str | None, cache_format: Any, dtype: torch.dtype) -> Any:
    from latentops.transformers._checkpoints.gguf_checkpoint import GgufCheckpoint
    from latentops.transformers._checkpoints.gguf_file import read_gguf

    metadata, tensors = read_gguf(path)
    if metadata.get("general.architecture") == ARCHITECTURE:
        checkpoint = GgufCheckpoint(path, metadata, tensors)
        return _filled(checkpoint, weights, cache_format or "bf16", dtype)
    _refuse_cache_format(cache_format)
    model = stock_model(path, sum(math.prod(each.shape) for each in tensors.values()), dtype)
    if weights is None and any(each.format not in _TYPES for each in tensors.values()):
        warnings.warn(f"transformers decoded {path.name}; it is repacked as q8_0", stacklevel=3)
        weights = "q8_0"
    return _without_mla(model, weights)


def _load_folder(path: Path, weights: str | None, cache_format: Any, dtype: Any) -> Any:
    checkpoint = SafetensorsCheckpoint(path)
    own = checkpoint.config.dtype
    dtype = dtype or (own if own in FLOAT_FORMATS else torch.float32)
    has_mla = family_named(checkpoint.config.model_type) is not None
    if not has_mla:
        if type(checkpoint.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            got = f"{checkpoint.config.model_type}; load it with transformers, and call quantize"
            refuse(path, "a causal language model", got)
        _refuse_cache_format(cache_format)
    try:
        return _filled(checkpoint, weights, cache_format, dtype)
    except MissingTensorError:
        if has_mla or checkpoint.is_quantised:
            raise
    # Only transformers knows what this architecture's tensors are called in its files.
    return _without_mla(stock_model(path, checkpoint.values, dtype), weights)


def _refuse_cache_format(cache_format: object) -> None:
    if cache_format is not None:
        refuse("cache_format", "None for a model without MLA", repr(cache_format))


def _filled(checkpoint: Checkpoint, weights: str | None, cache_format: Any, dtype: Any) -> Any:
    model = empty_model(checkpoint.config, dtype)
    decoders = [(module, family) for module in model.modules() if (family := family_of(module))]
    for decoder, family in decoders:
        checked_format(decoder, family, cache_format, 1, "load")
    plan = Plan(model, checkpoint, weights)
    check_memory(checkpoint.path, plan.nbytes)
    plan.warn_of_changes()
    plan.run()
    checkpoint.finish(model)
    pack_in_place(model, weights)  # what is left: GPT-2's transposed layers
    return patch(model, cache_format) if decoders else _sdpa.selected(model)


def _without_mla(model: Any, weights: str | None) -> Any:
    pack_in_place(model, weights)
    return _sdpa.selected(model)


def load_tokenizer(name_or_path: str | os.PathLike[str]) -> Any:
    """Return the tokenizer, with its chat template, for anything that `load` takes."""
    path = locate(name_or_path, ["*.json", "*.jinja", "*.txt", "*.model"])
    auto: Any = transformers.AutoTokenizer
    if path.is_dir():
        config, _ = read_config(path)
        has_only_ranks = (path / "tiktoken.model").is_file() and not (
            path / "tokenizer.json"
        ).is_file()
        if has_only_ranks and family_named(config.model_type):
            return kimi_tokenizer(path)
        return auto.from_pretrained(path, config=config, trust_remote_code=False)
    from latentops.transformers._checkpoints.gguf_file import read_gguf

    metadata, _ = read_gguf(path)
    if is_known(metadata) or metadata.get("general.architecture") == ARCHITECTURE:
        return tokenizer_of(path, metadata)
    return auto.from_pretrained(path.parent, gguf_file=path.name)
