"""How the model families differ. Epsilons and YaRN's softmax scale are read from their modules."""

from dataclasses import dataclass

from torch import nn

from latentops._ops import RopeStyle


@dataclass(frozen=True)
class Family:
    prefix: str  # of its classes' names
    attention: str = "Attention"
    rope: RopeStyle | None = None  # None: as config.rope_interleave says
    indexer_rope: RopeStyle | None = None  # None: attention is dense
    shares_selection: bool = False  # A layer without an indexer takes the last one's tokens.
    scales_low_ranks: bool = False  # the queries, and the latent after its norm
    scales_by_position: bool = False  # the queries
    # A layer is a norm, dense attention, a norm and an MLP or experts, with two residual sums.
    has_plain_layers: bool = False


FAMILIES = {
    "deepseek_v2": Family("DeepseekV2", rope="pairs", has_plain_layers=True),
    "deepseek_v3": Family("DeepseekV3", has_plain_layers=True),
    "deepseek_v32": Family("DeepseekV32", rope="pairs_to_halves", indexer_rope="halves"),
    "glm4_moe_lite": Family("Glm4MoeLite", has_plain_layers=True),
    "glm_moe_dsa": Family(
        "GlmMoeDsa", rope="pairs_to_halves", indexer_rope="pairs_to_halves", shares_selection=True
    ),
    "longcat_flash": Family("LongcatFlash", "MLA", rope="pairs_to_halves", scales_low_ranks=True),
    "minicpm3": Family("MiniCPM3", rope="halves"),
    "mistral4": Family("Mistral4", scales_by_position=True),
    "youtu": Family("Youtu", has_plain_layers=True),
}
_DECODERS = {
    (f"transformers.models.{name}.modeling_{name}", f"{family.prefix}Model"): family
    for name, family in FAMILIES.items()
}


def family_of(module: nn.Module) -> Family | None:
    """Recognise a stack of decoder layers by its very class: a subclass may compute anything."""
    return _DECODERS.get((type(module).__module__, type(module).__name__))
