"""`latentops tune`: the built-in operators' tile sizes, timed on typical calls."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

import latentops as lo
from latentops._reference import Array
from latentops._results import numpy_type
from latentops._schema import Schema
from latentops.cli.errors import UsageError

Workloads = Iterator[Callable[[], object]]
PAGES, PAGE_SIZE = 128, 64


def _normal(*shape: int, dtype: str = "bf16") -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(numpy_type(dtype))


def _sequence() -> tuple[Array, Array]:
    return np.random.default_rng(0).permutation(PAGES)[None], np.array([PAGES * PAGE_SIZE])


def _mla(op: Callable[..., object], *keys: Array) -> Workloads:
    cache = lo.LatentCache.from_rows(_normal(PAGES, PAGE_SIZE, 576))
    for heads in (16, 128):
        yield partial(op, _normal(1, heads, 512), _normal(1, heads, 64), cache, *keys, scale=0.04)


def _attention() -> Workloads:
    for dtype in ("fp32", "bf16"):
        x = _normal(1, 1024, 8, 64, dtype=dtype)
        yield partial(lo.attention, x, x, x)
        q = _normal(1, 1024, 4, 192, dtype=dtype)
        yield partial(lo.attention, q, q, q[..., :128], causal=True)


def _indexer() -> Workloads:
    keys = _normal(PAGES, PAGE_SIZE, 128)
    yield partial(lo.lightning_indexer, _normal(1, 64, 128), _normal(1, 64), keys, *_sequence())


def _element_wise(op: str) -> Workloads:
    inputs = sum(argument.is_tensor for argument in Schema(op).inputs)
    for count in (12_000, 50_000, 200_000, 800_000):
        x = _normal(count, dtype="fp32")
        yield partial(getattr(lo.ops, op), *[x] * inputs, out=np.empty_like(x))


def _convolution() -> Workloads:
    for side, channels in ((16, 640), (64, 320), (128, 128)):
        weight = lo.pack_conv2d_3x3(_normal(channels, channels, 3, 3))
        yield partial(lo.conv2d_3x3, _normal(1, side, side, channels, dtype="fp32"), weight)


WORKLOADS: dict[str, Callable[[], Workloads]] = {
    "attention": _attention,
    "mla_attention": lambda: _mla(lo.mla_attention, *_sequence()),
    "sparse_mla_attention": lambda: _mla(lo.sparse_mla_attention, np.arange(2048)[None] * 4),
    "lightning_indexer": _indexer,
    "conv2d_3x3": _convolution,
    **{
        op + way: partial(_element_wise, op + way)
        for op in ("sigmoid", "silu", "gelu")
        for way in ("", "_backward")
    },
}


def _table_of(ops: Sequence[str]) -> Table:
    table = Table(
        "operator",
        "tile",
        "size",
        "from",
        "candidates",
        "bits",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    for column in table.columns:
        column.overflow = "fold"
    for op in ops:
        for name, tile in lo.tiling(op).items():
            candidates = " ".join(map(str, tile.candidates))
            table.add_row(
                op,
                name,
                str(tile.size),
                tile.source,
                candidates,
                "change" if tile.changes_bits else "stay",
            )
    return table


def run_tune(console: Console, ops: Sequence[str], only_shows: bool) -> int:
    known = [op for op in lo.list_ops() if lo.tiling(op)] if only_shows else list(WORKLOADS)
    for op in ops:
        if op not in known:
            hint = "" if only_shows else ". For a plug-in's, call latentops.tune()"
            raise UsageError(f"OP: expected one of {', '.join(known)}, got {op!r}{hint}")
    for op in () if only_shows else ops or known:
        try:
            gain = lo.tune(op, *WORKLOADS[op]())
        except (OSError, ValueError) as error:
            raise UsageError(error) from error
        print(f"{op}: {gain:.2f} times as fast as the standard sizes")
    console.print(_table_of(ops or known))
    print(f"Tuning file: {lo.tuning_path() or 'none'}")
    return 0
