"""Times a decode step of DeepSeek V4's attention beside stock, and weighs the two caches."""

from collections import Counter
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

import torch
import transformers

import latentops as lo
import machine
import report
from latentops.transformers import PagedCache, patch
from model_cases import sharing_weights
from patched_models import TYPES, time_to
from report import Figure
from turns import Timer, Turns, take_turns

TABLE = "deepseek-v4"
CONTEXT = 32768
TARGET = 5
FORMATS = "bf16", "fp8_ds_v4", "mxfp8", "nvfp4"
KINDS = {"compressed_sparse_attention": "4:1", "heavily_compressed_attention": "128:1"}
LAYERS = Counter(transformers.DeepseekV4Config().layer_types)


def one_layer(kind: str, dtype: torch.dtype) -> Any:
    """The class's defaults are DeepSeek-V4-Flash's sizes. Only the experts are made small."""
    small: dict[str, Any] = {"vocab_size": 256, "moe_intermediate_size": 16, "n_routed_experts": 8}
    config = transformers.DeepseekV4Config(num_hidden_layers=1, layer_types=[kind], **small)
    torch.manual_seed(0)
    auto: Any = transformers.AutoModelForCausalLM
    return auto.from_config(config, dtype=dtype).eval()


def random_context(model: Any) -> dict[str, torch.Tensor]:
    """The rows of a long context, which the stock model would take an hour to compute."""
    config, compressor = model.config, model.model.layers[0].self_attn.compressor
    entries = CONTEXT // compressor.compress_rate
    shapes = {
        "window": (config.sliding_window - 1, config.head_dim),
        "compressor": (entries, config.head_dim),
    }
    if compressor.indexer is not None:
        shapes["indexer"] = entries, config.index_head_dim
    return {name: torch.randn(shape, dtype=model.dtype) for name, shape in shapes.items()}


def stock_cache(model: Any, rows: dict[str, torch.Tensor]) -> Any:
    cache: Any = transformers.DynamicCache(config=model.config)
    (layer,), window = cache.layers, rows["window"][None, None]
    layer.update(window, window)
    layer.cumulative_length = CONTEXT
    layer.compressed_states = {name: rows[name][None].clone() for name in rows.keys() - {"window"}}
    return cache


def paged_cache(model: Any, rows: dict[str, torch.Tensor]) -> PagedCache:
    """One token makes the buffers, and the rest are written straight into them."""
    cache: Any = model(torch.zeros(1, 1, dtype=torch.long)).cache
    pages, storage = cache.pages, cache.storage
    pages.append(torch.ones(1, CONTEXT - 1, dtype=torch.bool).numpy())
    pages.release()
    window, (entries, open_group) = storage.pages_of(pages, 0), storage.group_tracks(pages, 0)
    slots = window.flat_slots(CONTEXT - len(rows["window"]))
    lo.cache_write(storage.cache(pages, 0), rows["window"], None, None, None, slots)
    for buffer in open_group.buffers.values():
        buffer.zero_()  # as the stock cache takes the group before its first call
    slots = torch.from_numpy(entries.slots()[entries.real])
    for name in rows.keys() - {"window"}:
        format = (
            storage.format
            if name == "compressor"
            else "bf16"
            if model.dtype == torch.bfloat16
            else "fp32"
        )
        own = entries.cache((name, 0), rows[name].shape[1], 0, format)
        lo.cache_write(own, rows[name], None, None, None, slots)
    result: PagedCache = cache
    return result


def race(kind: str, dtype: torch.dtype, rounds: int, counts: list[int]) -> Iterator[Turns]:
    """Both take the same tokens, one after another, so some steps complete a group."""
    stock = one_layer(kind, dtype)
    patched, rows = patch(sharing_weights(stock)), random_context(stock)
    ways = {
        "stock": (stock, stock_cache(stock, rows)),
        "latentops": (patched, paged_cache(patched, rows)),
    }
    ids, outputs = (
        torch.randint(256, (CONTEXT + (rounds + 1) * len(counts), 1, 1)),
        dict[str, torch.Tensor](),
    )
    # Rounding to bf16 swaps a few of the 512 entries that the indexer selects.
    allowed = 1e-3 if dtype == torch.float32 else 0.15 if KINDS[kind] == "4:1" else 0.02

    def timer(name: str) -> Timer:
        model, cache = ways[name]

        def one_checked_step(calls: int) -> float:
            token, attention = ids[cache.get_seq_length()], model.model.layers[0].self_attn
            seconds, outputs[name] = time_to(attention, model, lambda: model(token, cache=cache))
            error = (outputs[name] - outputs["stock"]).norm() / outputs["stock"].norm()
            if not error < allowed:
                raise SystemExit(f"{kind}: {name} is {error:.2g} from the stock model")
            return seconds

        return one_checked_step

    timers = {name: timer(name) for name in ways}
    for threads in counts:
        torch.set_num_threads(threads)
        take_turns(timers, 1, turn_seconds=0)
        yield take_turns(timers, rounds, turn_seconds=0)


def speed_figures(rounds: int, counts: list[int]) -> Iterator[Figure]:
    for name, dtype in TYPES.items():
        races = {kind: list(race(kind, dtype, rounds, counts)) for kind in KINDS}
        for kind, label in KINDS.items():
            row, turns = f"A {label} layer, {name}", races[kind]
            yield Figure(TABLE, f"{row}: ms", turns[-1].median("latentops") * 1e3)
            mean = geometric_mean(each.ratio("stock", "latentops") for each in turns)
            yield Figure(TABLE, f"{row}: times stock's speed", mean)
        seconds = {
            way: [
                sum(LAYERS[k] * races[k][i].median(way) for k in KINDS) for i in range(len(counts))
            ]
            for way in ("stock", "latentops")
        }
        ratio = geometric_mean(seconds["stock"]) / geometric_mean(seconds["latentops"])
        # The model computes in bf16. In fp32 its weights would take more than a terabyte.
        target = TARGET if dtype == torch.bfloat16 else None
        yield Figure(TABLE, f"All the layers, {name}: times stock's speed", ratio, target)


def size_figures() -> Iterator[Figure]:
    sizes = dict.fromkeys(("stock", *FORMATS), 0)
    token = torch.zeros(1, 1, dtype=torch.long)
    for kind in KINDS:
        model = one_layer(kind, torch.bfloat16)
        rows = random_context(model)
        (layer,) = model(token, cache=stock_cache(model, rows)).cache.layers
        held = (
            layer.keys,
            layer.values,
            *layer.compressed_states.values(),
            *layer.compression_tails.values(),
        )
        sizes["stock"] += LAYERS[kind] * sum(
            {each.data_ptr(): each.nbytes for each in held}.values()
        )
        for format in FORMATS:
            patched = patch(sharing_weights(model), format)  # type: ignore[arg-type]
            sizes[format] += (
                LAYERS[kind] * patched(token, cache=paged_cache(patched, rows)).cache.nbytes
            )
    for name, size in sizes.items():
        label = "stock, in bf16" if name == "stock" else f"`{name}`"
        yield Figure(TABLE, f"The cache's bytes a token: {label}", size / (CONTEXT + 1))


@torch.no_grad()
def main() -> None:
    parser = report.parser_for(__doc__, rounds=16)
    options = parser.parse_args()
    machine.keep_freed_memory()
    report.finish(
        [*speed_figures(options.rounds, sorted(options.threads)), *size_figures()], parser, options
    )


if __name__ == "__main__":
    main()
