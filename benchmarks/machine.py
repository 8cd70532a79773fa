"""What every benchmark does to, and says of, the machine that it runs on."""

import ctypes
import platform
from pathlib import Path

import torch

import latentops as lo

BUILD = Path(__file__).parents[1] / "build" / "bench"


def keep_freed_memory() -> None:
    """Otherwise torch would pay for fresh pages in every call."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def need_vectorising_compiler() -> str:
    """Return torch.compile's instruction set. Where its probe fails, it makes scalar code."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    if not pick_vec_isa():
        raise SystemExit("torch.compile cannot use this CPU's vectors, so it would be no fair peer")
    return str(pick_vec_isa())


def _cpu_name() -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    family = f" (family {facts['cpu family']}, model {facts['model']})" if "model" in facts else ""
    return facts.get("model name", platform.machine()) + family


def describe() -> dict[str, str]:
    return {"cpu": _cpu_name(), "isa": lo.info()["isa"], "torch": str(torch.__version__)}
