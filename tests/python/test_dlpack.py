"""Producers that we know only through DLPack, and our declaration of its ABI."""

import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest

import latentops as lo
from support import ROOT, assert_written, is_untouched, paged_call, run


class Producer:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class CopyingProducer(Producer):
    def __dlpack__(self, **options):
        return self.array.__dlpack__(copy=True, **options)


def from_dlpack(source):
    return Producer(np.from_dlpack(source))


@pytest.mark.parametrize("producer", [Producer, OldProducer])
def test_any_producer_is_written_in_place(producer):
    call = paged_call()
    wrapped = {name: producer(value) for name, value in call.items() if name != "cache_mode"}
    _, c_kv = lo.kv_rmsnorm_rope_cache(**call | wrapped, is_output_kv=True)
    assert_written(call)
    assert isinstance(c_kv, Producer)
    assert np.array_equal(c_kv.array[:, 0], call["c_kv_cache"][0, :8])


@pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="this NumPy's capsules have no flags"
)
def test_a_write_to_a_copy_or_to_read_only_memory_is_refused():
    call = paged_call()
    frozen = call["k_cache"].view()
    frozen.flags.writeable = False
    for k_cache in (CopyingProducer(call["k_cache"]), Producer(frozen)):
        with pytest.raises(ValueError, match="k_cache: expected a writable tensor"):
            lo.kv_rmsnorm_rope_cache(**call | {"k_cache": k_cache})
    assert is_untouched(call["c_kv_cache"])


@pytest.mark.parametrize("module", ["jaxlib._jax", "jax", "tensorflow.python.framework.ops"])
def test_an_immutable_array_is_read_but_never_written(module):
    """Their capsules are of the old kind, which cannot say that it is read-only."""
    immutable = type("Array", (OldProducer,), {"__module__": module})
    subclass = type("Subclass", (immutable,), {})
    call, x = paged_call(), np.float32([0, 0])
    for kind in (immutable, subclass):
        with pytest.raises(ValueError, match="k_cache: expected a writable tensor"):
            lo.kv_rmsnorm_rope_cache(**call | {"k_cache": kind(call["k_cache"])})
        with pytest.raises(ValueError, match="y: expected a writable tensor"):
            lo.sigmoid(np.float32([1, 1]), out=kind(x))
    assert is_untouched(call["k_cache"])
    assert lo.sigmoid(immutable(x), out=np.empty_like(x)).tolist() == [0.5, 0.5]


def test_our_structs_match_the_real_header():
    package = Path(importlib.util.find_spec("tvm_ffi").origin).parent
    compiler = os.environ.get("CXX", "c++").split()
    source = Path(__file__).with_name("dlpack_layout.cc")
    run(
        *compiler,
        "-std=c++20",
        "-fsyntax-only",
        *(f"-I{each}" for each in (package / "include", ROOT, ROOT / "include")),
        source,
    )
