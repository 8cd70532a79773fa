"""Calls that the vendor's kernels, by their manual, would get wrong without a word."""

from collections.abc import Collection, Sequence
from typing import NoReturn

from latentops._schema import Schema

# As MindSpore and torch_npu name it. Any other chip is held to the rules of Atlas A2 and A3.
_ASCEND_950 = ("ascend950", "ascend910_95")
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
    kv_shape: Sequence[int] | None,
    cos_shape: Sequence[int] | None,
) -> None:
    """`given` names the optional tensors that are present. A shape is None if it is not known."""

    def refuse(name: str, expected: str, why: str, got: str = "a tensor") -> NoReturn:
        raise UnsupportedError(f"[{op}] {name}: expected {expected} on {chip} ({why}), got {got}")

    scales = [name for name in ("k_rope_scale", "c_kv_scale") if name in given]
    if is_output_kv and mode == "Norm" and not ("v" in given and scales):
        refuse("is_output_kv", "False", 'in mode "Norm" it leaves the outputs unfilled', "True")
    if chip.lower().startswith(_ASCEND_950):
        if "v" in given:
            refuse("v", "None", "it ignores v")
        return
    if "v" not in given:
        for name in ("k_rope_offset", "c_kv_offset"):
            if name in given:
                refuse(name, "None", "Atlas A2 and A3 ignore offsets")
        if mode == "Norm" and scales:
            refuse(scales[0], "None", 'it does not quantise in mode "Norm"')
    may_broadcast = mode == "Norm" or (mode == "PA" and not scales)
    if kv_shape and cos_shape and not may_broadcast and kv_shape[2:3] != cos_shape[2:3]:
        why = f'in mode "{mode}" a broadcast is undefined'
        refuse("cos", "a row for each token", why, f"shape {list(cos_shape)}")
