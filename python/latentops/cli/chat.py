"""`latentops chat`: a conversation with a model, whose cache lasts from turn to turn."""

import argparse
import inspect
import os
import sys
import time
from typing import Any

import torch
import transformers

from latentops.cli.errors import UsageError
from latentops.transformers import load, load_tokenizer


class _Streamer(transformers.TextStreamer):
    """Prints the reply as it comes, and notes when each token did."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []  # the prompt's, and then each new token's
        self.ids: list[int] = []

    def put(self, value: torch.Tensor) -> None:
        self.ids += value.tolist() if self.times else []
        self.times.append(time.perf_counter())
        super().put(value)  # type: ignore[no-untyped-call]

    def rates(self, prompt_tokens: int) -> str:
        start, first, last = self.times[0], self.times[1], self.times[-1]
        line = f"{prompt_tokens} read at {prompt_tokens / (first - start):,.0f} tokens/s"
        line += f"; {len(self.ids)} written"
        return line + (f" at {(len(self.ids) - 1) / (last - first):,.1f}" if last > first else "")


class Conversation:
    def __init__(self, model: Any, tokenizer: Any, system: str | None, options: dict[str, Any]):
        self.model, self.tokenizer, self.options = model, tokenizer, options
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        names = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in names else "past_key_values"
        self._forget()

    def _forget(self) -> None:
        self.cache: Any = transformers.DynamicCache(config=self.model.config)
        self.cached: list[int] = []

    def _keep_what_continues(self, ids: list[int]) -> None:
        """A template may rewrite earlier turns, as those that drop a model's reasoning do."""
        pairs = enumerate(zip(self.cached, ids[:-1], strict=False))
        kept = next((i for i, (a, b) in pairs if a != b), min(len(self.cached), len(ids) - 1))
        if kept == len(self.cached):
            return
        # A layer with a window has dropped its past, and a linear one, with no `is_sliding`, too.
        layers = self.cache.layers
        if kept and all(x.is_croppable and not getattr(x, "is_sliding", True) for x in layers):
            self.cache.crop(kept - len(self.cached))
            del self.cached[kept:]
        else:
            self._forget()

    def answer(self, text: str) -> str:
        """Print the reply, and return a line about its speed. Ctrl-C cuts the reply short."""
        messages = [*self.messages, {"role": "user", "content": text}]
        ids = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True
        )["input_ids"]
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", sys.maxsize)
        if len(ids) >= limit:
            return f"not read: the conversation would be {len(ids):,} tokens, of at most {limit:,}"
        self._keep_what_continues(ids)
        streamer, unread = _Streamer(self.tokenizer), len(ids) - len(self.cached)
        most = min(self.options["max_new_tokens"], limit - len(ids))
        try:
            prompt = torch.tensor([ids])
            self.model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                streamer=streamer,
                **self.options | {"max_new_tokens": most, self._cache_name: self.cache},
            )
            self.cached = (ids + streamer.ids)[: self.cache.get_seq_length()]
        except KeyboardInterrupt:
            print()
            self._forget()  # Some layers may have a token more than others.
        if not streamer.ids:
            return "interrupted"
        reply = self.tokenizer.decode(streamer.ids, skip_special_tokens=True)
        self.messages = [*messages, {"role": "assistant", "content": reply}]
        return streamer.rates(unread)


def _generation_options(options: argparse.Namespace) -> dict[str, Any]:
    if options.max_tokens < 1:
        raise UsageError(f"--max-tokens: expected 1 or more, got {options.max_tokens}")
    chosen = {"max_new_tokens": options.max_tokens}
    if (temperature := options.temperature) is None:
        return chosen
    if not 0 <= temperature < float("inf"):
        raise UsageError(f"--temperature: expected 0 or more, got {temperature}")
    return (
        chosen
        | {"do_sample": temperature > 0}
        | ({"temperature": temperature} if temperature else {})
    )


@torch.inference_mode()
def _talk(conversation: Conversation) -> None:
    while True:
        try:
            text = input("> " if sys.stdin.isatty() else "")
        except (EOFError, KeyboardInterrupt):
            return
        except UnicodeDecodeError as error:
            raise UsageError(f"the input is not {error.encoding} text") from None
        if text.strip():  # In some locales, bytes that are no text arrive as surrogates.
            print(
                f"[{conversation.answer(text.encode(errors='replace').decode())}]", file=sys.stderr
            )


def run_chat(options: argparse.Namespace) -> int:
    generation = _generation_options(options)
    try:
        tokenizer = load_tokenizer(options.model)
        if not tokenizer.chat_template:
            raise UsageError(f"{options.model} has no chat template; use a model made for chat")
        model = load(options.model, weights=options.weights, cache_format=options.cache_format)
    except (OSError, ValueError, TypeError, MemoryError) as error:
        raise UsageError(str(error)) from None
    try:
        _talk(Conversation(model, tokenizer, options.system, generation))
    except BrokenPipeError:  # Python would fail again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
