"""Settings, threads, and what the package says about itself."""

import ctypes
import inspect
import platform
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import latentops as lo
from latentops._schema import Schema
from support import assert_written, paged_call, run_python

PACKING = ("pack_weight", "pack_blocks", "pack_scaled", "unpack_weight")
# These have no default in Python, or one that depends on the other arguments.
NOT_THE_SCHEMAS = {
    ("attention", "window"),
    ("mla_attention", "window"),
    ("group_norm", "groups"),
    ("group_norm_silu", "groups"),
    ("route", "top_k"),
    ("head_linear", "rows"),
    ("mla_prolog", "heads"),
    ("mla_prolog", "dtype"),
    ("mla_epilog", "dtype"),
}
TYPED = [op for op in lo.list_ops() if op == "sigmoid_backward" or not op.endswith("_backward")]
TYPED = [op for op in TYPED if op not in PACKING]  # PackedWeight's methods stand for those.


@pytest.mark.parametrize("name", TYPED)
def test_a_function_has_its_schemas_arguments_and_defaults(name):
    parameters = dict(inspect.signature(getattr(lo, name)).parameters)
    schema = Schema(name)
    inputs, names = {}, [argument.name for argument in schema.inputs]
    for argument in schema.inputs:  # A LatentCache stands for all the arguments with its prefix.
        owner = "extra_cache" if "extra_cache" in argument.name else argument.name.partition("_")[0]
        if f"{argument.name.rpartition('_')[0]}_columns" in names:  # a part of a PackedWeight
            continue
        if argument.name == "is_split":  # which kv_b's shape says
            continue
        if (
            owner in ("cache", "extra_cache", "source", "target")
            and owner in parameters
            and argument.name not in parameters
        ):
            inputs[owner] = None
        else:
            is_none = argument.default == "none" and argument.name != "approximate"  # as in torch
            inputs[argument.name] = None if is_none else argument.default
    assert (parameters.pop("out", None) is not None) == bool(schema.outputs)
    assert list(parameters) == list(inputs)
    for argument, parameter in parameters.items():
        default = None if parameter.default is parameter.empty else parameter.default
        assert default == inputs[argument] or (
            default is None and (name, argument) in NOT_THE_SCHEMAS
        )


def linux_grants_amx():
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    is_x86 = platform.machine() == "x86_64"
    return is_x86 and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def test_the_instruction_sets_are_those_that_linux_reports():
    needs = {"portable": set(), "neon": {"asimd"}, "avx2": {"avx2", "fma", "f16c"}}
    needs["avx_vnni"] = needs["avx2"] | {"avx_vnni"}
    needs["avx512"] = needs["avx2"] | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    needs["avx512_vnni"] = needs["avx512"] | {"avx512_vnni"}
    needs["avx512_bf16"] = needs["avx512_vnni"] | {"avx512_bf16"}
    needs["amx"] = needs["avx512_bf16"] | {"amx_bf16"} if linux_grants_amx() else {"a refusal"}
    needs["neon_dot"] = {"asimd", "asimddp"}
    needs["neon_i8mm"] = needs["neon_dot"] | {"i8mm"}
    needs["neon_bf16"] = needs["neon_i8mm"] | {"bf16"}
    reported = set(Path("/proc/cpuinfo").read_text().split())
    assert lo.info()["available_isas"] == [isa for isa in needs if needs[isa] <= reported]


def test_info_and_list_ops():
    assert {"kv_rmsnorm_rope_cache", "norm_rope_reshape", "rms_norm", "rope"} <= set(lo.list_ops())
    assert all("cpu" in backends for backends in lo.list_ops().values())
    lo.set_num_threads(3)
    assert lo.info()["threads"] == lo.get_num_threads() == 3
    assert lo.info()["version"] == lo.__version__


@pytest.mark.parametrize(
    ("setter", "value", "error"),
    [
        (lo.set_num_threads, 0, ValueError),
        (lo.set_num_threads, 2**40, ValueError),
        (lo.set_num_threads, 1.5, TypeError),
        (lo.set_max_isa, "sse", ValueError),
        (lo.set_streaming, "often", ValueError),
    ],
)
def test_a_bad_setting_is_refused_and_changes_nothing(setter, value, error):
    before = lo.info()
    with pytest.raises(error, match=rf"^\[{setter.__name__}\] \w+: expected"):
        setter(value)
    assert lo.info() == before


def test_the_environment_gives_the_first_settings():
    source = "import latentops as lo; print(lo.info()['isa'], lo.info()['threads'])"
    assert run_python(source, LATENTOPS_ISA="portable", LATENTOPS_NUM_THREADS="7") == "portable 7\n"


def test_numpy_alone_is_enough():
    run_python("""
        import sys
        sys.modules["torch"] = sys.modules["ml_dtypes"] = None
        import numpy as np, latentops as lo
        assert lo.rms_norm(np.float16([2, -2]), np.float16([1, 3])).tolist() == [1, -3]
    """)


def test_calls_from_many_threads_at_once():
    lo.set_num_threads(3)

    def write(tokens):
        call = paged_call(tokens, pages=64)
        for _ in range(20):
            lo.kv_rmsnorm_rope_cache(**call)
        assert_written(call)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(0, 1000, 90)))


def test_another_thread_runs_during_a_call():
    x, gamma = np.ones((16384, 512), np.float32), np.ones(512, np.float32)
    out = np.zeros_like(x)
    seen_half_written = threading.Event()
    deadline = time.monotonic() + 60

    def write():
        while not seen_half_written.is_set() and time.monotonic() < deadline:
            lo.rms_norm(x, np.negative(gamma, out=gamma), out=out)

    lo.set_num_threads(1)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while not writing.done():
            first, last = out[:: len(out) - 1, 0].tolist()
            if first != last:
                seen_half_written.set()
    assert seen_half_written.is_set()


def test_a_forked_child_gets_a_fresh_pool():
    run_python("""
        import os, signal, numpy as np, latentops as lo
        lo.set_num_threads(3)
        x = np.ones((4096, 512), np.float32)
        expected = lo.rms_norm(x, x[0])
        if os.fork() == 0:
            signal.alarm(60)
            same = np.array_equal(lo.rms_norm(x, x[0]), expected)
            os._exit(0 if same and len(os.listdir("/proc/self/task")) == 3 else 1)
        assert os.wait()[1] == 0
    """)
