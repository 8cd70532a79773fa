"""The layers of DeepSeek V2, V3 and their like, as calls of our operators in fp32."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from latentops._cache import LatentCache
from latentops._layer import query_type
from latentops._models.recording import Recorder, Value

Keywords = dict[str, Any]


class Experts(NamedTuple):
    router: Any  # [E, D]
    routing: Keywords  # for `route`
    gate_up: Any
    down: Any


class PlainLayer(NamedTuple):
    """A layer's own arguments for each operator."""

    first_norm: Keywords
    second_norm: Keywords
    prolog: Keywords
    scale: float
    epilog: Keywords
    experts: Experts | None
    mlp: Keywords | None  # Beside `experts` it is the shared one, which a model may lack.


def norm_of(module: Any) -> Keywords:
    """Return the keywords of an RMSNorm of transformers or of vLLM."""
    return {"gamma": module.weight, "epsilon": module.variance_epsilon}


def record_layers(
    record: Recorder,
    residual: Value,
    layers: Sequence[PlainLayer],
    last_norm: Keywords,
    inputs: Mapping[str, Value],
    caches: Sequence[LatentCache],
) -> tuple[Value, Value]:
    """Return the residual stream after the layers, with `last_norm` applied and without.

    The recording's calls bring `inputs` by name, and each layer's cache under its number.
    """
    writing = {name: inputs[name] for name in ("cos", "sin", "slots")}
    sequences = {name: inputs[name] for name in ("block_table", "seq_lens", "query_lens")}
    next_norms = [layer.first_norm for layer in layers[1:]] + [last_norm]
    (x,) = record("rms_norm", x=residual, **layers[0].first_norm)
    for number, (layer, next_norm) in enumerate(zip(layers, next_norms, strict=True)):
        stored = record.cache(number, caches[number])
        is_split, dtype = len(layer.prolog["kv_b"].shape) == 3, query_type(caches[number], "fp32")
        q_latent, q_rope = record(
            "mla_prolog", x=x, **writing, **stored, **layer.prolog, is_split=is_split, dtype=dtype
        )
        queries = {"q_latent": q_latent, "q_rope": q_rope, "scale": layer.scale}
        x, _ = record("mla_attention", **queries, **stored, **sequences)
        (x,) = record("mla_epilog", x=x, **layer.epilog)
        x, residual = record("add_rms_norm", x=x, residual=residual, **layer.second_norm)

        terms = []
        if (experts := layer.experts) is not None:
            (logits,) = record("linear", x=x, weight=experts.router)
            ids, factors = record("route", logits=logits, **experts.routing)
            chosen = {"expert_ids": ids, "expert_weights": factors}
            terms += record("moe", x=x, gate_up=experts.gate_up, down=experts.down, **chosen)
        if layer.mlp is not None:
            terms += record("gated_mlp", x=x, **layer.mlp)
        # We have no operator that only adds. The norm that is dropped costs a microsecond.
        for term in terms:
            x, residual = record("add_rms_norm", x=term, residual=residual, **next_norm)
    return x, residual
