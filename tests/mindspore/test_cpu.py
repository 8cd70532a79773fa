"""The real MindSpore on the CPU: writes persist, in order, or the call is refused."""

import sys
import textwrap

import mindspore as ms
import numpy as np
import pytest

import latentops.mindspore as ms_custom_ops
from latentops.cli import selftest
from support import (
    ROOT,
    assert_rounded,
    assert_written,
    exact_norm,
    exact_rope,
    is_untouched,
    paged_call,
    run,
    sentinels,
)

CACHES = ("k_cache", "c_kv_cache")


def write(kv, gamma, cos, sin, index, k_cache, c_kv_cache):
    return ms_custom_ops.kv_rmsnorm_rope_cache(
        kv, gamma, cos, sin, index, k_cache, c_kv_cache, None, None, None, None, 1e-5, 2, False
    )


def tensors_of(call, kind=ms.Tensor):
    arrays = {name: value for name, value in call.items() if name != "cache_mode"}
    return [kind(ms.Tensor(a)) if name in CACHES else ms.Tensor(a) for name, a in arrays.items()]


def assert_caches(call, tensors):
    assert_written(call | {name: t.asnumpy() for name, t in zip(CACHES, tensors[5:], strict=True)})


@pytest.fixture(params=[ms.Tensor, ms.Parameter])
def kind(request):
    return request.param


def test_the_vendors_decode_step(wrap, kind):
    call = paged_call(64) | {"index": np.arange(64) * 1151}
    call["k_cache"] = sentinels((576, 128, 1, 64), np.float16)
    call["c_kv_cache"] = sentinels((576, 128, 1, 512), np.float16)
    tensors = tensors_of(call, kind)
    k_rope, c_kv = wrap(write)(*tensors)
    assert_caches(call, tensors)
    assert_rounded(c_kv.asnumpy(), exact_norm(call["kv"][..., :512], call["gamma"]))
    assert_rounded(k_rope.asnumpy(), exact_rope(call["kv"][..., 512:], call["cos"], call["sin"]))


def by_c_kv_cache(kv, gamma, cos, sin, index, k_cache, cache):
    return ms_custom_ops.kv_rmsnorm_rope_cache(
        kv, gamma, cos, sin, index, k_cache, c_kv_cache=cache, cache_mode=2
    )


def by_ckv_cache(kv, gamma, cos, sin, index, k_cache, cache):
    return ms_custom_ops.kv_rmsnorm_rope_cache(
        kv, gamma, cos, sin, index, k_cache, ckv_cache=cache, cache_mode=2
    )


@pytest.mark.parametrize("by_name", [by_c_kv_cache, by_ckv_cache])
def test_the_latent_cache_has_two_names(wrap, kind, by_name):
    call = paged_call()
    tensors = tensors_of(call, kind)
    wrap(by_name)(*tensors)
    assert_caches(call, tensors)


def test_the_latent_cache_is_given_once(wrap):
    def twice(*tensors):
        return ms_custom_ops.kv_rmsnorm_rope_cache(*tensors, ckv_cache=tensors[6])

    def never(*tensors):
        return ms_custom_ops.kv_rmsnorm_rope_cache(*tensors[:6])

    for step, got in ((twice, "both"), (never, "neither")):
        with pytest.raises(TypeError, match=f"c_kv_cache or ckv_cache: expected one .* got {got}"):
            wrap(step)(*tensors_of(paged_call()))


class MindSpore:
    """A device for the self-test's cases."""

    def __init__(self, wrap):
        self.wrap = wrap

    def put(self, array, dtype):
        return ms.Tensor(array).astype(getattr(ms, dtype))

    def get(self, tensor):
        return tensor.astype(ms.float32).asnumpy().astype(np.float64)

    def write(self, *tensors, cache_mode, is_output_kv, **scales):
        def call(*arguments):
            return ms_custom_ops.kv_rmsnorm_rope_cache(*arguments)

        names = ("k_rope_scale", "c_kv_scale", "k_rope_offset", "c_kv_offset")
        mode = selftest.MODES.index(cache_mode)
        return self.wrap(call)(*tensors, *map(scales.get, names), 1e-5, mode, is_output_kv)


WRITES = [c for c in selftest.CASES if isinstance(c, selftest.WriteCase) and c.extra != "v"]


@pytest.mark.parametrize("case", WRITES, ids=str)
def test_every_mode_and_type_matches_float64(wrap, case):
    assert case.error(MindSpore(wrap)) <= 0.51


def test_norm_rope_reshape(wrap, kind):
    def step(*tensors):
        return ms_custom_ops.norm_rope_reshape(*tensors, epsilon=0.5)

    call = paged_call(3)
    x, key, gamma = call["kv"][:, 0, :, :512], call["kv"][:, 0, 0, 512:], call["gamma"]
    cos, sin = call["cos"][:, 0, 0], call["sin"][:, 0, 0]
    cache = kind(ms.Tensor(sentinels((2, 4, 1, 576), np.float16)))
    inputs = (ms.Tensor(a.copy()) for a in (x, gamma, key, cos, sin, np.int32([1, 2, 3])))
    returned = wrap(step)(*inputs, cache)
    for rows in (cache.asnumpy().reshape(8, 576), returned.asnumpy().reshape(8, 576)):
        assert_rounded(rows[1:4, :512], exact_norm(x[:, 0], gamma, 0.5))
        assert_rounded(rows[1:4, 512:], exact_rope(key, cos, sin, "halves"))
        assert is_untouched(rows[[0, 4, 5, 6, 7]])


def test_reads_are_ordered_around_writes_whose_results_are_unused(wrap, kind):
    def step(kv, gamma, cos, sin, index, k_cache, c_kv_cache):
        before = c_kv_cache * 1
        write(-kv, gamma, cos, sin, index, k_cache, c_kv_cache)
        between = c_kv_cache * 1
        write(kv, gamma, cos, sin, index, k_cache, c_kv_cache)
        return before, between, c_kv_cache * 1

    call = paged_call()
    tensors = tensors_of(call, kind)
    before, between, after = (result.asnumpy() for result in wrap(step)(*tensors))
    assert_caches(call, tensors)
    assert is_untouched(before)
    assert np.array_equal(between[0, :8], -after[0, :8])
    assert np.array_equal(after, tensors[6].asnumpy())


def test_a_function_with_no_result_writes_on_every_call(wrap, kind):
    def step(*tensors):
        write(*tensors)

    call, compiled = paged_call(), wrap(step)
    for _ in range(2):  # The second set of caches reuses the compiled graph.
        tensors = tensors_of(call, kind)
        for half in (np.where(np.arange(8) < 4, call["index"], -1), call["index"]):
            compiled(*tensors[:4], ms.Tensor(half), *tensors[5:])
            assert_caches(call | {"index": half}, tensors)


def test_a_write_survives_nested_functions_with_no_result(kind):
    def inner(*tensors):
        write(*tensors)

    def outer(*tensors):
        inner(*tensors)

    tensors = tensors_of(call := paged_call(), kind)
    ms.jit(outer)(*tensors)
    assert_caches(call, tensors)


def test_strided_and_fp32_inputs_do_not_swallow_the_write(wrap):
    call = paged_call()
    call["gamma"] = call["gamma"].astype(np.float32)
    tensors = tensors_of(call)
    projection = ms.Tensor(np.concatenate([call["kv"] * 0, call["kv"]], -1))
    wrap(write)(projection[..., 576:], *tensors[1:])
    assert_caches(call, tensors)


@pytest.mark.parametrize(
    ("shape", "view"),
    [((2, 4, 16, 1, 64), np.s_[1]), ((4, 16, 1, 576), np.s_[..., :64])],
    ids=["layer", "columns"],
)
def test_a_view_is_written_in_place_eagerly_and_refused_in_a_graph(shape, view):
    tensors, pool = tensors_of(call := paged_call()), ms.Tensor(sentinels(shape, np.float16))
    tensors[5] = pool[view]
    with pytest.raises(RuntimeError, match="view"):
        ms.jit(write)(*tensors)[0].asnumpy()
    assert is_untouched(pool.asnumpy())
    assert is_untouched(tensors[6].asnumpy())
    write(*tensors)
    assert_written(call | {"k_cache": pool.asnumpy()[view], "c_kv_cache": tensors[6].asnumpy()})


def test_a_cell_owns_its_caches_in_graph_mode():
    class Layer(ms.nn.Cell):
        def __init__(self, k_cache, c_kv_cache):
            super().__init__()
            self.k_cache, self.c_kv_cache = k_cache, c_kv_cache

        def construct(self, kv, gamma, cos, sin, index):
            if index.max() >= 0:
                write(kv, gamma, cos, sin, index, self.k_cache, self.c_kv_cache)
            return self.k_cache * 1

    call = paged_call()
    tensors = tensors_of(call, ms.Parameter)
    ms.set_context(mode=ms.GRAPH_MODE)
    try:
        keys = Layer(*tensors[5:])(*tensors[:5])
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)
    assert_caches(call, tensors)
    assert np.array_equal(keys.asnumpy(), tensors[5].asnumpy())


def test_bytecode_capture(kind):
    tensors = tensors_of(call := paged_call(), kind)
    ms.jit(write, capture_mode="bytecode")(*tensors)
    assert_caches(call, tensors)


def test_dynamic_shapes():
    def step(kv, gamma, cos, sin, index, k_cache, c_kv_cache):
        return write(kv, gamma, cos, sin, index, k_cache, c_kv_cache)

    def any_length(*rest, dtype=ms.float16):
        return ms.Tensor(shape=[None, *rest], dtype=dtype)

    angles, index = any_length(1, 1, 64), any_length(dtype=ms.int64)
    dynamic = ms.enable_dynamic(kv=any_length(1, 1, 576), cos=angles, sin=angles, index=index)
    compiled = dynamic(ms.jit(step))
    for tokens in (3, 11):
        tensors = tensors_of(call := paged_call(tokens))
        assert [t.shape for t in compiled(*tensors)] == [(tokens, 1, 1, 64), (tokens, 1, 1, 512)]
        assert_caches(call, tensors)


def test_no_tokens(wrap):
    tensors = tensors_of(call := paged_call(0))
    assert [t.shape for t in wrap(write)(*tensors)] == [(0, 1, 1, 64), (0, 1, 1, 512)]
    assert_caches(call, tensors)


def reshaped(kv, gamma, cos, sin, index, k_cache, c_kv_cache):
    write(
        kv, gamma, cos, sin, index, k_cache.reshape(8, 8, 1, 64), c_kv_cache.reshape(8, 8, 1, 512)
    )


def in_a_branch(kv, gamma, cos, sin, index, k_cache, c_kv_cache):
    write(kv, gamma, cos, sin, index, k_cache, c_kv_cache)
    if index.max() >= 0:
        write(kv, gamma, cos, sin, index, k_cache, c_kv_cache)
    return kv


@pytest.mark.parametrize("step", [reshaped, in_a_branch])
def test_a_write_that_the_compiler_would_lose_is_refused(step):
    with pytest.raises(ValueError, match="k_cache: expected a Parameter"):
        ms.jit(step)(*tensors_of(paged_call()))


def test_mindspores_own_writes_are_lost_in_those_cases():
    """When this fails, the refusals above may be out of date."""

    def own_reshaped(flag, cache):
        ms.ops.assign(cache.reshape(2, 2), ms.ops.ones((2, 2)))
        return flag

    def own_in_a_branch(flag, cache):
        if flag > 0:
            ms.ops.assign(cache, cache + 1)
        return flag

    for step in (own_reshaped, own_in_a_branch):
        ms.jit(step)(ms.Tensor(1.0), cache := ms.Tensor(np.zeros(4, np.float32)))
        assert not cache.asnumpy().any()


def test_a_captured_tensor_is_refused():
    tensors = tensors_of(paged_call())
    k_cache, c_kv_cache = tensors[5:]

    def step(kv, gamma, cos, sin, index):
        return write(kv, gamma, cos, sin, index, k_cache, c_kv_cache)

    with pytest.raises(ValueError, match=r"k_cache: expected a Parameter.* captured"):
        ms.jit(step)(*tensors[:5])


def test_caches_for_each_layer_come_in_a_mutable_tuple():
    @ms.jit
    def step(kv, gamma, cos, sin, index, keys, latents):
        for layer in range(2):
            write(kv, gamma, cos, sin, index, keys[layer], latents[layer])
        return latents[1] * 1

    call = paged_call()
    layers = [tensors_of(call), tensors_of(call)]
    keys, latents = (tuple(tensors[i] for tensors in layers) for i in (5, 6))
    for container in (tuple, list):
        with pytest.raises(ValueError, match=r"ms\.mutable of a tuple"):
            step(*layers[0][:5], container(keys), container(latents))
    read = step(*layers[0][:5], ms.mutable(keys), ms.mutable(latents))
    assert np.array_equal(read.asnumpy(), latents[1].asnumpy())
    for tensors in layers:
        assert_caches(call, tensors)


def test_capture_by_tracing_is_refused(tmp_path):
    # After an exception MindSpore's tracer stays on, and crashes as the process ends.
    source = """
        import os, mindspore as ms, test_cpu as t
        try:
            ms.jit(t.write, capture_mode="trace")(*t.tensors_of(t.paged_call()))
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    """
    (script := tmp_path / "traced.py").write_text(textwrap.dedent(source))
    printed = run(sys.executable, script, PYTHONPATH=f"{ROOT}/tests/mindspore:{ROOT}/tests/python")
    assert '[kv_rmsnorm_rope_cache] capture_mode="trace" would not record it' in printed


@pytest.mark.parametrize(
    ("change", "errors", "message"),
    [
        ({"index": np.arange(57, 65)}, (IndexError, RuntimeError), "index: expected values below"),
        ({"index": np.arange(7)}, ValueError, "index: expected 8 elements"),
        ({"gamma": np.ones(512)}, TypeError, "gamma: expected a tensor of .*, got fp64"),
        ({"k_cache": sentinels((4, 16, 1, 64), np.float32)}, TypeError, "k_cache: expected"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(wrap, change, errors, message):
    tensors = tensors_of(paged_call() | change)
    with pytest.raises(errors, match=message):
        wrap(write)(*tensors)[0].asnumpy()
    assert all(is_untouched(cache.asnumpy()) for cache in tensors[5:])


@pytest.mark.parametrize("through", ["result", "cache"])
def test_a_gradient_is_refused(wrap, through):
    def loss(kv, gamma, cos, sin, index, k_cache, c_kv_cache):
        _, c_kv = write(kv, gamma, cos, sin, index, k_cache, c_kv_cache)
        return (c_kv if through == "result" else c_kv_cache).sum() + kv.sum()

    with pytest.raises(RuntimeError, match=r"^\[\w+\] has no backward pass"):
        ms.grad(wrap(loss))(*tensors_of(paged_call()))


def test_the_example():
    printed = run(sys.executable, ROOT / "examples" / "mindspore_jit.py")
    assert printed.splitlines()[-1] == "rows written: 64"
