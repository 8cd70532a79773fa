"""From an exported graph to one with offers of our operators. It happens once for all sizes."""

from collections.abc import Mapping

from torch.fx import Node

from latentops.graph import (
    _magnify,
    _precision,
    _spell_attention,
    _spell_products,
    _spell_rope,
    _spell_values,
    _spell_writes,
    _tidy,
    _weights,
)
from latentops.graph._editor import Editor
from latentops.graph._nodes import CALL, WEIGHTS, note_stage
from latentops.graph._settings import Settings

_NORM_SPELLINGS = (
    _spell_values.activation,
    _spell_values.norm,
    _spell_values.scaled_rms_norm,
    _spell_values.plain_rms_norm,
)
_OTHER_SPELLINGS = (
    _spell_values.convolution,
    _spell_attention.attention,
    _spell_attention.written_out,
    _spell_rope.rotation,
    _spell_rope.complex_rotation,
    _spell_values.without_widening,
    _spell_attention.unrecognised,
)
_PRODUCT_SPELLINGS = (
    _spell_products.linear,
    _spell_products.pointwise_convolution,
    _spell_products.added_to_product,
    _spell_products.activated_product,
)


def recognise(
    editor: Editor,
    state: Mapping[Node, object],
    stages: Mapping[Node, int],
    storages: Mapping[Node, int],
    settings: Settings,
) -> None:
    """The mappings have the model's tensors, and the stage and the memory of each input."""
    folds = "fold" in settings.passes
    _tidy.tidy(editor, storages)
    for node in editor.graph.nodes:
        if node.op == "call_function":
            note_stage(node)
        else:
            node.meta["stage"] = CALL if _tidy.is_rigid(node) else stages.get(node, WEIGHTS)
    editor.sweep(*_NORM_SPELLINGS)
    _magnify.mark(editor.graph, state, settings.is_cut_short and not settings.force)
    if folds:
        editor.sweep(_weights.batch_norm)
    editor.sweep(*_OTHER_SPELLINGS)
    _precision.mark_exact(editor)
    if settings.precision is not None:
        _precision.lower_precision(editor, settings.precision)
    _tidy.merge_repeats(editor)
    editor.sweep(*_PRODUCT_SPELLINGS)
    if folds:
        _weights.pack_matrices(editor, settings.weights)
    if "cache_write" not in settings.exclude:
        _spell_writes.cache_writes(editor)
    _tidy.merge_repeats(editor)
