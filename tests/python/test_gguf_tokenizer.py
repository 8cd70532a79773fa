"""The tokenizers of GGUF files. `make test-llama-cpp` compares them with llama.cpp's."""

import pytest

from checkpoints import model_of, tokenizer_metadata, write_gguf
from latentops.transformers import load, load_tokenizer

TEXT = "I'VE 12345 HelloWorld's 中文ab, ok!\n\n  x"
# From each model's published pattern, applied by hand.
WORDS = {
    "deepseek-llm": "I|'|VE| |12345| HelloWorld|'|s| |中文|ab|,| ok|!|\n|\n| | x",
    "deepseek-v3": "I|'VE| |123|45| HelloWorld|'s| |中文|ab|,| ok|!\n\n| | x",
    "kimi-k2": "I'VE| |123|45| Hello|World's| |中文|ab|,| ok|!\n\n| | x",
    "glm4": "I|'VE| |123|45| HelloWorld|'s| 中文ab|,| ok|!\n\n| | x",
}


def file_with(tmp_path, kind, **changes):
    metadata = tokenizer_metadata(kind, [TEXT]) | changes
    model = model_of("V3", vocab_size=len(metadata["tokenizer.ggml.tokens"]))
    return write_gguf(tmp_path / "model.gguf", model, metadata=metadata)


@pytest.mark.parametrize("kind", WORDS)
def test_text_is_cut_as_the_model_learned(tmp_path, kind):
    tokenizer = load_tokenizer(file_with(tmp_path, kind))
    pieces = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(TEXT)
    assert "|".join(TEXT[start:stop] for _, (start, stop) in pieces) == WORDS[kind]
    assert tokenizer.decode(tokenizer.encode(TEXT, add_special_tokens=False)) == TEXT


def test_special_tokens_and_the_chat_template(tmp_path):
    path = file_with(tmp_path, "deepseek-v3")
    tokenizer = load_tokenizer(path)
    assert tokenizer.encode("") == [0]
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "<think>"}], return_dict=False)
    assert ids == [0, 3, 2]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<think>"
    assert load(path).generation_config.eos_token_id == [1, 2]


def test_an_unknown_kind_is_refused_but_its_model_loads(tmp_path):
    path = file_with(tmp_path, "new")
    with pytest.raises(ValueError, match=r"expected a BPE tokenizer of the kind .* 'new'"):
        load_tokenizer(path)
    assert len(load(path).model.layers) == 3
