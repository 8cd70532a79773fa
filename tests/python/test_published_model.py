"""Real text from a published model, which is downloaded: 270 MB."""

import io

import pytest
import torch
import transformers

from latentops.cli import main
from latentops.transformers import load, load_tokenizer
from test_packed_models import operators_of

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def reply_of(model, question):
    tokenizer = load_tokenizer(NAME)
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=16, do_sample=False)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_in_fp32_it_says_what_the_stock_model_says():
    stock = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    replies = [reply_of(each, "Why is the sky blue?") for each in (load(NAME, dtype="fp32"), stock)]
    assert replies[0] == replies[1]


@pytest.mark.parametrize("weights", [None, "q8_0", "q4_0"])
def test_each_format_knows_the_capital_of_france(weights):
    model = load(NAME, weights=weights)
    assert set(operators_of(lambda: model(torch.tensor([[1, 2]])))) >= {"linear", "attention"}
    assert "Paris" in reply_of(model, "What is the capital of France?")


def test_chat_keeps_its_cache_between_turns(monkeypatch, capsys):
    turns = "My name is Ada. What is the capital of France?\n\nWhat is my name?\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(turns))
    assert main(["chat", NAME, "--weights=q8_0", "--temperature=0", "--max-tokens=24"]) == 0
    printed, notes = capsys.readouterr()
    assert "Paris" in printed
    first, second = (line for line in notes.splitlines() if "tokens/s" in line)
    counts = [int(line[1:].split()[0]) for line in (first, second)]
    assert counts[1] < 20 < counts[0]
