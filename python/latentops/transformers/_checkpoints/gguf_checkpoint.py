"""A GGUF file's tensors, under transformers' names."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from latentops._models.stored import InMemory, Stored, Weight
from latentops.transformers._checkpoints.checkpoint import Checkpoint, refuse
from latentops.transformers._checkpoints.gguf_config import config_of
from latentops.transformers._checkpoints.gguf_tokenizer import end_tokens

_OUTER_NAMES = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
}
for _part in ("gate", "up", "down"):
    _LAYER_NAMES[f"mlp.{_part}_proj"] = f"ffn_{_part}"
    _LAYER_NAMES[f"mlp.experts.{_part}_proj"] = f"ffn_{_part}_exps"
    _LAYER_NAMES[f"mlp.shared_experts.{_part}_proj"] = f"ffn_{_part}_shexp"
_ROUTER_BIAS = "mlp.gate.e_score_correction_bias"
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*?)(?:\.weight)?")


class GgufCheckpoint(Checkpoint):
    def __init__(
        self, path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Stored]
    ) -> None:
        self.path, self._tensors, self._left = path, tensors, set(tensors)
        self.config = config_of(path, metadata, tensors)
        ends = end_tokens(metadata)
        settings: Any = transformers.GenerationConfig
        self.generation_config = settings(
            bos_token_id=self.config.bos_token_id,
            eos_token_id=ends or None,
            pad_token_id=metadata.get("tokenizer.ggml.padding_token_id", (*ends, None)[0]),
        )

    def finish(self, model: Any) -> None:
        """The file has one epsilon for all norms. transformers gives the low-rank ones its own."""
        super().finish(model)
        for module in model.modules():
            if hasattr(module, "variance_epsilon"):
                module.variance_epsilon = self.config.rms_norm_eps

    def spelling(self, name: str) -> str:
        if (match := _IN_LAYER.fullmatch(name)) is None:
            return _OUTER_NAMES.get(name, name)
        if match[2] == _ROUTER_BIAS:
            return f"blk.{match[1]}.exp_probs_b.bias"
        return f"blk.{match[1]}.{_LAYER_NAMES.get(match[2], match[2])}.weight"

    def _take(self, spelling: str) -> Stored | None:
        self._left.discard(spelling)
        return self._tensors.get(spelling)

    def find(self, name: str) -> Stored | None:
        stored = self._take(self.spelling(name))
        if stored is None and name.endswith(_ROUTER_BIAS):
            return InMemory(name, torch.zeros(self.config.n_routed_experts, dtype=torch.float32))
        return stored

    def _required(self, spelling: str, shape: tuple[int, ...]) -> Weight:
        if (stored := self._take(spelling)) is None:
            refuse(self.path, f"a tensor {spelling}", "none")
        return self.checked(stored, shape)

    def experts(self, module: str, projection: str, shape: tuple[int, ...]) -> Weight:
        return self._required(self.spelling(f"{module}.{projection}_proj"), shape)

    def halves(self, name: str, shape: tuple[int, ...]) -> tuple[Weight, Weight] | None:
        whole = self.spelling(name)
        keys, values = (whole.replace("attn_kv_b", part) for part in ("attn_k_b", "attn_v_b"))
        if keys == whole or keys not in self._tensors:
            return None
        self._left.discard(whole)  # Some files have all three.
        config = self.config
        heads, latent = config.num_attention_heads, config.kv_lora_rank
        shapes = (heads, latent, config.qk_nope_head_dim), (heads, config.v_head_dim, latent)
        for part, (_, rows, columns) in zip((keys, values), shapes, strict=True):
            # ik_llama.cpp's converter puts the heads end to end.
            if (stored := self._tensors.get(part)) and stored.shape == (heads * rows, columns):
                stored.shape = heads, rows, columns
        return self._required(keys, shapes[0]), self._required(values, shapes[1])

    def check_nothing_is_left(self) -> None:
        """A tensor that we do not know, such as a bias, would change the results."""
        for name in sorted(self._left):
            layer = re.match(r"blk\.(\d+)\.", name)
            if layer is None or int(layer[1]) < self.config.num_hidden_layers:
                refuse(self.path, f"only the tensors of {self.config.model_type}", name)
