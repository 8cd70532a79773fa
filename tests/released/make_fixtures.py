"""Records what the installed release exports and stores, in a new folder. See README.md."""

import gzip
import io
import json
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
import torch

import latentops as lo
import released_interface as interface
import released_samples as samples
from latentops import _native, _results
from latentops.transformers import PagedCache, patch
from support import run

SOURCES = Path(__file__).parent
FOLDER = SOURCES / lo.__version__
FLOATS, BYTES = ("fp32", "fp16", "bf16"), ("int8", "fp8_e4m3fn", "fp8_e5m2")


def write_table(name, table):
    """JSON, with a line for each entry."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items()]
    (FOLDER / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_compressed(name, contents):
    (FOLDER / f"{name}.gz").write_bytes(gzip.compress(contents, mtime=0))


def saved_by_torch(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def empty_latent_caches(like):
    """Yield each kind of cache as (how it was made, format, layout), cache."""
    widths = samples.LATENT_DIM, samples.ROPE_DIM

    def zeros(width, format):
        return _results.zeros(like, [2, 2, width], format)

    def vector(value, width=1):
        return _results.zeros(like, [width], "fp32") + value

    for format in ("int8_tiled", "fp8_ds_mla"):
        cache = lo.LatentCache.allocate(2, 2, *widths, format=format, like=like)
        yield ("rows", format, "nd"), cache
    for layout in ("nd", "nz"):
        for format in FLOATS + BYTES:
            scale, scales = None, {}
            if format in BYTES:
                scale = 0.5
                scales = {"latent_scale": vector(2, widths[0]), "rope_scale": vector(4)}
            if format == "int8":
                scales |= {"latent_offset": vector(3, widths[0]), "rope_offset": vector(-5)}
            rows, parts = zeros(sum(widths), format), [zeros(width, format) for width in widths]
            joined = lo.LatentCache.from_rows(rows, widths[0], dequant_scale=scale, layout=layout)
            yield ("rows", format, layout), joined
            yield ("split", format, layout), lo.LatentCache(*parts, layout=layout, **scales)


def latent_caches(like):
    caches = dict(empty_latent_caches(like))
    for cache in caches.values():
        lo.cache_write(cache, samples.ROWS, None, None, None, samples.SLOTS)
    return caches


def paged_caches():
    caches = {"empty": PagedCache()}
    for family, format in samples.PAGED:
        model = patch(samples.fixed_model(family), format, page_size=samples.PAGE_SIZE)
        caches[family, format] = samples.cache_of(model)
    return caches


def packed_weights():
    packed = {}
    for isa in lo.info()["available_isas"]:
        lo.set_max_isa(isa)
        packed[isa] = lo.pack_conv2d_3x3(samples.TAPS)
    return packed


def write_tuning():
    """Every tile gets a size that is not its standard one."""
    os.environ["LATENTOPS_TUNING"] = str(FOLDER / "tuning.txt")
    for op in lo.list_ops():
        if tiles := lo.tiling(op):
            sizes = {name: max({*t.candidates} - {t.standard}) for name, t in tiles.items()}
            lo.set_tiling(op, **sizes)
            _native.save_tuning(op)
    assert samples.machine_line() in (FOLDER / "tuning.txt").read_text().splitlines()


def build_for(machine, scratch):
    """Link against a library that has only the release's names, so that any machine will do."""
    (folder := FOLDER / machine).mkdir()
    names = [name for name in interface.exported_symbols() if name.startswith("latentops_")]
    (scratch / "names.c").write_text("".join(f"void {name}(void) {{}}\n" for name in names))
    cc, cxx, names_only = (
        f"{machine}-linux-gnu-gcc",
        f"{machine}-linux-gnu-g++",
        scratch / "names.so",
    )
    soname = f"-Wl,-soname,{interface.LIBRARY.name}"
    run(cc, "-shared", soname, scratch / "names.c", "-o", names_only)
    # Small, and with no path of this machine inside.
    flags = ("-Os", "-s", "-DNDEBUG", "-Wl,-z,norelro,--no-undefined", f"-I{interface.INCLUDE}")
    run(cc, "-std=c99", *flags, SOURCES / "program.c", names_only, "-o", folder / "program")
    shared = ("-shared", "-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden")
    run(cxx, "-std=c++20", *flags, *shared, SOURCES / "plugin.cc", "-o", folder / "plugin.so")


def main():
    FOLDER.mkdir()  # A release's files are never made anew.
    # This fills the results of torch.empty with NaN, so that no stray memory gets into a file.
    torch.use_deterministic_algorithms(True)

    write_table("python.json", interface.python_names())
    write_table("command_line.json", interface.command_line())
    write_table("torch_ops.json", {k: str(v) for k, v in interface.torch_schemas().items()})
    (FOLDER / "symbols.txt").write_text("\n".join(interface.exported_symbols()) + "\n")

    write_compressed("latent_caches.pickle", pickle.dumps(latent_caches(np.empty(0))))
    write_compressed("latent_caches.pt", saved_by_torch(latent_caches(torch.empty(0))))
    write_compressed("paged_caches.pickle", pickle.dumps(paged_caches()))
    write_compressed("paged_caches.pt", saved_by_torch(paged_caches()))
    write_compressed("packed_weights.pickle", pickle.dumps(packed_weights()))
    write_tuning()
    with tempfile.TemporaryDirectory() as scratch:
        for machine in ("x86_64", "aarch64"):
            build_for(machine, Path(scratch))


if __name__ == "__main__":
    main()
