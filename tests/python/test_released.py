"""What was written against a release still works, and what it stored still opens.

The files in tests/released were made by the releases themselves. See docs/compatibility.md.
"""

import gzip
import io
import json
import pickle
import platform
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import latentops as lo
import released_interface as interface
import released_samples as samples
from latentops.transformers import PagedCache, patch
from models import CACHE, assert_close, assert_same_generation, error_of, generate, tokens
from support import ROOT, run

SOURCES = ROOT / "tests" / "released"
RELEASES = sorted(SOURCES.glob("[0-9]*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def table(release, name):
    return json.loads((release / name).read_text())


@pytest.fixture(autouse=True)
def _keep_ml_dtypes_flags():
    """A pickle writes an older ml_dtypes' flags into today's dtypes, which `finfo` then misses."""
    dtypes = [np.dtype(getattr(ml_dtypes, n)) for n in ("bfloat16", "float8_e4m3fn", "float8_e5m2")]
    states = [dtype.__reduce__()[2] for dtype in dtypes]
    yield
    for dtype, state in zip(dtypes, states, strict=True):
        dtype.__setstate__(state)


def opened(release, name):
    contents = gzip.decompress((release / f"{name}.gz").read_bytes())
    if name.endswith(".pt"):
        return torch.load(io.BytesIO(contents), weights_only=False)
    return pickle.loads(contents)


def test_the_first_release_is_recorded():
    assert SOURCES / "0.1.0" in RELEASES


def test_python_names_take_the_same_calls(release):
    today, problems = interface.python_names(), []
    for name, old in table(release, "python.json").items():
        if name not in today or (old is None) != (today[name] is None):
            problems.append(f"{name} is gone, or is another kind of thing")
        elif old is not None:
            problems += [f"{name}: {why}" for why in interface.broken_calls(old, today[name])]
    assert problems == []


@pytest.mark.parametrize(
    ("new", "problems"),
    [
        (lambda renamed, /, b=0, c=1, d=2, e=3, *, f=4, **more: 0, []),
        (lambda a, /, b, c=1, *, e=2: 0, ["d is gone"]),
        (lambda a, /, b, c=5, *, d=2: 0, ["c has another default"]),
        (lambda a, /, b, e=0, c=1, *, d=2: 0, ["c has moved"]),
        (lambda a, /, b, *, c=1, d=2: 0, ["c is keyword_only"]),
        (lambda a, b, /, c=1, *, d=2: 0, ["b is positional_only"]),
        (lambda a, /, b, c=1, *, d=2, e: 0, ["e is new, and has no default"]),
    ],
)
def test_the_comparison_of_signatures_finds_each_break(new, problems):
    old = interface.signature(lambda a, /, b, c=1, *, d=2: 0)
    assert list(interface.broken_calls(old, interface.signature(new))) == problems


def test_the_command_line_takes_the_same_arguments(release):
    today, released = interface.command_line(), table(release, "command_line.json")
    for name, old in released.items():
        new = today[name]
        assert (new["values"], new["default"]) == (old["values"], old["default"]), name
        assert new["required"] <= old["required"], name
        if new["choices"] is not None:
            assert old["choices"] is not None, name
            assert set(old["choices"]) <= set(new["choices"]), name
    for name in today.keys() - released.keys():
        is_of_an_old_command = f"{name.rpartition(' ')[0]} --help" in released
        assert not (is_of_an_old_command and today[name]["required"]), name


def test_torch_schemas_are_backward_compatible(release):
    today = interface.torch_schemas()
    for name, old in table(release, "torch_ops.json").items():
        assert today[name].is_backward_compatible_with(torch._C.parse_schema(old)), (
            old,
            today[name],
        )


def test_the_library_exports_the_same_symbols(release):
    released = (release / "symbols.txt").read_text().split()
    assert set(released) - set(interface.exported_symbols()) == set()


def run_with_our_library(program, plugin):
    return run(program, plugin, LD_LIBRARY_PATH=str(interface.LIBRARY.parent))


def test_a_built_c_program_runs_with_a_built_plugin(release):
    folder = release / platform.machine()
    assert run_with_our_library(folder / "program", folder / "plugin.so") == "ok\n"


def test_their_sources_still_compile(tmp_path):
    include, program = f"-I{interface.INCLUDE}", tmp_path / "program"
    run("c++", "-std=c++20", "-fsyntax-only", include, SOURCES / "plugin.cc")
    run("cc", "-std=c99", include, SOURCES / "program.c", interface.LIBRARY, "-o", program)
    assert run_with_our_library(program, RELEASES[-1] / platform.machine() / "plugin.so") == "ok\n"


@pytest.fixture
def plugin(release):
    names = lo.load_plugin(release / platform.machine() / "plugin.so", replace=True)
    assert {"released_scale", "released_scale_backward", "released_count"} <= set(names)


def test_a_built_plugin_computes_checks_and_differentiates(plugin):
    x, bias = torch.arange(24.0).reshape(4, 6).T.requires_grad_(), torch.ones(6, 4)
    with lo.profile() as profile:
        y = lo.ops.released_scale(x, bias, alpha=3, sign="minus")
    assert torch.equal(y, 1 - 3 * x)
    assert torch.equal(torch.autograd.grad(y, x, x)[0], -3 * x)
    assert profile.calls[0].operations == 2 * 24
    assert lo.tiling("released_scale")["grain"] == (4, "standard", 4, [4, 4096], False)
    with torch.autocast("cpu"):
        assert torch.equal(torch.ops.latentops.released_scale(x.bfloat16()), 2 * x)
    with pytest.raises(ValueError, match=r"\[released_scale\] bias: expected shape"):
        lo.ops.released_scale(x, bias[1:])


def test_a_built_plugin_updates_in_place_and_sizes_its_output(plugin):
    counts = np.zeros(3, np.int64)
    assert lo.ops.released_count(counts, np.int32([2, 0, 2])) is None
    copies = lo.ops.released_count(counts, np.int32([1]), step=5, with_copies=True)
    assert copies.tolist() == [1, 1, 5, 5, 2, 2]
    with pytest.raises(IndexError, match=r"\[released_count\] index"):
        lo.ops.released_count(counts, np.int32([0, 3]))
    assert counts.tolist() == [1, 5, 2]


@pytest.mark.parametrize("file", ["latent_caches.pickle", "latent_caches.pt"])
def test_latent_caches_open_and_can_be_read_and_written(release, file):
    caches = opened(release, file)
    assert len(caches) >= 26
    for key, cache in caches.items():
        _, format, layout = key
        assert type(cache) is lo.LatentCache
        facts = cache.format, cache.layout, cache.pages, cache.page_size
        assert facts == (format, layout, 2, 2)
        assert (cache.latent_dim, cache.rope_dim) == (samples.LATENT_DIM, samples.ROPE_DIM)
        lo.cache_write(cache, -samples.ROWS[:1], None, None, None, np.array([1]))
        got = np.concatenate(lo.cache_read(cache, np.array([*samples.SLOTS, 1])), axis=1)
        expected = np.concatenate([samples.ROWS, -samples.ROWS[:1]])
        half_a_step = 7.001 / 127 / 2 if format == "int8_tiled" else 0
        np.testing.assert_allclose(got, expected, rtol=0, atol=half_a_step, err_msg=str(key))


@pytest.mark.parametrize("file", ["paged_caches.pickle", "paged_caches.pt"])
@pytest.mark.parametrize(("family", "format"), samples.PAGED)
def test_generation_continues_from_a_paged_cache(release, file, family, format):
    cache = opened(release, file)[family, format]
    assert type(cache) is PagedCache
    ids, mask = (x[samples.KEPT, : -samples.CROPPED] for x in (samples.PROMPT, samples.MASK))
    assert cache.get_seq_length() == ids.shape[1]
    ids, mask = torch.cat([ids, tokens(3, 2)], 1), torch.nn.functional.pad(mask, (0, 2), value=1)
    call, model = {"input_ids": ids, "attention_mask": mask}, samples.fixed_model(family)
    expected = generate(model, **call)
    got = generate(patch(model, format, page_size=samples.PAGE_SIZE), **call, **{CACHE: cache})
    if format == "fp32":
        assert_same_generation(got, expected)
    else:
        # Rounding may change the tokens that follow, so only the first logits are compared. They
        # are to be as near to the stock model's as with such a cache that is made today.
        anew = generate(model, **call, **{CACHE: samples.cache_of(model)}, max_new_tokens=1)
        old_error, new_error = (error_of(x.logits[0], expected.logits[0]) for x in (got, anew))
        assert old_error < 1.5 * new_error < 0.1


@pytest.mark.parametrize("file", ["paged_caches.pickle", "paged_caches.pt"])
@torch.no_grad()
def test_a_paged_caches_layers_read_and_an_empty_one_fills(release, file):
    caches, model = opened(release, file), samples.fixed_model("youtu")
    stock, is_real = samples.cache_of(model), samples.MASK[samples.KEPT, : -samples.CROPPED]
    for ours, theirs in zip(caches["youtu", "fp32"].layers, stock.layers, strict=True):
        assert_close(ours.keys, theirs.keys * is_real[:, None, :, None])
    patch(model)(samples.PROMPT, **{CACHE: caches["empty"]})
    assert caches["empty"].get_seq_length() == samples.PROMPT.shape[1]


def test_a_paged_cache_that_is_saved_again_loses_the_memory_that_was_never_written(release):
    cache = opened(release, "paged_caches.pt")["youtu", "fp32"]  # where that memory is NaN
    again = pickle.loads(pickle.dumps(cache))
    assert all(rows.isfinite().all() for rows in again.pages.buffers.values())
    assert torch.equal(again.layers[1].keys, cache.layers[1].keys)


# For each instruction set: its number in the label of packed weights, and a set of x86-64 whose
# panels are as wide. That one's weights stand in where the recording machine lacked the set.
PACKED_AS = {
    "x86_64": {
        "portable": (0, "portable"),
        "avx2": (1, "avx2"),
        "avx512": (2, "avx512"),
        "avx512_bf16": (3, "avx512"),
        "amx": (3, "avx512"),
    },
    "aarch64": {"portable": (0, "avx2"), "neon": (4, "avx2"), "neon_bf16": (5, "avx2")},
}


def test_packed_weights_convolve_on_their_instruction_set(release, isa):
    number, recorded = PACKED_AS[platform.machine()][isa]
    packed = opened(release, "packed_weights.pickle")[recorded]
    if recorded != isa:
        packed = packed.copy()
        packed.reshape(-1)[samples.TAPS.size // 9 * 36 + 3] = number  # the label's fourth value
    x = torch.randn(1, 2, 6, 7, generator=torch.Generator().manual_seed(0))
    exact = torch.conv2d(x.double(), torch.from_numpy(samples.TAPS).double(), padding=1)
    got = lo.conv2d_3x3(x.permute(0, 2, 3, 1), packed)
    assert error_of(got.permute(0, 3, 1, 2), exact) < 1e-4


def test_a_tuning_file_is_found_and_used(release, tmp_path):
    heading, _, *entries = (release / "tuning.txt").read_text().splitlines()
    machine, fnv_1a = samples.machine_line(), 2166136261
    for byte in machine.encode():
        fnv_1a = (fnv_1a ^ byte) * 16777619 % 2**32
    path = tmp_path / "latentops" / f"tuning-{fnv_1a}.txt"
    path.parent.mkdir()
    path.write_text("\n".join([heading, machine, *entries]) + "\n")
    source = (
        "import latentops as lo\n"
        "for op in lo.list_ops():\n"
        "    for name, tile in lo.tiling(op).items():\n"
        "        if tile.source == 'tuned': print(f'{op}.{name} {tile.size}')"
    )
    python = ("env", "-u", "LATENTOPS_TUNING", sys.executable, "-c", source)
    assert sorted(run(*python, XDG_CACHE_HOME=str(tmp_path)).splitlines()) == sorted(entries) != []
