"""Generates text with a patched MLA model. Under torchrun, the ranks share the context.

python examples/generate.py tencent/Youtu-LLM-2B "Why is the sky blue?"
"""

import argparse
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers

from latentops.transformers import PagedCache, patch


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument(
        "--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto"
    )
    parser.add_argument("--cache-format", help="such as int8_tiled; the model's type by default")
    parser.add_argument("--seed", type=int, default=0, help="for models that sample")
    options = parser.parse_args()
    if not options.prompt.strip() or options.max_new_tokens < 1:
        parser.error("the prompt must have text, and --max-new-tokens be at least 1")
    return options


def load(name: str, dtype: str) -> Any:
    """Take the class that the checkpoint names, as not every family has AutoModelForCausalLM."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    named = (config.architectures or [""])[0]
    loader: Any = getattr(transformers, named, transformers.AutoModelForCausalLM)
    return loader.from_pretrained(name, dtype=dtype)


def main() -> None:
    options = parse_options()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    group = dist.group.WORLD
    try:
        model = patch(load(options.model, options.dtype), options.cache_format, group=group)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"{options.model}: {error}")

    if tokenizer.chat_template:
        chat = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(options.prompt, return_tensors="pt")
    is_first_rank = group is None or group.rank() == 0
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

    torch.manual_seed(options.seed)
    start = time.perf_counter()
    result = model.generate(
        inputs["input_ids"],
        attention_mask=inputs["attention_mask"],
        max_new_tokens=options.max_new_tokens,
        streamer=streamer if is_first_rank else None,
        return_dict_in_generate=True,
    )
    if is_first_rank:
        count = result.sequences.shape[1] - inputs["input_ids"].shape[1]
        cache = next(value for value in result.values() if isinstance(value, PagedCache))
        print(f"\n{count} tokens in {time.perf_counter() - start:.1f} s, leaving {cache}")
    if group is not None:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
