"""The ways of doing the write that are timed against each other."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import latentops as lo
from native import FLOOR_STRATEGIES, Native
from turns import Turns, seconds_of, take_turns
from write_workload import EPSILON, LATENT, ROTARY, Workload

# Gets ready for calls [first, first + count), and returns the function that makes them.
Prepare = Callable[[int, int], Callable[[], object]]


@dataclass
class Contestant:
    """Of several with one name, the fastest counts."""

    name: str
    work: Workload
    prepare: Prepare
    variant: str = ""
    computes: bool = True
    writes: bool = True

    def time(self, calls: int) -> float:
        run = self.prepare(self.work.calls_made, calls)
        self.work.calls_made += calls
        return seconds_of(run) / calls

    def check(self) -> None:
        self.work.clear(self.work.calls_made)
        self.time(1)
        self.work.check(self.work.calls_made - 1, self.computes)

    def take_a_turn(self, calls: int) -> float:
        self.time(max(2, calls // 4))  # so that nobody inherits another's dirty lines
        return self.time(max(2, calls))


def race(contestants: list[Contestant], rounds: int) -> Turns:
    """Check each one's result, then time them. Each name stands for its fastest variant."""
    for contestant in contestants:
        if contestant.writes:
            contestant.check()
    named = {f"{each.name}: {each.variant}": each for each in contestants}
    turns = take_turns({label: each.take_a_turn for label, each in named.items()}, rounds)
    for name in {each.name for each in contestants}:
        turns.keep_fastest((label for label in named if named[label].name == name), name)
    return turns


def floors(native: Native, name: str, work: Workload) -> list[Contestant]:
    def contestant(strategy: int, threads: int) -> Contestant:
        def prepare(first: int, count: int) -> Callable[[], None]:
            return lambda: native.floor(strategy, threads, work, first, count)

        variant = f"{FLOOR_STRATEGIES[strategy]}, threads: {threads}"
        return Contestant(name, work, prepare, variant, computes=False)

    # A short call may be faster on one thread.
    counts = {torch.get_num_threads()} | ({1} if work.tokens < 1024 else set())
    return [contestant(strategy, n) for strategy in range(len(FLOOR_STRATEGIES)) for n in counts]


def from_cpp(
    native: Native,
    name: str,
    work: Workload,
    isa: str | None = None,
    cached_stores: bool = False,
    read_back: bool = False,
) -> Contestant:
    def run(first: int, count: int) -> None:
        before = lo.info()
        lo.set_max_isa(isa or before["isa"])
        lo.set_streaming("never" if cached_stores else before["streaming"])
        native.latentops(work, first, count, read_back)
        lo.set_max_isa(before["isa"])
        lo.set_streaming(before["streaming"])

    return Contestant(name, work, lambda first, count: functools.partial(run, first, count))


def from_python(name: str, work: Workload, as_numpy: bool = False) -> Contestant:
    convert: Callable[[torch.Tensor], Any] = torch.Tensor.numpy if as_numpy else torch.detach
    tensors = (work.kv, work.gamma, work.cos, work.sin, work.k_cache, work.c_kv_cache)
    kv, gamma, cos, sin, k_cache, c_kv_cache = map(convert, tensors)

    def write(index: Any) -> None:
        lo.kv_rmsnorm_rope_cache(
            kv, gamma, cos, sin, index, k_cache, c_kv_cache, cache_mode="PA_BNSD"
        )

    return Contestant(name, work, _with_indices(work, write, convert))


@functools.cache
def _empty_twin(name: str) -> tuple[Any, object]:
    """Return a Python operator that has our schema and does nothing, and what keeps it alive."""
    library = torch.library.Library("empty", "FRAGMENT")
    library.define(str(getattr(torch.ops.latentops, name).default._schema).partition("::")[2])
    library.impl(name, lambda *values: None, "CompositeExplicitAutograd")
    return getattr(torch.ops.empty, name).default, library


def through_torch_ops(work: Workload) -> list[Contestant]:
    """`cache_write` as compiled code calls it, and an empty operator with the same arguments."""
    fields = lo.LatentCache(work.c_kv_cache, work.k_cache).fields
    given = (*fields, work.kv[:, 0, 0], work.gamma, work.cos[:, 0, 0], work.sin[:, 0, 0])
    ours, (empty, _) = torch.ops.latentops.cache_write.default, _empty_twin("cache_write")
    return [
        Contestant("torch.ops", work, _with_indices(work, functools.partial(ours, *given))),
        Contestant(
            "empty", work, _with_indices(work, functools.partial(empty, *given)), writes=False
        ),
    ]


def _with_indices(
    work: Workload,
    write: Callable[[Any], None],
    convert: Callable[[torch.Tensor], Any] = torch.detach,
) -> Prepare:
    def prepare(first: int, count: int) -> Callable[[], object]:
        indices = [convert(work.slots_of(call)) for call in range(first, first + count)]
        return lambda: list(map(write, indices))

    return prepare


def _with_builtins(
    kv: torch.Tensor,
    gamma: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    index: torch.Tensor,
    k_rows: torch.Tensor,
    c_kv_rows: torch.Tensor,
) -> None:
    a, b = kv[:, LATENT::2], kv[:, LATENT + 1 :: 2]
    k_rows.index_copy_(0, index, torch.cat([a, b], 1) * cos + torch.cat([-b, a], 1) * sin)
    c_kv_rows.index_copy_(0, index, torch.rms_norm(kv[:, :LATENT], [LATENT], gamma, EPSILON))


def _written_out(
    kv: torch.Tensor,
    gamma: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    index: torch.Tensor,
    k_rows: torch.Tensor,
    c_kv_rows: torch.Tensor,
) -> None:
    h = ROTARY // 2
    x, a, b = kv[:, :LATENT].float(), kv[:, LATENT::2].float(), kv[:, LATENT + 1 :: 2].float()
    key = torch.cat([a * cos[:, :h] - b * sin[:, :h], b * cos[:, h:] + a * sin[:, h:]], 1)
    k_rows[index] = key.to(kv.dtype)
    c_kv_rows[index] = (x * (x.square().mean(1, True) + EPSILON).rsqrt() * gamma).to(kv.dtype)


def from_torch(work: Workload) -> list[Contestant]:
    """Two formulations, each eager and compiled for this very shape and thread count."""
    torch.compiler.reset()
    kv, cos, sin, k_rows, c_kv_rows = (
        t.flatten(0, 2).detach()
        for t in (work.kv, work.cos, work.sin, work.k_cache, work.c_kv_cache)
    )

    def contestant(name: str, write: Callable[..., None], variant: str) -> Contestant:
        def run(index: torch.Tensor) -> None:
            write(kv, work.gamma, cos, sin, index, k_rows, c_kv_rows)

        return Contestant(name, work, _with_indices(work, run), variant)

    found = []
    for variant, write in (("built-ins", _with_builtins), ("written out", _written_out)):
        compiled = torch.compile(write, fullgraph=True, dynamic=False)
        found += [contestant("eager", write, variant), contestant("compiled", compiled, variant)]
    return found
