"""Kimi publishes its tokenizer as tiktoken's ranks, with code that we do not run."""

import base64
from pathlib import Path
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from latentops.transformers._checkpoints.checkpoint import refuse
from latentops.transformers._checkpoints.gguf_tokenizer import CONTROL, USER_DEFINED, tokenizer_of
from latentops.transformers._checkpoints.safetensors_checkpoint import read_json

_NORMAL = 1
_RESERVED = 256  # ids after the last rank, for special tokens


def _ranked_tokens(path: Path) -> list[str]:
    """Each line is a token's bytes in base64, and its rank."""
    spelling: Any = bytes_to_unicode()  # type: ignore[no-untyped-call]
    try:
        lines = (line.split() for line in path.read_bytes().splitlines() if line)
        ranks = {int(rank): base64.b64decode(token, validate=True) for token, rank in lines}
        return ["".join(spelling[byte] for byte in ranks[rank]) for rank in range(len(ranks))]
    except (ValueError, KeyError) as error:
        refuse(path, "tiktoken's ranks", f"another file ({error!r})")


def kimi_tokenizer(folder: Path) -> Any:
    tokens, settings = (
        _ranked_tokens(folder / "tiktoken.model"),
        read_json(folder / "tokenizer_config.json"),
    )
    known = set(tokens)
    # tiktoken joins the two neighbours whose union ranks first.
    merges = [
        f"{token[:cut]} {token[cut:]}"
        for token in tokens
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]
    kinds = [_NORMAL] * len(tokens)
    for number in range(len(tokens), len(tokens) + _RESERVED):
        added = settings.get("added_tokens_decoder", {}).get(str(number), {})
        tokens.append(added.get("content", f"<|reserved_token_{number}|>"))
        kinds.append(CONTROL if added.get("special", True) else USER_DEFINED)
    fields: dict[str, Any] = {
        "model": "gpt2",
        "pre": "kimi-k2",
        "tokens": tokens,
        "merges": merges,
        "token_type": kinds,
    }
    for role, name in {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}.items():
        if (token := settings.get(f"{role}_token")) in tokens:
            fields[f"{name}_token_id"] = tokens.index(token)
    file = folder / "chat_template.jinja"
    template = file.read_text(encoding="utf-8") if file.is_file() else settings.get("chat_template")
    metadata = {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
    return tokenizer_of(folder, metadata | {"tokenizer.chat_template": template})
