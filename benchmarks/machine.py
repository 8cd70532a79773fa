"""What every benchmark does to, and says of, the machine that it runs on."""

import ctypes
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


# A virtual machine's CPU often has no name but its family and model numbers.
_CORES = {
    ("6", "85"): "Skylake",
    ("6", "106"): "Ice Lake",
    ("6", "143"): "Sapphire Rapids",
    ("6", "207"): "Emerald Rapids",
    ("23", "1"): "Zen 1",
    ("23", "49"): "Zen 2",
    ("25", "1"): "Zen 3",
    ("25", "17"): "Zen 4",
    ("26", "2"): "Zen 5",
}


def cpu_name() -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    if "CPU part" in facts:
        return f"Arm {facts['CPU implementer']} {facts['CPU part']}"
    family, model = facts["cpu family"], facts["model"]
    return _CORES.get((family, model), f"{facts['model name']} (family {family}, model {model})")


def describe(cpu: str) -> dict[str, str]:
    return {"cpu": cpu, "isa": lo.info()["isa"], "torch": str(torch.__version__)}
