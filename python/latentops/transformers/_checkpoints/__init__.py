"""Reads published checkpoints straight into packed weights."""

from latentops.transformers._checkpoints.load import load, load_tokenizer

__all__ = ["load", "load_tokenizer"]
