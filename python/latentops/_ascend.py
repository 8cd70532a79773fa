"""Forwarding to the vendor's packages, and the calls that their manual says would go wrong."""

import contextlib
import importlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from latentops._schema import Schema

# The quantisation arguments, in the order of every vendor function.
SCALES = ("k_rope_scale", "c_kv_scale", "k_rope_offset", "c_kv_offset")

# As MindSpore and torch_npu name it. Any other chip is held to the rules of Atlas A2 and A3.
_ASCEND_950 = ("ascend950", "ascend910_95")
# torch_npu passes v on only if it is [B, N, S, 128], and then makes k_rope 192 wide whatever kv is.
_V_WIDTH, _KV_WIDTH_WITH_V = 128, 192
_WRITE = Schema("kv_rmsnorm_rope_cache")
_MODES = next(each.numbered for each in _WRITE.inputs if each.name == "cache_mode")
_MODE_NAMES = {key: name for number, name in _MODES.items() for key in (number, name.lower())}


class UnsupportedError(ValueError):
    """A call that is right on the CPU, and would be wrong on this chip."""


def mode_name(op: str, mode: str | int) -> str:
    if (name := _MODE_NAMES.get(mode.lower() if isinstance(mode, str) else mode)) is None:
        raise ValueError(f"[{op}] cache_mode: expected one of {_MODES}, got {mode!r}")
    return name


def check_write(
    op: str,
    chip: str,
    mode: str,
    is_output_kv: bool,
    given: Collection[str],
    shapes: Mapping[str, Sequence[int | None] | None],
    in_mindspore_graph: bool = False,
) -> None:
    """`given` names the optional tensors that are present. `shapes` has kv, cos, sin and any v."""

    def refuse(name: str, expected: str, why: str, got: str = "a tensor") -> NoReturn:
        raise UnsupportedError(f"[{op}] {name}: expected {expected} on {chip} ({why}), got {got}")

    scales = [name for name in ("k_rope_scale", "c_kv_scale") if name in given]
    if is_output_kv and mode == "Norm" and not ("v" in given and scales):
        refuse("is_output_kv", "False", 'in mode "Norm" it leaves the outputs unfilled', "True")
    offsets = [name for name in ("k_rope_offset", "c_kv_offset") if name in given]
    if chip.lower().startswith(_ASCEND_950):
        if "v" in given:
            refuse("v", "None", "it ignores v")
        if offsets and in_mindspore_graph:
            why = "compiled, ms_custom_ops passes k_rope_offset for both offsets; call it eagerly"
            refuse(offsets[0], "None", why)
        return
    if "v" in given:
        for name, width, why in (
            ("v", _V_WIDTH, "torch_npu drops any other v"),
            ("kv", _KV_WIDTH_WITH_V, "with v, torch_npu makes k_rope that wide"),
        ):
            shape = list(shapes[name] or ())
            if shape[3:] != [width]:
                refuse(name, f"shape [B, N, S, {width}]", why, str(shape))
    else:
        if offsets:
            refuse(offsets[0], "None", "Atlas A2 and A3 ignore offsets")
        if mode == "Norm" and scales:
            refuse(scales[0], "None", 'it does not quantise in mode "Norm"')
    if mode == "Norm" or (mode == "PA" and not scales):
        return
    of_tokens = (shapes[name] for name in ("kv", "cos", "sin"))
    length, *rows = (shape[2] if shape and len(shape) == 4 else None for shape in of_tokens)
    for name, count in zip(("cos", "sin"), rows, strict=True):
        if count == 1 and length not in (1, None):
            refuse(name, "a row for each token", f'mode "{mode}" does not broadcast', "one row")


def vendors_own(package: str, name: str, ours: Collection[str]) -> Any:
    """Return an attribute that we lack, so that our module can stand in for the whole package."""
    if not name.startswith("_"):
        with contextlib.suppress(ImportError):
            vendor = importlib.import_module(package)
            if vendor.__name__ == package:  # It is not us, under the vendor's name.
                return getattr(vendor, name)
    raise AttributeError(f"{name} needs the vendor's {package}; latentops has {', '.join(ours)}")
