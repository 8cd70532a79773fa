"""Calls in a process that is interrupted, exits, lacks memory or is bound to its CPUs."""

import os
import signal
import time

import numpy as np
import pytest
import torch

import latentops as lo
from support import run_python


def ones(*shape, dtype=np.float32):
    """Any number of values, in no memory."""
    return np.broadcast_to(np.ones(shape[-1], dtype), shape)


def zeros_of_index(*shape):
    return np.broadcast_to(np.int32(0), shape)


CACHE = lo.LatentCache.from_rows(ones(1, 1024, 576))
LONG = (zeros_of_index(1, 2**17), np.array([2**27]))
# Each would take minutes.
ENDLESS = {
    "attention": lambda: lo.attention(ones(1, 4096, 4, 64), *[ones(1, 2**24, 4, 64)] * 2),
    "causal": lambda: lo.attention(*[ones(1, 2**20, 1, 64)] * 3, causal=True),
    "mla": lambda: lo.mla_attention(ones(1, 128, 512), ones(1, 128, 64), CACHE, *LONG, scale=1),
    "sparse": lambda: lo.sparse_mla_attention(
        ones(64, 128, 512), ones(64, 128, 64), CACHE, zeros_of_index(64, 2**28), scale=1
    ),
    "indexer": lambda: lo.lightning_indexer(
        ones(1, 512, 576), ones(1, 512), CACHE.tensors[0], *LONG
    ),
    "merge": lambda: lo.merge_attention(ones(2**16, 4096, 4, 64), ones(2**16, 4096, 4)),
    "convolution": lambda: lo.conv2d_3x3(ones(64, 512, 512, 16384), ones(1, 16384, 3, 3)),
}


def assert_ctrl_c_stops(call):
    before, start = signal.signal(signal.SIGALRM, signal.default_int_handler), time.thread_time()
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert time.thread_time() - start < 10, "Python raised only after the call had ended"


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_stops_a_long_call(name, threads):
    lo.set_num_threads(threads)
    assert_ctrl_c_stops(ENDLESS[name])
    assert lo.attention(*[ones(1, 512, 4, 64)] * 3) == pytest.approx(1)


def test_autograd_counts_what_a_stopped_call_has_written():
    q, k = torch.ones(1, 4096, 4, 64), torch.ones(64).expand(1, 2**24, 4, 64)
    out = torch.empty_like(q)
    assert_ctrl_c_stops(lambda: lo.attention(q, k, k, out=out))
    assert out._version > 0


@torch.no_grad()
def test_ctrl_c_stops_an_optimised_model():
    x = torch.ones(1, 2**20, 1, 32)
    fast = lo.graph.optimize(lambda x: lo.attention(x, x, x), (x,))
    assert_ctrl_c_stops(lambda: fast(x))


def test_a_signal_handler_that_returns_lets_the_call_go_on_and_may_call_operators():
    results = []

    def handle(*_):
        results.append(lo.attention(*[ones(1, 512, 4, 64)] * 3).mean())
        if len(results) == 2:
            raise TimeoutError
        signal.setitimer(signal.ITIMER_REAL, 0.1)

    lo.set_num_threads(2)
    before = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    with pytest.raises(TimeoutError):
        ENDLESS["attention"]()
    signal.signal(signal.SIGALRM, before)
    assert results == pytest.approx([1, 1])


@pytest.mark.parametrize(("tokens", "heads"), [(0, 16), (2**20, 0)])
def test_a_call_with_no_work_does_not_read_its_table(tokens, heads):
    q = (ones(tokens, heads, 512), ones(tokens, heads, 64))
    table, lengths = zeros_of_index(2**20, 2**24), np.full(2**20, 2**28)
    queries = np.full(2**20, tokens // 2**20)
    cache = lo.LatentCache.allocate(1, 16, format="fp32")
    out, _ = lo.mla_attention(*q, cache, table, lengths, scale=1, query_lens=queries)
    assert out.shape == (tokens, heads, 512)
    out, _ = lo.sparse_mla_attention(*q, cache, table[:tokens], scale=1)
    assert out.shape == (tokens, heads, 512)


def test_a_huge_batch_with_no_queries_returns_at_once():
    batch = zeros_of_index(2**28, 1), zeros_of_index(2**28)
    q, start = ones(0, 16, 576), time.thread_time()
    for _ in range(100):  # To visit every sequence would take minutes.
        lo.mla_attention(q[..., :512], q[..., 512:], CACHE, *batch, scale=1, query_lens=batch[1])
        lo.lightning_indexer(q, ones(0, 16), CACHE.tensors[0], *batch, query_lens=batch[1])
    assert time.thread_time() - start < 10


def test_exit_while_daemon_threads_are_in_operators():
    # Its finaliser gives the threads time to ask for the GIL, after Python has begun to exit.
    run_python("""
        import threading, time, numpy as np, latentops as lo

        class Producer:
            def __dlpack__(self, **options):
                time.sleep(0.001)
                return x.__dlpack__(**options)

        class SlowToGo:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)

        def serve(call):
            while True:
                call()

        x = np.ones((256, 512), np.float32)
        for call in (
            lambda: lo.rms_norm(x, x[0]),
            lambda: lo.rms_norm(x[:1], x[0]),
            lambda: lo.attention(*[x.reshape(1, 512, 4, 64)] * 3),
            lambda: lo.sigmoid(Producer()),
            lo.check_device_errors,
        ):
            threading.Thread(target=serve, args=[call], daemon=True).start()
        time.sleep(0.1)
        time.last_to_go = SlowToGo()
    """)


def test_with_little_memory_a_call_runs_whole_or_says_what_it_lacks():
    printed = run_python("""
        import resource, numpy as np, latentops as lo
        lo.set_num_threads(1)
        x = np.ones((2, 256, 256, 64), np.float32)
        x[0, 0, 0, 0], x[1, 0, 0, :] = np.nan, 1e30
        out = np.full_like(x, 7)
        weight = np.broadcast_to(np.float32(1), (4096, 65536, 3, 3))
        result = np.full((1, 4, 4, 4096), 7, np.float32)
        pages = int(open("/proc/self/statm").read().split()[0])
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**23, limits[1]))
        lo.group_norm(x, 1, out=out)
        try:
            lo.conv2d_3x3(x.reshape(-1, 4, 4, 65536)[:1], weight, out=result)
        except MemoryError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert np.isnan(out[0]).all() and (result == 7).all()
        # One value in n is far from the rest, which lie 1 / sqrt(n - 1) deviations below the mean.
        np.testing.assert_allclose(out[1, 1:], -((256 * 256 - 1) ** -0.5), rtol=1e-5)
    """)
    assert printed.startswith("[conv2d_3x3] workspace: could not allocate ")


def test_openmp_binding_the_main_thread_costs_no_cpus():
    count = "import latentops as lo; print(lo.get_num_threads())"
    printed = run_python(
        """
        import os, pathlib, torch, numpy as np, latentops as lo
        print(lo.get_num_threads())
        lo.set_num_threads(2)
        x = np.ones((4096, 512), np.float32)
        def helpers():
            tasks = pathlib.Path("/proc/self/task").iterdir()
            return [int(t.name) for t in tasks if (t / "comm").read_text() == "latentops\\n"]
        while not helpers():
            lo.rms_norm(x, x[0])
        print(len(os.sched_getaffinity(0)), len(os.sched_getaffinity(helpers()[0])))
        """,
        OMP_PROC_BIND="true",
        OMP_PLACES="threads",
    )
    assert printed == f"{run_python(count)}1 {len(os.sched_getaffinity(0))}\n"
