"""The plain functions under torch.compile and torch.export."""

import io

import pytest
import torch

import latentops as lo
from support import assert_rounded, exact_norm, exact_rope, is_untouched, run_python
from torch_support import assert_tensors_written, to_numpy, torch_call


@pytest.fixture(autouse=True)
def _compile_afresh():
    torch.compiler.reset()


def assert_outputs(call, k_rope, c_kv):
    kv, gamma, cos, sin = (to_numpy(call[name]) for name in ("kv", "gamma", "cos", "sin"))
    assert_rounded(to_numpy(c_kv), exact_norm(kv[..., :512], gamma))
    assert_rounded(to_numpy(k_rope), exact_rope(kv[..., 512:], cos, sin))


def test_a_write_whose_result_is_ignored_stays_between_its_reads():
    def step(call):
        before = call["c_kv_cache"][0, 3].clone()
        lo.kv_rmsnorm_rope_cache(**call)
        return before, call["c_kv_cache"][0, 3].clone()

    call = torch_call(1) | {"index": torch.tensor([3])}
    sentinel = call["c_kv_cache"][0, 3].clone()
    before, after = torch.compile(step, fullgraph=True)(call)
    assert_tensors_written(call)
    assert torch.equal(before, sentinel)
    assert torch.equal(after, call["c_kv_cache"][0, 3])
    assert call["c_kv_cache"]._version > 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_graph_serves_every_size(mode):
    write = torch.compile(lo.kv_rmsnorm_rope_cache, fullgraph=True, dynamic=True)
    for tokens, pages in ((5, 3), (9, 4), (33, 7)):
        call = torch_call(tokens, pages=pages) | {"cache_mode": 2, "is_output_kv": True}
        call["gamma"] = torch.nn.Parameter(call["gamma"])
        with mode(), torch._dynamo.config.patch(error_on_recompile=True):
            assert_outputs(call, *write(**call))
        assert_tensors_written(call)


def columns(rows):
    return rows[..., 512:], rows[..., :512]


# From a pool [layers, pages, P, 1, 576] and a layer: the compiled function's arguments, and then
# the caches that it makes of them.
VIEWS = {
    "layer inside": (lambda pool, n: (pool, n), lambda pool, n: columns(pool[n])),
    "columns inside": (lambda pool, n: (pool[n],), columns),
    "pages inside": (lambda pool, n: (pool[n],), lambda rows: columns(rows[:2])),
    "columns outside": (lambda pool, n: columns(pool[n]), lambda *caches: caches),
}


def refusal_by_an_older_torch(views, dynamic):
    if views == "pages inside" and torch.__version__ < "2.16":
        return "expected at most one slice of an argument that is a view"
    if views == "columns outside" and dynamic and torch.__version__ < "2.9":
        return "is not tracked with proxy"
    return None


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("views", VIEWS)
def test_each_layer_of_a_pool_gets_its_own_rows(views, dynamic):
    outside, inside = VIEWS[views]

    @torch.compile(fullgraph=True, dynamic=dynamic)
    def step(call, *given):
        k_cache, c_kv_cache = inside(*given)
        lo.kv_rmsnorm_rope_cache(**call, k_cache=k_cache, c_kv_cache=c_kv_cache)

    for layer, tokens in ((2, 8), (0, 8), (3, 5), (1, 5)):
        call = torch_call(tokens)
        pool = torch.cat([call.pop("c_kv_cache"), call.pop("k_cache")], -1).repeat(5, 1, 1, 1, 1)
        if refusal := refusal_by_an_older_torch(views, dynamic):
            with pytest.raises(RuntimeError, match=refusal):
                step(call, *outside(pool, layer))
            assert is_untouched(to_numpy(pool))
            return
        step(call, *outside(pool, layer))
        for each, rows in enumerate(pool):
            index = call["index"] if each == layer else -1 - call["index"]
            k_cache, c_kv_cache = columns(rows)
            assert_tensors_written(
                call | {"index": index, "k_cache": k_cache, "c_kv_cache": c_kv_cache}
            )


def test_every_operator_and_out_argument_compiles():
    def step(call, rows, c_kv, normed):
        results = lo.kv_rmsnorm_rope_cache(**call, is_output_kv=True, out=(None, c_kv))
        kv, cos, sin = call["kv"][:, 0], call["cos"][:, 0, 0], call["sin"][:, 0, 0]
        x, key = kv[..., :512], kv[:, 0, 512:]
        same = lo.norm_rope_reshape(x, call["gamma"], key, cos, sin, call["index"], rows)
        lo.rms_norm(x, call["gamma"], out=normed)
        return results, same, lo.rope(key, cos, sin, rope="halves")

    call, rows = torch_call(), torch.zeros(1, 8, 1, 576).half()
    c_kv, normed = torch.zeros(8, 1, 1, 512).half(), torch.zeros(8, 1, 512).half()
    results, same, rotated = torch.compile(step, fullgraph=True)(call, rows, c_kv, normed)
    assert results[1] is c_kv
    assert same is rows
    assert_outputs(call, *results)
    key, cos, sin = (to_numpy(call[name])[:, 0, 0, -64:] for name in ("kv", "cos", "sin"))
    assert_rounded(to_numpy(rotated), exact_rope(key, cos, sin, "halves"))
    assert torch.equal(normed, c_kv[:, 0])
    assert torch.equal(rows[0, :, 0], torch.cat([normed[:, 0], rotated], 1))


def test_a_bad_index_is_refused_when_the_compiled_code_runs():
    write = torch.compile(lo.kv_rmsnorm_rope_cache, fullgraph=True)
    with pytest.raises(IndexError, match="index: expected values below 64"):
        write(**torch_call() | {"index": torch.arange(57, 65)})


@pytest.mark.parametrize("through", ["result", "cache", "cache, afterwards"])
def test_a_parameter_compiles_with_gradients_on_and_backward_fails(through):
    def step(call):
        _, c_kv = lo.kv_rmsnorm_rope_cache(**call, is_output_kv=True)
        return (c_kv if through == "result" else call["c_kv_cache"]).float().sum()

    call = torch_call()
    call["gamma"] = torch.nn.Parameter(call["gamma"])
    with pytest.warns(UserWarning, match="with gradients on, compiled code copies"):
        loss = torch.compile(step, backend="aot_eager", fullgraph=True)(call)
    assert_tensors_written(call)
    with pytest.raises(RuntimeError, match=r"\[kv_rmsnorm_rope_cache\] has no backward pass"):
        (call["c_kv_cache"].sum() if "afterwards" in through else loss).backward()


class Layer(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.gamma = torch.nn.Parameter(call["gamma"])

    def forward(self, kv, cos, sin, index, k_cache, c_kv_cache):
        return lo.kv_rmsnorm_rope_cache(
            kv, self.gamma, cos, sin, index, k_cache, c_kv_cache, cache_mode=1, is_output_kv=True
        )


@pytest.mark.filterwarnings("ignore:.*with gradients on")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_writes_after_saving_and_functionalising(strict):
    def inputs(call):
        return tuple(call[name] for name in ("kv", "cos", "sin", "index", "k_cache", "c_kv_cache"))

    example, tokens = torch_call(), {0: torch.export.Dim("tokens")}
    # torch 2.8 refuses to functionalise a write to an input that has joined autograd's graph.
    with torch.set_grad_enabled(torch.__version__ >= "2.9"):
        program = torch.export.export(
            Layer(example), inputs(example), dynamic_shapes=[tokens] * 4 + [None] * 2, strict=strict
        )
        functional = program.run_decompositions()
    assert "torch.ops.latentops.kv_rmsnorm_rope_cache.default" in program.graph_module.code
    torch.export.save(program, saved := io.BytesIO())
    for each in (torch.export.load(saved), functional):
        call = torch_call(13) | {"gamma": example["gamma"]}
        with torch.no_grad():
            assert_outputs(call, *each.module()(*inputs(call)))
        assert_tensors_written(call)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cache_of_a_gibibyte_is_never_copied(dynamic):
    """Its pages are never touched, so a copy would show in the process's peak memory."""
    run_python(f"""
        import resource, torch, latentops as lo
        from torch_support import assert_tensors_written, torch_call

        def apart(k_cache, c_kv_cache):
            return k_cache, c_kv_cache

        def columns(rows):
            return rows[..., 512:], rows[..., :512]

        def layer_of_a_pool(pool):
            return columns(pool[1])

        def step(call, views, *buffers):
            k_cache, c_kv_cache = views(*buffers)
            lo.kv_rmsnorm_rope_cache(**call, k_cache=k_cache, c_kv_cache=c_kv_cache)
            return c_kv_cache[0, 3].clone()

        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

        compiled = torch.compile(step, fullgraph=True, dynamic={dynamic})
        pages = 2**30 // (16 * 512 * 2)
        for views, shapes in (
            (apart, [(pages, 16, 1, 64), (pages, 16, 1, 512)]),
            (columns, [(pages, 16, 1, 576)]),
            (layer_of_a_pool, [(2, pages // 2, 16, 1, 576)]),
        ):
            call, start = torch_call(), peak()
            buffers = [torch.empty(shape, dtype=torch.half) for shape in shapes]
            written = dict(zip(("k_cache", "c_kv_cache"), (view[:4] for view in views(*buffers))))
            for name, pages_used in written.items():
                pages_used.copy_(call.pop(name))
            row = compiled(call, views, *buffers)
            assert peak() - start < 2**28, (views.__name__, peak() - start)
            assert_tensors_written(call | written)
            assert torch.equal(row, written["c_kv_cache"][0, 3])
    """)
