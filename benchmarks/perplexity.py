"""Measures what each cache format does to a model's predictions."""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from rich import box
from rich.console import Console
from rich.table import Table

from latentops.transformers import patch


def load(options: argparse.Namespace) -> tuple[Any, torch.Tensor]:
    auto: Any = transformers.AutoModelForCausalLM
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(options.text.read_text(), return_tensors="pt").input_ids
    return auto.from_pretrained(options.model, dtype=torch.float32), ids[:, : options.tokens]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="the name or folder of an MLA model")
    parser.add_argument("--text", type=Path, required=True, help="the file that --model predicts")
    parser.add_argument("--tokens", type=int, default=1024)
    options = parser.parse_args()
    if options.tokens < 16:
        parser.error("--tokens must be at least 16")
    model, ids = load(options)

    def predict() -> torch.Tensor:
        """In short chunks, so that attention reads the cache as it does in decode."""
        cache = transformers.DynamicCache(config=model.config)
        logits = torch.cat([model(each, None, None, cache).logits for each in ids.split(32, 1)], 1)
        return logits[:, :-1].flatten(0, 1).log_softmax(-1)

    stock = predict()
    table = Table("cache", "perplexity", "KL from stock", "same best token", box=box.SIMPLE_HEAD)

    def add_row(name: str, got: torch.Tensor) -> None:
        perplexity = torch.nn.functional.nll_loss(got, ids[:, 1:].flatten()).exp()
        divergence = (stock.exp() * (stock - got)).sum(-1).mean()
        same = (got.argmax(-1) == stock.argmax(-1)).float().mean()
        table.add_row(name, f"{perplexity:.6g}", f"{divergence:.1e}", f"{same:.1%}")

    add_row("stock", stock)
    for format in ("fp32", "bf16", "int8_tiled", "fp8_ds_mla"):
        patch(model, format)
        add_row(format, predict())
    table.caption = f"{options.model}, in fp32, over {len(stock):,} tokens"
    Console().print(table)


if __name__ == "__main__":
    main()
