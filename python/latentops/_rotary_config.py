"""Finds the rotation in a model's config, wherever its version of transformers put it."""

from collections.abc import Mapping
from typing import Any

Settings = dict[str, Any]


def _without_nones(mapping: Mapping[str, Any]) -> Settings:
    return {key: value for key, value in mapping.items() if value is not None}


def settings_of(config: Any) -> Settings:
    """Return the keys that have values. In a multimodal model, those of its language model."""
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        expected = "a transformers config or a dict"
        raise TypeError(f"[Rotary] config: expected {expected}, got {type(config).__name__}")
    return (
        settings_of(config["text_config"]) if config.get("text_config") else _without_nones(config)
    )


def _for_layer(settings: Settings, parameters: Settings, layer_type: str | None) -> Settings:
    kinds = {key: value for key, value in parameters.items() if isinstance(value, Mapping)}
    if not kinds and "compress_rope_theta" in settings:
        # In DeepSeek V4's own spelling, YaRN is for the layers that compress, and scales nothing.
        compress = parameters | {"rope_theta": settings["compress_rope_theta"]}
        if compress.get("rope_type", compress.get("type")) == "yarn":
            compress.setdefault("attention_factor", 1.0)
        kinds = {"main": {}, "compress": compress}
    if not kinds and layer_type is None:
        return parameters
    if layer_type not in kinds:
        expected = f"one of {', '.join(kinds)}" if kinds else "none, as the config has one rotation"
        raise ValueError(f"[Rotary] layer_type: expected {expected}, got {layer_type!r}")
    return _without_nones(kinds[layer_type])


def parameters_of(settings: Settings, layer_type: str | None) -> Settings:
    """Return `rope_parameters`, with all that older configs keep outside it."""
    if "rope_factor" in settings:
        raise ValueError(
            "[Rotary] rope_factor: expected a config in transformers' spelling, with rope_scaling"
            " or rope_parameters, got that of DeepSeek's own inference code"
        )
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := settings.get(key, {}), Mapping):
        raise TypeError(f"[Rotary] {key}: expected a dict, got {type(given).__name__}")
    outside = {name: settings.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    parameters = outside | _for_layer(settings, _without_nones(given), layer_type)
    if parameters.get("rope_type") == "deepseek_yarn":  # as vLLM renames it in a loaded config
        parameters["rope_type"] = "yarn"
    if parameters.get("rope_type", parameters.get("type")) == "yarn":
        key, longest = "original_max_position_embeddings", settings.get("max_position_embeddings")
        original = settings.get(key, parameters.get(key))
        if original and longest:
            parameters.setdefault("factor", longest / original)
        parameters[key] = original or longest
    return parameters


def width_of(settings: Settings, share: float | None) -> int:
    """Return Dk. `share` is the partial_rotary_factor: how much of a head is rotated."""
    if (width := settings.get("qk_rope_head_dim")) is not None:
        head = settings.get("head_dim", settings.get("qk_nope_head_dim", 0) + width)
        if share not in (None, 1) and int(head * share) != width:
            raise ValueError(
                f"[Rotary] partial_rotary_factor: expected {width / head}, to agree with"
                f" qk_rope_head_dim, got {share}"
            )
        return int(width)
    if "head_dim" in settings:
        head = settings["head_dim"]
    elif {"hidden_size", "num_attention_heads"} <= settings.keys():
        head = settings["hidden_size"] // settings["num_attention_heads"]
    else:
        expected = "qk_rope_head_dim, head_dim, or hidden_size and num_attention_heads"
        raise ValueError(f"[Rotary] config: expected {expected}, got none of them")
    return int(head * (1 if share is None else share))
