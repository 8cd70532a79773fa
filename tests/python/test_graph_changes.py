"""After a change to a model, its optimised form gives what the model gives, by either route."""

import contextvars
import dataclasses
import gc
import operator
import os
import signal
import sys
import threading
import types
import weakref

import diffusers
import numpy as np
import peft
import pytest
import torch
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.unets.unet_2d_blocks import UpBlock2D
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

import latentops as lo
from graph_models import assert_same, block_inputs, operators_run
from latentops.graph import _plan, _runs
from latentops.torch import _compat, _library

GAIN = 1.0

ROUTES = {
    "optimize": lambda model, **options: lo.graph.optimize(model, force=True, **options),
    "compile": lambda model, **options: torch.compile(
        model, backend="latentops", options={"force": True, **options}
    ),
}


@pytest.fixture(autouse=True)
def _fresh_compiler(seeded_inference):
    torch.compiler.reset()
    # Past its limit Dynamo runs the original, which would pass every test here.
    with torch._dynamo.config.patch(recompile_limit=64):
        yield


@pytest.fixture(params=ROUTES)
def route(request):
    return ROUTES[request.param]


@pytest.fixture
def captures(monkeypatch):
    """A list that grows with each trace."""
    made, capture = [], _plan.capture
    monkeypatch.setattr(_plan, "capture", lambda *given: made.append(1) or capture(*given))
    return made


def assert_each_is_followed(fast, model, inputs, changes):
    """Each change must alter the result, and our convolution must still be what computes it."""
    fast(*inputs)
    for number, change in enumerate(changes):
        before = model(*inputs)
        change()
        expected = model(*inputs)
        assert (expected - before).norm() > 1e-3 * expected.norm(), number
        assert_same(fast(*inputs), expected, 5e-5)
        assert "conv2d_3x3" in operators_run(lambda: fast(*inputs)), number


@dataclasses.dataclass(slots=True)
class Slotted:
    shift: float = 0.0


class Helper:
    def __init__(self):
        self.scale, self.slotted = 1.0, Slotted()

    def __call__(self, x):
        return x * self.scale + self.slotted.shift


class Adjustable(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.conv, self.drop = nn.Conv2d(4, 4, 3, padding=1), nn.Dropout(1)
        self.helper, self.options = Helper(), {"steps": [1.0], "names": set()}
        self.extra = types.SimpleNamespace(bias=torch.zeros(8))

    def forward(self, x):
        y = self.helper(self.conv(x)) + self.drop(x) + self.offset + self.extra.bias
        for step in self.options["steps"]:
            y = y * step + step
        y = y.tanh() if "tanh" in self.options["names"] else y
        return y * getattr(self, "boost", 1) * GAIN


def adjustable():
    return Adjustable().eval(), (torch.randn(1, 4, 8, 8),)


def test_attributes(route, monkeypatch):
    model, inputs = adjustable()
    steps = model.options["steps"]  # Tracing must leave this very list in the model.
    changes = [
        lambda: setattr(model, "boost", 3),
        lambda: delattr(model, "boost"),
        lambda: steps.append(2.0),
        lambda: steps.reverse(),
        lambda: model.options.update(steps=[0.5]),
        lambda: setattr(model.helper, "scale", 2.0),
        lambda: setattr(model.helper.slotted, "shift", 1.0),
        lambda: setattr(model, "helper", Helper()),
        lambda: setattr(model.extra, "bias", torch.randn(8)),
        lambda: model.extra.bias.neg_(),
        lambda: setattr(model.conv, "padding_mode", "circular"),
        lambda: monkeypatch.setattr(Adjustable, "offset", 1.0),
        lambda: monkeypatch.setitem(globals(), "GAIN", 2.0),
        lambda: model.options["names"].add("tanh"),
    ]
    assert_each_is_followed(route(model), model, inputs, changes)


class Decorated(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3)

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        return self.conv(x) * GAIN


def test_a_global_that_a_decorated_method_names(route, monkeypatch):
    model, change = Decorated().eval(), lambda: monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert_each_is_followed(route(model), model, (torch.randn(1, 4, 8, 8),), [change])


def test_a_python_module_of_settings(route):
    settings = types.ModuleType("settings")
    settings.__file__, settings.SCALE = __file__, 1.0
    conv = nn.Conv2d(4, 4, 3).eval()
    model = lambda x: conv(x) * settings.SCALE  # noqa: E731
    change = lambda: setattr(settings, "SCALE", 2.0)  # noqa: E731
    assert_each_is_followed(route(model), model, (torch.randn(1, 4, 8, 8),), [change])


def test_modules_hooks_and_modes(route):
    model, inputs = adjustable()
    handles, strength = [], [2.0]
    changes = [
        lambda: handles.append(model.conv.register_forward_hook(lambda m, x, y: y * strength[0])),
        lambda: strength.__setitem__(0, 3.0),
        lambda: handles.pop().remove(),
        lambda: model.drop.train(),
        lambda: model.register_forward_pre_hook(lambda m, x: (-x[0],)),
        lambda: setattr(model, "conv", nn.Conv2d(4, 4, 3, padding=1).eval()),
        lambda: setattr(model.conv, "weight", nn.Parameter(torch.randn(4, 4, 3, 3))),
        lambda: setattr(model.drop, "forward", lambda x: 2 * x),
        lambda: parametrize.register_parametrization(model.conv, "weight", nn.Tanh()),
    ]
    assert_each_is_followed(route(model), model, inputs, changes)


def test_functions_and_arrays(monkeypatch):
    model, inputs = adjustable()
    holder, table = types.SimpleNamespace(model=model), np.ones(2)
    inner = lo.graph.optimize(lambda x: holder.model(x) * float(table[1]))
    changes = [
        lambda: table.fill(2),
        lambda: setattr(model, "boost", 3),
        lambda: setattr(holder, "model", Adjustable().eval()),
        lambda: monkeypatch.setattr(Helper, "__call__", lambda self, x: -x),
    ]
    outer = lo.graph.optimize(lambda x: inner(x), force=True)
    assert_each_is_followed(outer, inner.original, inputs, changes)


def image_worth_packing_for(conv):
    x = torch.randn(1, conv.in_channels, 50, 50)
    assert lo.graph.optimize(conv, x).report.bytes_folded > 4 * conv.weight.nbytes
    return x


@pytest.mark.parametrize("channels", [32, 128], ids=["compared whole", "sampled"])
def test_writes_that_torch_does_not_count(route, channels):
    model = nn.Sequential(nn.Conv2d(channels, channels, 3)).eval()
    weight = model[0].weight
    changes = [
        lambda: weight.data.mul_(2),
        lambda: weight.data[3].zero_(),
        lambda: weight.data[:, 1].neg_(),
        lambda: weight.data.copy_(weight.flip(2)),
        lambda: weight.detach().numpy().__imul__(-1),
        lambda: setattr(weight, "data", weight.data.transpose(2, 3)),
        lambda: setattr(weight, "data", torch.randn_like(weight)),
    ]
    if channels == 32:
        changes.append(lambda: weight.data[1, 2, 0, 1].add_(9))
    assert_each_is_followed(route(model), model, (image_worth_packing_for(model[0]),), changes)


def test_a_new_plan_takes_no_stale_weights_from_an_old_one():
    with torch.inference_mode():  # where torch counts no write at all
        model = nn.Linear(32, 32).eval()
        fast = lo.graph.optimize(model, torch.randn(8, 32), weights="fp32")
        assert fast.report.bytes_folded == model.weight.nbytes
        model.weight.neg_()
        x = torch.randn(6, 32)
        assert_same(fast(x), model(x))


def test_pefts_adapters(route):
    def config():
        return peft.LoraConfig(r=2, target_modules=["0", "1"], init_lora_weights=False)

    def layers():
        return [each for each in model.modules() if isinstance(each, peft.tuners.lora.LoraLayer)]

    model = peft.get_peft_model(nn.Sequential(nn.Conv2d(32, 32, 3), nn.Linear(24, 6)), config())
    model.add_adapter("other", config())
    changes = [
        model.eval().disable_adapter_layers,
        model.enable_adapter_layers,
        lambda: [each.set_scale("default", 0.25) for each in layers()],
        lambda: model.set_adapter("other"),
        lambda: (model.set_adapter("default"), model.merge_adapter()),
        lambda: (model.unmerge_adapter(), model.set_adapter("other")),
        lambda: model.merge_adapter(["default", "other"]),
    ]
    fast = route(model, weights="fp32")  # so that every weight is folded
    assert_each_is_followed(fast, model, (torch.randn(1, 32, 26, 26),), changes)


def test_an_adapter_that_is_merged_and_unloaded_leaves_only_a_write(route):
    model = nn.Sequential(nn.Conv2d(128, 128, 3)).eval()
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    changes = [lambda: peft.get_peft_model(model, config).merge_and_unload().eval()]
    assert_each_is_followed(route(model), model, (image_worth_packing_for(model[0]),), changes)


def test_diffusers_freeu_and_processors(route):
    class Scaled(AttnProcessor2_0):
        scale = 2.0

        def __call__(self, attention, x, **options):
            return super().__call__(attention, x) * self.scale

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = UpBlock2D(
                4, 4, 4, None, resolution_idx=0, resnet_groups=2, add_upsample=False
            )
            self.attention = Attention(4, heads=1, dim_head=4)

        def forward(self, x):
            return self.attention(self.up(x.clone(), (x.flip(2),)))

    model = Model().eval()
    changes = [
        lambda: diffusers.UNet2DConditionModel.enable_freeu(
            types.SimpleNamespace(up_blocks=[model.up]), s1=0.2, s2=0.2, b1=3.0, b2=3.0
        ),
        lambda: model.attention.set_processor(Scaled()),
        lambda: setattr(model.attention.processor, "scale", 0.5),
    ]
    assert_each_is_followed(route(model), model, (torch.randn(1, 4, 8, 8),), changes)


class Server:
    def __init__(self):
        self.net, self.inbox, self.received = nn.LayerNorm(8).eval(), [], 0

    def receive(self, item):
        global RECEIVED
        self.inbox.append(item)
        self.received += 1
        RECEIVED += 1

    def encode(self, x):
        return self.net(x)


RECEIVED = 0


def test_planning_keeps_what_another_thread_writes_beside_the_model(monkeypatch):
    monkeypatch.setitem(globals(), "RECEIVED", 0)
    server = Server()
    thread = threading.Thread(target=server.receive, args=["request"])
    server.net.register_forward_hook(lambda *_: thread.start() or thread.join())
    fast = lo.graph.optimize(server.encode, torch.randn(2, 8))
    assert (server.inbox, server.received, RECEIVED) == (["request"], 1, 1)
    assert fast.report.replaced == {"layer_norm": 1}


def test_state_that_the_model_never_reads_needs_no_new_plan(captures):
    server, x = Server(), torch.randn(2, 8)
    fast = lo.graph.optimize(server.encode, x)
    for _ in range(3):
        server.receive(fast(x))
    assert len(captures) == 1
    server.net = nn.Tanh()
    assert_same(fast(x), x.tanh())


def test_gradients_are_needed_by_tensors_that_only_a_trace_finds():
    with torch.inference_mode(False), torch.enable_grad():
        fast = lo.graph.optimize(Server().encode)
        with pytest.warns(UserWarning, match="gradients are on"):
            assert fast(torch.randn(2, 8)).requires_grad


@pytest.mark.parametrize(
    "read",
    [
        lambda helper: getattr(helper, "".join(["sc", "ale"])),
        lambda helper: next(iter(vars(helper).values())),
        operator.attrgetter("scale"),
    ],
)
def test_an_attribute_that_is_read_without_its_name(read):
    helper, x = Helper(), torch.ones(2)
    fast = lo.graph.optimize(lambda x: x * read(helper), x)
    helper.scale = 2.0
    assert_same(fast(x), 2 * x)


def test_a_model_that_keeps_changing_is_told_which_attribute(captures):
    model, x = nn.LayerNorm(8).eval(), torch.randn(2, 8)
    fast = lo.graph.optimize(model, x)
    for model.requests in range(3):
        fast(x)
    model.requests += 1
    with pytest.warns(UserWarning, match=r"LayerNorm\.requests keeps changing"):
        fast(x)


def test_variables_of_a_thread_or_a_context_and_flags_of_weights():
    local, variable = threading.local(), contextvars.ContextVar("scale", default=1.0)
    local.scale, conv = 1.0, nn.Conv2d(4, 4, 3).eval()

    def model(x):
        return conv(x) * local.scale * variable.get() * (1 if conv.weight.requires_grad else -1)

    changes = [
        lambda: setattr(local, "scale", 2.0),
        lambda: variable.set(3.0),
        lambda: conv.requires_grad_(False),
    ]
    assert_each_is_followed(ROUTES["optimize"](model), model, (torch.randn(1, 4, 8, 8),), changes)


def test_a_python_module_that_the_model_imports(monkeypatch):
    def model(x):
        import model_settings

        return x * model_settings.SCALE

    settings, x = types.ModuleType("model_settings"), torch.ones(2)
    settings.__file__, settings.SCALE = __file__, 1.0
    monkeypatch.setitem(sys.modules, "model_settings", settings)
    fast = lo.graph.optimize(model, x)
    settings.SCALE = 2.0
    assert_same(fast(x), 2 * x)


def test_equal_values_and_earlier_states_are_not_planned_again(captures):
    model, inputs = adjustable()
    fast = lo.graph.optimize(model, inputs)
    for steps in [1.0], [2.0], [1.0], [float("2")]:
        model.options["steps"] = steps
        assert_same(fast(*inputs), model(*inputs))
    assert len(captures) == 2


def test_without_the_tags_of_dicts_their_items_are_compared(monkeypatch):
    monkeypatch.setattr(_compat, "dict_tagger", lambda: None)
    model, inputs = adjustable()
    changes = [
        lambda: setattr(model, "boots", 3) or setattr(model.helper, "scale", 2.0),
        lambda: setattr(model, "boost", vars(model).pop("boots")),
    ]
    assert_each_is_followed(ROUTES["optimize"](model), model, inputs, changes)


def test_matrices_that_were_narrowed_follow_a_write():
    model, x = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 9000)).eval(), torch.randn(1, 512)
    fast = lo.graph.optimize(model, x, precision="bf16")
    for write in lambda: model[0].weight.data[7].mul_(99), lambda: model[1].weight.data.neg_():
        write()
        assert_same(fast(x), model(x), 1e-2)


@pytest.mark.parametrize(
    ("value", "read"),
    [
        (1, lambda x, t: x[t] + t),
        (1.0, lambda x, t: x * (2 * t).item()),
        (1, lambda x, t: x * torch.tensor([t])),
        ([1, 2], lambda x, t: x * t.tolist()[1]),
    ],
)
def test_a_tensor_that_is_read_as_a_number(value, read):
    x, tensor = torch.arange(4.0), torch.tensor(value)
    fast = lo.graph.optimize(lambda x: read(x, tensor), x)
    tensor += 1
    with pytest.warns(UserWarning, match="read as a Python number"):
        assert_same(fast(x), read(x, tensor))


def test_a_scalar_that_stays_a_tensor_needs_no_new_plan(captures):
    x, scale = torch.arange(4.0), torch.tensor(1.0)
    fast = lo.graph.optimize(lambda x: x * scale, x)
    scale.fill_(3)
    assert_same(fast(x), 3 * x)
    assert len(captures) == 1


def test_a_position_that_the_model_advances():
    def model(x):
        y = x[position].clone()
        position.add_(1)
        return y

    x, position = torch.arange(4.0), torch.tensor(0)
    fast = lo.graph.optimize(model, x)
    with pytest.warns(UserWarning, match="read as a Python number"):
        assert [fast(x).item() for _ in range(3)] == [0, 1, 2]


def test_a_value_of_another_type_is_a_change():
    model, x = nn.Module().eval(), torch.arange(3)
    model.forward = lambda x: x * model.factor
    fast = lo.graph.optimize(model)
    for model.factor in 1, 1.0:
        assert_same(fast(x), model(x))


def test_a_hook_with_side_effects_runs_at_each_call(captures):
    model, inputs = adjustable()
    fast, seen = lo.graph.optimize(model, inputs, force=True), []
    handle = model.conv.register_forward_hook(lambda m, x, y: seen.append(y))
    with pytest.warns(UserWarning, match="a call changes a Python object"):
        results = [fast(*inputs) for _ in range(3)]
    handle.remove()
    with pytest.warns(UserWarning, match="a call changes a Python object"):
        results.append(fast(*inputs))  # which shows that the side effects have ended
    assert_same((seen, results), ([model.conv(*inputs)] * 3, [model(*inputs)] * 4))
    assert len(captures) == 2
    assert "conv2d_3x3" in operators_run(lambda: fast(*inputs))


def test_a_helper_that_counts_calls_keeps_counting():
    counter = Slotted()

    def model(x):
        counter.shift += 1
        return x + counter.shift

    fast = lo.graph.optimize(model, torch.zeros(1))
    with pytest.warns(UserWarning, match="a call changes a Python object"):
        assert [fast(torch.zeros(1)).item() for _ in range(3)] == [1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*hook")
@pytest.mark.parametrize("skips_guards", [True, False])
def test_a_hook_for_all_modules(route, skips_guards):
    model, inputs = adjustable()
    fast = route(model)
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=skips_guards):
        fast(*inputs)
    with nn.modules.module.register_module_forward_hook(
        lambda module, x, y: -y if module is model.conv else None
    ):
        assert_same(fast(*inputs), model(*inputs))


@pytest.mark.parametrize("how", ["reset", "del"])
def test_native_runs_are_freed_without_a_collection(block, how):
    known = set(_runs._RUNS)
    fast = lo.graph.optimize(block, block_inputs())
    gc.collect()  # what tracing left
    gc.disable()
    try:
        fast(*block_inputs())
        runs = [weakref.ref(run) for number, run in _runs._RUNS.items() if number not in known]
        assert runs
        if how == "reset":
            fast.reset()
        else:
            del fast
        assert not any(run() for run in runs)
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("busy_with", ["planning", "registering"])
def test_a_child_computes_though_another_thread_held_a_lock(busy_with):
    inside, forking = threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)  # It runs before the handlers of the package.
    norm, x = nn.LayerNorm(8).eval(), torch.randn(2, 8)
    fast, expected = lo.graph.optimize(norm, x), functional.layer_norm(x, [8])

    def pause(x):
        inside.set()
        forking.wait()
        return norm(x)

    def register():
        with _library._REGISTERING:
            pause(x)

    plan = lambda: lo.graph.optimize(pause, x)  # noqa: E731
    thread = threading.Thread(target=plan if busy_with == "planning" else register)
    thread.start()
    inside.wait()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(60)
            torch.set_num_threads(1)  # Its own pool hangs in any child.
            _library.register_new_operators()
            assert_same((fast(x), fast(x[:1]), norm(x)), (expected, expected[:1], expected))
            os._exit(0)
        finally:
            os._exit(1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
