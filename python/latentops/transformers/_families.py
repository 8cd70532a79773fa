"""How the model families differ. Epsilons and YaRN's softmax scale are read from their modules.

Pickles of a patched model hold its Family, so a new field needs a default that suits the old ones.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from torch import nn

from latentops._ops import RopeStyle


@dataclass(frozen=True)
class Family:
    prefix: str  # of its classes' names
    attention: str = "Attention"
    decoder: str = "Model"
    norm: str | None = None  # The whole name of its RMSNorm, if that lacks the prefix.
    is_v4: bool = False  # Its attention is in _v4.py. Of the fields below, it uses only `limit`.

    rope: RopeStyle | None = None  # None: as config.rope_interleave says
    is_rotated: bool = True
    norms_rotary_key: bool = False
    scales_low_ranks: bool = False  # the queries, and the latent after its norm
    q_scale: str = "mla_scale_q_lora"  # what its attention calls those two factors
    kv_scale: str = "mla_scale_kv_lora"
    scales_by_position: bool = False  # the queries
    scales_each_head: bool = False  # the same, by the learned factors of `softmax_scaling`
    has_sinks: bool = False
    gate: str | None = None  # The projection whose sigmoid multiplies each head's result.
    shares_caches: bool = False  # A layer may read the rows of an earlier one.

    indexer_rope: RopeStyle | None = None  # None: it has no indexer, or one that pools its keys.
    indexer_rotates_end: bool = False  # of a head, and not its start
    pools_index_keys: bool = False  # It selects whole groups of tokens.
    shares_selection: bool = False  # A layer without an indexer takes the last one's tokens.

    limit: str | None = None  # What its MLPs and experts call the clamp on their gate and up.
    clamps_after_activation: bool = False  # Our operators clamp the gate before it.
    # A layer is a norm, dense attention, a norm and an MLP or experts, with two residual sums.
    has_plain_layers: bool = False

    @property
    def is_sparse(self) -> bool:
        return self.indexer_rope is not None or self.pools_index_keys

    @cached_property
    def has_plain_attention(self) -> bool:
        """Whether it is DeepSeek V3's, in any style of rotation."""
        plain = Family(self.prefix, self.attention, rope=self.rope)
        return replace(self, has_plain_layers=False) == plain

    def class_name(self, suffix: str) -> str:
        return self.norm if suffix == "RMSNorm" and self.norm else self.prefix + suffix


_INTERLEAVED: RopeStyle = "pairs_to_halves"
_HY_V4 = Family(
    "HYV4",
    rope=_INTERLEAVED,
    has_sinks=True,
    gate="gate_proj",
    indexer_rope=_INTERLEAVED,
    indexer_rotates_end=True,
    shares_selection=True,
    limit="swiglu_limit",
)

# By the name of transformers' module. The model says which layers are windowed or linear.
FAMILIES = {
    "axk1": Family("AXK1"),
    "axk2": Family("AXK2", rope=_INTERLEAVED, gate="q_gate_proj", indexer_rope="halves"),
    "bailing_hybrid": Family(
        "BailingHybrid",
        rope=_INTERLEAVED,
        gate="g_proj",
        limit="limit",
        clamps_after_activation=True,
    ),
    "deepseek_v2": Family("DeepseekV2", rope="pairs", has_plain_layers=True),
    "deepseek_v3": Family("DeepseekV3", has_plain_layers=True),
    "deepseek_v32": Family("DeepseekV32", rope=_INTERLEAVED, indexer_rope="halves"),
    "deepseek_v4": Family("DeepseekV4", is_v4=True, limit="limit"),
    "dots3_note": Family(
        "Dots3NoteText",
        norm="Dots3NoteRMSNorm",
        rope=_INTERLEAVED,
        norms_rotary_key=True,
        scales_low_ranks=True,
        q_scale="q_lora_scale",
        kv_scale="kv_lora_scale",
        gate="g_proj",
        indexer_rope=_INTERLEAVED,
    ),
    "glm4_moe_lite": Family("Glm4MoeLite", has_plain_layers=True),
    "glm5_next": Family(
        "Glm5NextText",
        is_rotated=False,
        pools_index_keys=True,
        shares_selection=True,
        limit="swiglu_limit",
    ),
    "glm_moe_dsa": Family(
        "GlmMoeDsa", rope=_INTERLEAVED, indexer_rope=_INTERLEAVED, shares_selection=True
    ),
    "hy_v4": _HY_V4,
    "hy_v4_vl": replace(_HY_V4, prefix="HYV4VL", decoder="TextModel"),
    "kimi_linear": Family("KimiLinear", is_rotated=False),
    "longcat_flash": Family("LongcatFlash", "MLA", rope=_INTERLEAVED, scales_low_ranks=True),
    "minicpm3": Family("MiniCPM3", rope="halves"),
    "mistral4": Family("Mistral4", scales_by_position=True),
    "mistral_large4": Family(
        "MistralLarge4Text",
        norm="MistralLarge4RMSNorm",
        rope=_INTERLEAVED,
        scales_each_head=True,
        shares_caches=True,
        indexer_rope=_INTERLEAVED,
        shares_selection=True,
    ),
    "youtu": Family("Youtu", has_plain_layers=True),
}
# Before this release of transformers their classes are laid out otherwise, or were not tried.
NEWER_RELEASE = "5.26"
NEWER_FAMILIES = {
    FAMILIES[name]
    for name in (
        *("axk1", "axk2", "bailing_hybrid", "deepseek_v4", "dots3_note", "glm5_next"),
        *("hy_v4", "hy_v4_vl", "kimi_linear", "mistral_large4"),
    )
}
# Model types that build another family's decoder.
BORROWERS = dict.fromkeys(("kimi_k2", "kimi_k25", "sarvam_mla"), "deepseek_v3")

_DECODERS = {
    (f"transformers.models.{name}.modeling_{name}", family.class_name(family.decoder)): family
    for name, family in FAMILIES.items()
}


def family_of(module: nn.Module) -> Family | None:
    """Recognise a stack of decoder layers by its very class: a subclass may compute anything."""
    return _DECODERS.get((type(module).__module__, type(module).__name__))


def family_named(model_type: str | None) -> Family | None:
    """For the type of a model, or of the language model within it."""
    name = (model_type or "").removesuffix("_text")
    return FAMILIES.get(BORROWERS.get(name, name))
