"""`latentops selftest`: a device's results beside float64."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from latentops import _ascend, _reference
from latentops._devices import Case, Cpu, Cuda, Device, Npu, UnavailableError
from latentops._reference import Array
from latentops.cli import selftest_cache, selftest_rows, selftest_torch_npu
from latentops.cli.samples import PRECISION, sample, step

BATCH, LENGTH, PAGES, PAGE_SIZE, ROTARY = 2, 131, 6, 128, 64
SENTINEL = 99.0
MODES = ("Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ")


@dataclass
class RopeCase:
    dtype: str

    def __str__(self) -> str:
        return f"rope, {self.dtype}"

    def error(self, device: Device) -> float:
        random = np.random.default_rng(0)
        inputs = [sample(random, BATCH, heads, LENGTH, ROTARY) for heads in (8, 1, 1)]
        got = device.get(device.rope(*(device.put(each, self.dtype) for each in inputs)))
        exact, size = _reference.rope_with_sizes(*inputs)
        return float(np.max(abs(got - exact) / step(size, self.dtype)))


@dataclass
class WriteCase:
    dtype: str
    mode: str
    extra: str = ""  # "outputs", "skips", "int8", "int8 with offsets" or "v"

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.mode, self.dtype, self.extra)))

    def _index(self, random: np.random.Generator) -> Array:
        index: Array
        if self.mode == "Norm":
            index = np.stack([random.permutation(2 * LENGTH)[:LENGTH] for _ in range(BATCH)])
        elif "BLK" in self.mode:
            index = random.permutation(PAGES)[: BATCH * -(-LENGTH // PAGE_SIZE)] * PAGE_SIZE
        else:
            index = random.permutation(PAGES * PAGE_SIZE)[: BATCH * LENGTH]
        if self.extra == "skips":
            index[::3] = -1
        return index

    def _rows(self, kv: Array, gamma: Array, angles: list[Array], v: Array) -> list[Array]:
        """Return the key rows and the latent rows, each as [values, sizes]."""
        normed = _reference.rms_norm(kv[..., : len(gamma)], gamma)
        plain = np.stack([normed, abs(normed)])
        if self.extra != "v":
            return [np.stack(_reference.rope_with_sizes(kv[..., len(gamma) :], *angles)), plain]
        plain[..., :ROTARY] = _reference.rope_with_sizes(normed[..., :ROTARY], *angles)
        return [plain, np.stack([v, abs(v)])]

    def error(self, device: Device) -> float:
        """Return the worst error in steps of the stored type. A stray write is a vast one."""
        random, has_v = np.random.default_rng(0), self.extra == "v"
        kv = sample(random, BATCH, 1, LENGTH, 192 if has_v else 512 + ROTARY)
        gamma, v = sample(random, 192 if has_v else 512), sample(random, BATCH, 1, LENGTH, 128)
        angles = [sample(random, BATCH, 1, LENGTH, ROTARY) for _ in range(2)]
        index, stored = self._index(random), "int8" if "int8" in self.extra else self.dtype
        options = {"cache_mode": self.mode, "is_output_kv": self.extra == "outputs"}
        if has_v:
            options["v"] = device.put(v, self.dtype)
        parts, caches, expected = self._rows(kv, gamma, angles, v), [], []
        for part, (rows, sizes) in zip(("k_rope", "c_kv"), parts, strict=True):
            width = rows.shape[-1]
            if stored == "int8":
                scale, offset = 16 * sample(random, width), 4 * sample(random, width)
                options[f"{part}_scale"] = device.put(scale, "float32")
                if "offsets" in self.extra:
                    options[f"{part}_offset"] = device.put(offset, "float32")
                rows = np.clip(rows * scale + offset * ("offsets" in self.extra), -128, 127)
            outer = (BATCH, 1, 2 * LENGTH) if self.mode == "Norm" else (PAGES, PAGE_SIZE, 1)
            exact, steps = np.full((*outer, width), SENTINEL), np.full((*outer, width), 1e-9)
            caches.append(device.put(exact, stored))
            for target, source in ((exact, rows), (steps, step(sizes, stored))):
                _reference.scatter(target, source, index, self.mode, 32 if stored == "int8" else 16)
            expected.append((exact, steps))
        inputs = [device.put(each, self.dtype) for each in (kv, gamma, *angles)]
        results = device.write(*inputs, device.put(index, "int64"), *caches, **options)
        if self.extra == "outputs":
            caches += results
            expected += [(rows, step(sizes, self.dtype)) for rows, sizes in parts]
        pairs = zip(map(device.get, caches), expected, strict=True)
        return float(np.max([np.max(abs(got - exact) / steps) for got, (exact, steps) in pairs]))


# Within the limits of the vendor's kernels.
VENDOR_CASES: list[Case] = [
    *(WriteCase(dtype, mode) for mode in MODES for dtype in PRECISION),
    *(WriteCase("float16", mode, "int8") for mode in MODES[2:]),
    *(
        WriteCase("float16", "PA", extra)
        for extra in ("int8 with offsets", "skips", "outputs", "v")
    ),
    *(RopeCase(dtype) for dtype in PRECISION),
]
CASES: list[Case] = [*VENDOR_CASES, *selftest_cache.CASES, *selftest_rows.CASES]
DEVICES: dict[str, Callable[[], Device]] = {"cpu": Cpu, "cuda": Cuda, "npu": Npu}


def cases_of(device_name: str) -> list[Case]:
    if device_name == "cuda":
        return CASES
    return [*(VENDOR_CASES if device_name == "npu" else CASES), *selftest_torch_npu.CASES]


def _outcome(case: Case, device: Device) -> tuple[str, str]:
    try:
        error = case.error(device)
    except (UnavailableError, _ascend.UnsupportedError) as reason:
        return "skipped", str(reason)
    except Exception as failure:  # The vendor's code may raise anything, and other cases remain.
        return "FAILED", f"{type(failure).__name__}: {failure}".partition("\n")[0]
    return "ok" if error <= 1 else "FAILED", f"{error:.2g}"


def run_selftest(console: Console, device_name: str) -> int:
    """Print a row for each case, and return the exit status."""
    try:
        device = DEVICES[device_name]()
    except UnavailableError as reason:
        print(f"latentops: {reason}", file=sys.stderr)
        return 2
    console.print(Text(f"Device: {device.name}\nAn error of 1 is the most that a case allows."))
    table = Table("case", "result", "worst error", box=box.SIMPLE_HEAD)
    counts = {"ok": 0, "skipped": 0, "FAILED": 0}
    for case in cases_of(device_name):
        result, detail = _outcome(case, device)
        counts[result] += 1
        colour = {"ok": "green", "skipped": "yellow", "FAILED": "red"}[result]
        table.add_row(str(case), Text(result, colour), Text(detail))
    console.print(table)
    console.print(Text(", ".join(f"{count} {name.lower()}" for name, count in counts.items())))
    return 1 if counts["FAILED"] else 0
