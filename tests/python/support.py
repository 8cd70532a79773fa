"""Float64 definitions, and the tensors of an ordinary call."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np

from latentops import _reference, list_ops

ROOT = Path(__file__).parents[2]
BF16 = ml_dtypes.bfloat16
FLOATS = [np.float16, BF16, np.float32]
BYTES = [np.int8, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
STYLES = ["pairs_to_halves", "halves", "pairs"]
BUILT_INS = set(list_ops())  # before any test loads a plug-in
WITH_PACKED_WEIGHTS = {
    *("pack_weight", "pack_blocks", "pack_scaled", "unpack_weight"),
    *("linear", "head_linear", "gated_mlp", "moe", "embedding", "mla_prolog", "mla_epilog"),
}
CPU_ONLY = {"attention", "compress", "conv2d_3x3", "pack_conv2d_3x3", "route", *WITH_PACKED_WEIGHTS}
SENTINEL = 0x5A


def wide(array):
    return np.asarray(array).astype(np.float64)


def bits(array):
    return array.view(f"u{array.itemsize}")


def sentinels(shape, dtype):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = SENTINEL
    return array


def is_untouched(array):
    return bool((np.ascontiguousarray(array).view(np.uint8) == SENTINEL).all())


def exact_norm(x, gamma, epsilon=1e-5):
    """Return the values, and the sizes against which their errors are judged."""
    value = _reference.rms_norm(wide(x), wide(gamma), epsilon)
    return np.stack([value, abs(value)])


def exact_rope(x, cos, sin, style="pairs_to_halves"):
    kept, turned = _reference.rope_terms(wide(x), wide(cos), wide(sin), style)
    return np.stack([kept + turned, np.maximum(abs(kept), abs(turned))])


def assert_rounded(got, exact):
    """Allow half a step for the one rounding, and 1e-5 of the size for fp32 arithmetic."""
    value, size = exact
    assert got.shape == value.shape
    if got.dtype == np.int8:
        value, step = value.clip(-128, 127), 1
    else:
        info = ml_dtypes.finfo(got.dtype)
        value = value.clip(float(info.min), float(info.max))
        normal = np.maximum(abs(value), float(info.smallest_normal))
        step = 2 ** np.floor(np.log2(normal)) * float(info.eps)
    np.testing.assert_array_less(abs(wide(got) - value), step / 2 + 1e-5 * size + 1e-38)


def paged_call(tokens=8, dtype=np.float16, pages=4, latent=512, rotary=64):
    """The keyword arguments of a decode step that writes slots 0, 1, and so on."""
    random = np.random.default_rng(tokens)
    return {
        "kv": random.standard_normal((tokens, 1, 1, latent + rotary)).astype(dtype),
        "gamma": random.uniform(0.5, 1.5, latent).astype(dtype),
        "cos": random.uniform(-1, 1, (tokens, 1, 1, rotary)).astype(dtype),
        "sin": random.uniform(-1, 1, (tokens, 1, 1, rotary)).astype(dtype),
        "index": np.arange(tokens),
        "k_cache": sentinels((pages, 16, 1, rotary), dtype),
        "c_kv_cache": sentinels((pages, 16, 1, latent), dtype),
        "cache_mode": "PA",
    }


def assert_written(call):
    """The slots of a `paged_call` hold their tokens, and no other slot has changed."""
    kv, slots, latent = call["kv"], call["index"], len(call["gamma"])
    for cache, exact in (
        (call["c_kv_cache"], exact_norm(kv[..., :latent], call["gamma"])),
        (call["k_cache"], exact_rope(kv[..., latent:], call["cos"], call["sin"])),
    ):
        rows = cache.reshape(cache.shape[0] * cache.shape[1], -1)
        assert_rounded(rows[slots[slots >= 0]], exact[:, slots >= 0, 0, 0])
        assert is_untouched(np.delete(rows, slots[slots >= 0], 0))


def run(*command, cwd=None, status=0, **environment):
    """Return what a command prints. It sees none of the caller's LATENTOPS_ settings."""
    inherited = {key: value for key, value in os.environ.items() if "LATENTOPS_" not in key}
    done = subprocess.run(
        command,
        cwd=cwd,
        env=inherited | {"LATENTOPS_TUNING": ""} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def run_python(source, **options):
    return run(sys.executable, "-c", textwrap.dedent(source), cwd=Path(__file__).parent, **options)
