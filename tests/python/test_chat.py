"""`latentops chat`, with a small MLA model in a GGUF file."""

import io

import pytest
import torch

from checkpoints import model_of, tokenizer_metadata, write_gguf
from latentops.cli import chat, main
from latentops.transformers import load, load_tokenizer
from models import FAMILIES, stock_and_patched


@pytest.fixture
def stock_and_path(tmp_path):
    metadata = tokenizer_metadata("deepseek-v3", ["hello there", "and again"])
    stock = model_of(
        "V3", vocab_size=len(metadata["tokenizer.ggml.tokens"]), max_position_embeddings=128
    )
    return stock, write_gguf(tmp_path / "model.gguf", stock, metadata=metadata)


def test_each_turn_is_what_the_stock_model_says_to_the_whole_conversation(stock_and_path):
    stock, path = stock_and_path
    tokenizer, options = load_tokenizer(path), {"max_new_tokens": 6, "do_sample": False}
    conversation = chat.Conversation(
        load(path, cache_format="fp32"), tokenizer, "be {{ brief }}", options
    )
    # A reply of random bytes comes back as other tokens, so the cache must be cut.
    for text in ("hello there", "and again", "\u4e2d"):
        assert "tokens/s" in conversation.answer(text)
        *asked, reply = conversation.messages
        ids = torch.tensor([tokenizer.apply_chat_template(asked, return_dict=False)])
        said = stock.generate(
            ids, attention_mask=torch.ones_like(ids), eos_token_id=[1, 2], pad_token_id=1, **options
        )
        assert reply["content"] == tokenizer.decode(
            said[0, ids.shape[1] :], skip_special_tokens=True
        )
    assert conversation.answer("x " * 200).startswith("not read")
    assert len(conversation.messages) == 7


@pytest.mark.parametrize(
    "family", [n for n in ("deepseek_v4", "glm5_next", "kimi_linear") if n in FAMILIES]
)
def test_a_cache_that_cannot_be_cut_is_read_again(stock_and_path, family):
    tokenizer, options = (
        load_tokenizer(stock_and_path[1]),
        {"max_new_tokens": 12, "do_sample": False},
    )
    models = stock_and_patched(family, vocab_size=len(tokenizer))
    conversations = [chat.Conversation(model, tokenizer, None, options) for model in models]
    for conversation in conversations:
        for text in ("hello there", "and again"):
            assert "tokens/s" in conversation.answer(text)
        assert conversation.answer("x " * 600).startswith("not read")
    assert conversations[0].messages == conversations[1].messages


def test_the_command_streams_and_reports(stock_and_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("hello \udce9\n"))
    assert main(["chat", str(stock_and_path[1]), "--max-tokens=3"]) == 0
    printed, notes = capsys.readouterr()
    assert printed.endswith("\n")
    assert "tokens/s; 3 written at" in notes


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--weights=q3", "weights: expected"), ("--temperature=-1", "--temperature: expected")],
)
def test_a_bad_flag_gets_one_line(stock_and_path, capsys, flag, message):
    assert main(["chat", str(stock_and_path[1]), flag]) == 2
    assert message in capsys.readouterr().err
