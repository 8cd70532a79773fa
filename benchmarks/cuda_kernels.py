"""Times the CUDA kernels beside a device copy and torch, and checks every result."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import latentops as lo
import report
from report import Figure, console
from turns import Timer, take_turns

Run = Callable[[], Any]
PAGE_SIZE, LATENT, ROW, SCALE = 64, 512, 576, 576**-0.5
COPIED = 2**30  # bytes


@dataclass
class Case:
    name: str
    ours: Run
    peers: dict[str, Run]  # torch's; the fastest counts
    check: Callable[[Run], None]
    bytes_moved: int  # the least that the work must read and write
    target: float | None = None  # as a percentage of the copy's bandwidth


def replayed(run: Run, calls: int = 10) -> Timer:
    """Time it from a graph, so that Python's cost is left out."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            run()

    def replay(turn: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / calls

    return replay


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _assert_close(got: Tensor, exact: Tensor, bound: float) -> None:
    error = float((got.double() - exact).norm() / exact.norm())
    if not error <= bound:
        raise AssertionError(f"a relative error of {error:.2g}, where {bound} is allowed")


def _written_rows(kv: Tensor, gamma: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    latent, a, b = kv[:, :LATENT], kv[:, LATENT::2], kv[:, LATENT + 1 :: 2]
    normed = torch.nn.functional.rms_norm(latent, (LATENT,), gamma, 1e-5)
    return torch.cat([normed, torch.cat([a, b], 1) * cos + torch.cat([-b, a], 1) * sin], 1)


def write(tokens: int, format: Any = "bf16", target: float | None = None) -> Case:
    inputs = _randn(tokens, ROW), _randn(LATENT), _randn(tokens, 64), _randn(tokens, 64)
    pages = max(2 * tokens // PAGE_SIZE, 1)
    cache = lo.LatentCache.allocate(pages, PAGE_SIZE, format=format, like=inputs[0])
    rows, slots = cache.tensors[0].flatten(0, 1), torch.randperm(pages * PAGE_SIZE)[:tokens]
    exact = _written_rows(*(each.double() for each in inputs))

    def in_torch(rows: Tensor, slots: Tensor, *inputs: Tensor) -> None:
        rows[slots] = _written_rows(*inputs)

    def check(run: Run) -> None:
        rows.zero_()
        run()
        _assert_close(torch.cat(lo.cache_read(cache, slots), 1), exact, 5e-3 if peers else 4e-2)

    forms = {"eager": in_torch, "compiled": torch.compile(in_torch, dynamic=False)}
    peers: dict[str, Run] = {
        name: partial(form, rows, slots, *inputs)
        for name, form in forms.items()
        if format == "bf16"
    }
    moved = sum(each.nbytes for each in (*inputs, slots)) + tokens * rows[0].nbytes
    ours = partial(lo.cache_write, cache, *inputs, slots)
    return Case(f"write {tokens:,}, {format}", ours, peers, check, moved, target)


def _absorbed(q: Tensor, rows: Tensor) -> Tensor:
    weights: Tensor = (q @ rows.mT * SCALE).softmax(-1)
    return weights @ rows[..., :LATENT]


def _fused(q: Tensor, rows: Tensor) -> Tensor:
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q[:, None], rows[:, None], rows[:, None, :, :LATENT], scale=SCALE)[:, 0]


def decode(
    batch: int, length: int, heads: int, format: Any = "bf16", target: float | None = None
) -> Case:
    """torch is given each sequence's rows in order and in bf16, with no pages to follow."""
    q, pages = _randn(batch, heads, ROW), batch * length // PAGE_SIZE
    cache = lo.LatentCache.allocate(pages, PAGE_SIZE, format=format, like=q)
    table, lengths = torch.randperm(pages).view(batch, -1), torch.full((batch,), length)
    slots = (table[..., None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()
    lo.cache_write(cache, _randn(len(slots), ROW), None, None, None, slots)
    stored = torch.cat(lo.cache_read(cache, slots), 1).view(batch, length, ROW)
    exact, rows = _absorbed(q.double(), stored.double()), stored.bfloat16()

    def ours() -> Any:
        return lo.mla_attention(
            q[..., :LATENT], q[..., LATENT:], cache, table, lengths, scale=SCALE
        )[0]

    return Case(
        f"decode {batch} x {length:,}, {heads} heads, {format}",
        ours,
        {"products": partial(_absorbed, q, rows), "sdpa": partial(_fused, q, rows)},
        lambda run: _assert_close(run(), exact, 5e-3 if run is ours else 2e-2),
        cache.nbytes + q.nbytes + q[..., :LATENT].nbytes,
        target,
    )


def indexer(batch: int, length: int, top_k: int = 2048) -> Case:
    q, weights, keys = _randn(batch, 64, 128), _randn(batch, 64), _randn(batch, length, 128)
    table = torch.arange(batch * length // PAGE_SIZE).view(batch, -1)
    pages, lengths = keys.view(-1, PAGE_SIZE, 128), torch.full((batch,), length)

    def scores(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        return (weights[:, None] @ (q @ keys.mT).relu())[:, 0]

    exact = scores(q.double(), weights.double(), keys.double())
    ours = partial(lo.lightning_indexer, q, weights, pages, table, lengths, top_k=top_k)

    def check(run: Run) -> None:
        chosen = exact.gather(1, run().long())
        _assert_close(chosen, exact.topk(top_k).values, 1e-5 if run is ours else 2e-2)

    peers: dict[str, Run] = {"products": lambda: scores(q, weights, keys).topk(top_k).indices}
    return Case(f"indexer {batch} x {length:,}, bf16", ours, peers, check, keys.nbytes)


def cases() -> Iterator[Case]:
    yield write(65_536, target=85)
    yield write(65_536, "fp8_ds_mla")
    yield write(64)
    yield decode(64, 4096, 16, target=70)
    yield decode(64, 4096, 16, "fp8_ds_mla")
    yield decode(64, 4096, 128)
    yield decode(1, 65_536, 16)
    yield indexer(16, 32_768)


def measure(case: Case, copy: Timer) -> Iterator[Figure]:
    case.check(case.ours)
    peers = {}
    for name, run in case.peers.items():
        try:
            case.check(run)
            peers[name] = replayed(run)
        except Exception as error:  # such as torch.compile without Triton
            print(f"{case.name}: torch's {name} is left out, after {error!r:.200}")
    turns = take_turns({"ours": replayed(case.ours), "copy": copy, **peers}, 9, turn_seconds=0)
    lo.check_device_errors()
    share = case.bytes_moved / (2 * COPIED) * turns.ratio("copy", "ours")
    yield Figure("cuda", f"{case.name}: µs", turns.median("ours") * 1e6)
    yield Figure("cuda", f"{case.name}: % of a copy's bandwidth", 100 * share, case.target)
    if peers:
        yield Figure(
            "cuda", f"{case.name}: times torch's speed", turns.ratio(turns.fastest(peers), "ours")
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="save the figures there")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    source = torch.randint(256, (COPIED,), dtype=torch.uint8)
    target = torch.empty_like(source)
    copy = replayed(partial(target.copy_, source))
    figures = [
        Figure("cuda", "A copy reads and writes, GB/s", 2e-9 * COPIED / min(copy(1), copy(1)))
    ]
    try:
        for case in cases():
            figures += measure(case, copy)
    finally:  # A failure does not lose the cases before it.
        facts = {
            "cpu": torch.cuda.get_device_name(),
            "isa": "cuda",
            "torch": str(torch.__version__),
        }
        console.print(facts, report.figures_table(figures))
        if options.json:
            report.save(figures, facts, options.json)


if __name__ == "__main__":
    main()
