"""vLLM's entry points, which decide whether `latentops.vllm` is loaded at all.

They stand outside the package because importing that loads its native library, and its workarounds
for torch's compiler. A vLLM that runs on a GPU must get neither.
"""

import importlib
import logging
import os
from importlib.metadata import entry_points

SWITCH = "LATENTOPS_VLLM"
TESTED_RELEASES = "0.33", "0.34", "0.35", "0.36"
_PLATFORM_MODULE = "latentops.vllm.platform"

# vLLM shows only the loggers below its own.
logger = logging.getLogger("vllm.latentops")


def _has_another_platform() -> bool:
    """Whether vLLM would use an accelerator, through a platform of its own or of a plug-in."""
    from vllm import envs, platforms

    finders = [find for name, find in platforms.builtin_platform_plugins.items() if name != "cpu"]
    allowed = envs.VLLM_PLUGINS
    others = [
        each
        for each in entry_points(group="vllm.platform_plugins")
        if each.module != __name__ and (allowed is None or each.name in allowed)
    ]
    for find in [*finders, *(lambda each=each: each.load()() for each in others)]:
        try:
            if find() is not None:
                return True
        except Exception:  # vLLM takes that for "not this one", and reports it.
            continue
    return False


def _is_wanted() -> bool:
    return os.environ.get(SWITCH) != "0"


def _is_tested() -> bool:
    """A development build may be anywhere between two releases, and so is never tested."""
    from vllm.version import __version__ as version

    setting = os.environ.get(SWITCH) or "1"
    if setting not in ("1", "untested"):
        logger.warning("latentops is off. %s: expected 0, 1 or untested, got %r", SWITCH, setting)
        return False
    is_tested = ".".join(version.split(".")[:2]) in TESTED_RELEASES and "dev" not in version
    if not is_tested and setting != "untested":
        logger.warning(
            "latentops is off: it is tested with vLLM %s to %s, and this is %s."
            " Install one of those, or set %s=untested to try it anyway.",
            *(TESTED_RELEASES[0], TESTED_RELEASES[-1], version, SWITCH),
        )
        return False
    return True


_verdict: bool | None = None


def _should_load(*, is_cpu_chosen: bool) -> bool:
    """Decide once, since vLLM asks twice and a warning should appear once."""
    global _verdict
    if _verdict is None:
        _verdict = _is_wanted() and (is_cpu_chosen or not _has_another_platform()) and _is_tested()
    return _verdict


def platform() -> str | None:
    """The entry point in `vllm.platform_plugins`."""
    return f"{_PLATFORM_MODULE}.LatentOpsPlatform" if _should_load(is_cpu_chosen=False) else None


def general() -> None:
    """The entry point in `vllm.general_plugins`, which each of vLLM's processes calls.

    With VLLM_TARGET_DEVICE=cpu, vLLM makes its own CPU platform and asks no platform plug-in. That
    is how one serves on the CPU of a machine with a GPU, so the platform becomes ours here.
    """
    from vllm import envs, platforms

    if _should_load(is_cpu_chosen=envs.VLLM_TARGET_DEVICE == "cpu"):
        current, ours = platforms.current_platform, importlib.import_module(_PLATFORM_MODULE)
        current.__class__ = ours.LatentOpsPlatform
        ours.hide_gpu_triton()
