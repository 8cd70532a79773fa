"""Measures what each format of the weights, or of the cache, does to a model's predictions."""

import copy
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gguf
import torch
import transformers

import latentops as lo
import report
from latentops.transformers import patch, quantize
from latentops.transformers._packing import groups_of
from latentops.transformers._tensor import as_parameter
from report import Figure
from results import GRID

PIECE = 512


def packed_as_published(weight: torch.Tensor, format: str) -> lo.PackedWeight:
    """Round to a format that only checkpoints bring, as its usual quantiser does."""
    rows, columns = weight.shape
    if format == "fp8_block":
        padded = torch.nn.functional.pad(weight, (0, -columns % 128, 0, -rows % 128))
        scales = padded.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).abs().amax((1, 3)) / 448
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        return lo.PackedWeight.from_scaled(
            (weight / spread).to(torch.float8_e4m3fn), scales, format
        )
    if format == "int4_g32":
        scales = (weight.unflatten(1, (-1, 32)).abs().amax(-1) / 7.5).bfloat16()
        codes = ((weight / scales.repeat_interleave(32, 1)).round().clamp(-8, 7) + 8).byte()
        words = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int32)
        return lo.PackedWeight.from_scaled(words, scales, format)
    blocks = gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[format.upper()])
    return lo.PackedWeight.from_blocks(blocks, format)


def with_each_weight_format(stock: Any) -> Iterator[tuple[str, Any]]:
    for format in ("bf16", "q8_0", "fp8_block", "q5_0", "q4_0", "int4_g32", "mxfp4"):
        model = copy.deepcopy(stock)
        if format in ("bf16", "q8_0", "q4_0"):
            yield format, quantize(model, format)
            continue
        for slot in (slot for group in groups_of(model) for slot in group):
            packed = packed_as_published(slot.tensor.detach(), format)
            setattr(slot.module, slot.attribute, as_parameter(packed, torch.float32))
        yield format, model


def with_each_cache_format(stock: Any) -> Iterator[tuple[str, Any]]:
    for format in ("fp32", "bf16", "int8_tiled", "fp8_ds_mla"):
        yield format, patch(stock, format)


def predictions(model: Any, ids: torch.Tensor, chunk: int) -> Iterator[torch.Tensor]:
    for piece in ids.split(PIECE, 1):
        cache = transformers.DynamicCache(config=model.config)
        logits = [model(each, past_key_values=cache).logits[0] for each in piece.split(chunk, 1)]
        yield torch.cat(logits)[:-1].log_softmax(-1)


@torch.no_grad()
def main() -> None:
    parser = report.parser_for(__doc__, rounds=1)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--tokens", type=report.positive, default=8192)
    parser.add_argument(
        "--caches", action="store_true", help="compare an MLA model's cache formats"
    )
    options = parser.parse_args()
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    auto: Any = transformers.AutoModelForCausalLM
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    stock = auto.from_pretrained(options.model, dtype=torch.float32)
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[:, : options.tokens]
    targets = [piece[0, 1:] for piece in ids.split(PIECE, 1)]
    count = sum(map(len, targets))
    if count < 16:
        parser.error("the text must have more than 16 tokens")
    # In short chunks, attention reads the cache as it does in decode.
    chunk = 32 if options.caches else PIECE
    expected = list(predictions(stock, ids, chunk))

    def figures_of(name: str, got: Any) -> Iterator[Figure]:
        sums = torch.zeros(3)
        for ours, theirs, target in zip(got, expected, targets, strict=True):
            loss = torch.nn.functional.nll_loss(ours, target, reduction="sum")
            divergence = (theirs.exp() * (theirs - ours)).sum()
            sums += torch.stack([loss, divergence, (ours.argmax(-1) == theirs.argmax(-1)).sum()])
        loss, divergence, same = sums / count
        yield Figure("perplexity", f"{name}{GRID}Perplexity", float(loss.exp()))
        yield Figure(
            "perplexity", f"{name}{GRID}KL divergence, millinats", float(1000 * divergence.abs())
        )
        yield Figure("perplexity", f"{name}{GRID}The same best token, %", float(100 * same))

    figures = list(figures_of("The float model", expected))
    variants = with_each_cache_format if options.caches else with_each_weight_format
    for format, model in variants(stock):
        figures += figures_of(f"`{format}`", predictions(model, ids, chunk))
    report.finish(figures, parser, options)


if __name__ == "__main__":
    main()
