"""The byte-level BPE tokenizer that a GGUF file describes.

The file has the vocabulary and the merges, but only a name for the way in which text is first cut
into words. transformers does not know the names of the MLA models, and would cut as GPT-2 does.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from latentops.transformers._checkpoints.checkpoint import refuse

CONTROL, USER_DEFINED = 3, 4  # as token_type numbers them
# Tokens that end a turn, though a file need not say so.
_TURN_ENDS = "<|im_end|>", "<|user|>", "<|observation|>", "<|endoftext|>"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # what may stand before a word
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_NOT_LETTERS = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
# DeepSeek V2 counts the letters that have a case, but for those in these ranges.
_V2_LETTER = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1dfff}]]"
)
_WORDS = _CONTRACTION + "|" + _LEAD + r"\p{L}+|" + _NOT_LETTERS

# Each pattern in turn cuts its matches out of the pieces.
_PATTERNS = {
    "deepseek-llm": [
        r"[\r\n]",
        rf"\s?{_V2_LETTER}+",
        r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+\z",
        r"[\u0800-\u9fa5\uac00-\ud7ff]+",
        r"\p{N}+",
    ],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        r"[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
        + _SPACES,
    ],
    "kimi-k2": [
        rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?"
        rf"|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|{_NOT_LETTERS}"
    ],
    "glm4": [_WORDS],
    "glm5": [_WORDS],
}
# With these, a word that is in the vocabulary is one token, whatever the merges would make of it.
_WHOLE_WORDS = "glm4", "glm5", "kimi-k2"


def is_known(metadata: Mapping[str, Any]) -> bool:
    kind, name = (metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    return kind == "gpt2" and name in _PATTERNS


def end_tokens(metadata: Mapping[str, Any]) -> list[int]:
    ids = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    tokens = metadata.get("tokenizer.ggml.tokens", ())
    ids += [number for number, token in enumerate(tokens) if token in _TURN_ENDS]
    return list(dict.fromkeys(each for each in ids if each is not None))


def tokenizer_of(path: Path, metadata: Mapping[str, Any]) -> Any:
    def get(key: str, default: Any = None) -> Any:
        return metadata.get(f"tokenizer.ggml.{key}", default)

    if not is_known(metadata) or not get("tokens"):
        expected = f"a BPE tokenizer of the kind {', '.join(_PATTERNS)}"
        advice = "Load it from the model's own repository."
        refuse(path, expected, f"{get('model')!r} of the kind {get('pre')!r}. {advice}")
    tokens = get("tokens")
    vocabulary = {token: number for number, token in enumerate(tokens)}
    merges = [tuple(merge.split(" ", 1)) for merge in get("merges", ())]
    core = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=get("pre") in _WHOLE_WORDS))
    cuts = [pre_tokenizers.Split(Regex(each), "isolated") for each in _PATTERNS[get("pre")]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer, core.decoder = (
        pre_tokenizers.Sequence([*cuts, to_bytes]),
        decoders.ByteLevel(),
    )
    core.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind == CONTROL)
            for token, kind in zip(tokens, get("token_type", ()), strict=False)
            if kind in (CONTROL, USER_DEFINED)
        ]
    )
    names = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
    ids = {role: get(f"{name}_token_id") for role, name in names.items()}
    special = {role: tokens[number] for role, number in ids.items() if number is not None}
    if get("add_bos_token") and "bos_token" in special:
        start = {"id": "start", "ids": [ids["bos_token"]], "tokens": [special["bos_token"]]}
        core.post_processor = processors.TemplateProcessing("start $A", "start $A $B", [start])
    fast: Any = transformers.PreTrainedTokenizerFast
    return fast(
        tokenizer_object=core,
        chat_template=metadata.get("tokenizer.chat_template"),
        clean_up_tokenization_spaces=False,
        **special,
    )
