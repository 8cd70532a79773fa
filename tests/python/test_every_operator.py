"""Each built-in operator under latentops.testing: types, strides, edge sizes, tiles, gradients."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import latentops as lo
from latentops import _reference
from latentops.testing import check_op
from support import BUILT_INS, CPU_ONLY, WITH_PACKED_WEIGHTS

FLOATS = ["fp16", "bf16", "fp32"]
SMALL = [(0, 8), (1, 2), (3, 34), (5, 16)]
# The relative L2 errors of docs/attention.md, doubled for the worst single value.
ATTENTION = {"tolerances": {"bf16": 1e-2, "fp16": 2e-3, "fp32": 2e-5}, "sizes": SMALL}


def rows(case, *outer):
    return case.normal(case.rows, *outer, case.width)


def slots(case):
    return case.random.permutation(8)[: case.rows]


def cache(case, name="cache"):
    return {f"{name}_{part}": case.normal(2, 4, case.width) for part in ("latent", "rope")}


def angles(case, *outer):
    return {"cos": rows(case, *outer), "sin": rows(case, *outer)}


def paged(case):
    table = case.random.integers(0, 2, (case.rows, 60))
    return {"block_table": table, "seq_lens": case.random.integers(1, 240, case.rows)}


def queries(case):
    return {"q_latent": rows(case, 3), "q_rope": rows(case, 3), "scale": case.width**-0.5 / 2}


def write(case):
    caches = {name: case.normal(2, 4, 1, case.width) for name in ("k_cache", "c_kv_cache")}
    kv = case.normal(case.rows, 1, 1, 2 * case.width)
    given = {"kv": kv, "gamma": case.normal(case.width), "index": slots(case), "cache_mode": "PA"}
    return given | caches | angles(case, 1, 1) | {"is_output_kv": True}


def atb_write(case):
    given = {"x": rows(case, 1), "gamma": case.normal(case.width), "key_rope": rows(case)}
    key_cache = case.normal(2, 4, 1, 2 * case.width)
    return given | angles(case) | {"slot_mapping": slots(case), "key_cache": key_cache}


def indexer(case):
    """Small whole numbers, whose scores are exact and so tie alike everywhere."""
    given = {
        "q": rows(case, 3),
        "weights": case.normal(case.rows, 3),
        "key_cache": case.normal(2, 4, case.width),
    }
    return {name: np.rint(value) for name, value in given.items()} | paged(case) | {"top_k": 150}


def rotation(case):
    width = case.width // 2 * 2
    return {
        "x": case.normal(case.rows, 2, width),
        "cos": case.normal(case.rows, 1, width),
        "sin": case.normal(width),
    }


def compression(case):
    """Each sequence brings three tokens, and finds its earlier ones in pages of its own."""
    given = {name: case.normal(3 * case.rows, 2 * case.width) for name in ("values", "gates")}
    return given | {
        "bias": case.normal(4, 2 * case.width),
        "state": case.normal(4 * case.rows + 1, 4, 4 * case.width, dtype="fp32"),
        "block_table": case.random.permutation(4 * case.rows).reshape(case.rows, 4),
        "seq_lens": case.random.integers(3, 17, case.rows),
        "query_lens": np.full(case.rows, 3),
        "overlap": True,
    }


def by_torch(function):
    def reference(*values):
        tensors = (torch.tensor(v.copy()) if isinstance(v, np.ndarray) else v for v in values)
        return function(*tensors).numpy()

    return reference


def layer_norm(x, weight, bias, epsilon):
    return functional.layer_norm(x, x.shape[-1:], weight, bias, epsilon)


def group_norm(x, groups, weight, bias, epsilon):
    return torch.group_norm(x.mT, groups, weight, bias, epsilon).mT


def affine(case):
    weights = {name: case.normal(case.width) for name in ("weight", "bias")}
    return {"x": rows(case, 3), "epsilon": 0.1} | weights


def grouped(case):
    return affine(case) | {"groups": 2 - case.width % 2}


def convolution(case):
    weight = case.normal(case.width + 1, case.width, 3, 3)
    return {
        "x": case.normal(2, case.rows, 7, case.width),
        "weight": weight,
        "bias": case.normal(case.width + 1),
    }


def routing(case):
    given = {
        "logits": case.normal(case.rows, 4 * case.width),
        "bias": case.normal(4 * case.width) / 20,
    }
    scoring = ("softmax", "sigmoid", "sqrt_softplus")[case.rows % 3]
    return given | {"top_k": 3, "groups": 4, "top_groups": 3, "scoring": scoring, "normalize": True}


OPERATORS = {
    "route": {"arguments": routing, "sizes": SMALL},
    "silu": {"reference": by_torch(functional.silu)},
    "gelu": {"reference": by_torch(lambda x, by: functional.gelu(x, approximate=by))},
    "layer_norm": {"reference": by_torch(layer_norm), "arguments": affine, "sizes": SMALL},
    "layer_norm_gelu": {
        "reference": by_torch(
            lambda *given: functional.gelu(layer_norm(*given[:4]), approximate=given[4])
        ),
        "arguments": lambda c: affine(c) | {"approximate": "tanh"},
        "sizes": SMALL,
    },
    "group_norm": {"reference": by_torch(group_norm), "arguments": grouped, "sizes": SMALL},
    "group_norm_silu": {
        "reference": by_torch(lambda *given: functional.silu(group_norm(*given))),
        "arguments": grouped,
        "sizes": SMALL,
    },
    "add_rms_norm": {
        "reference": lambda x, other, *rest: (_reference.rms_norm(x + other, *rest), x + other),
        "arguments": lambda c: {
            "x": rows(c),
            "residual": rows(c),
            "gamma": c.normal(c.width),
            "epsilon": 0.1,
        },
        "sizes": SMALL,
    },
    "conv2d_3x3": {"arguments": convolution, "sizes": SMALL, "tolerances": {"fp32": 1e-4}},
    "sigmoid": {"reference": lambda x: 1 / (1 + np.exp(-x))},
    "rms_norm": {
        "reference": _reference.rms_norm,
        "arguments": lambda c: {"x": rows(c), "gamma": c.normal(c.width), "epsilon": 0.01},
    },
    "compress": {"arguments": compression, "sizes": SMALL},
    "rope": {"reference": _reference.rope, "arguments": rotation},
    "kv_rmsnorm_rope_cache": {"arguments": write, "sizes": SMALL},
    "norm_rope_reshape": {"arguments": atb_write, "sizes": SMALL},
    "cache_write": {
        "arguments": lambda c: (
            cache(c) | angles(c) | {"kv": c.normal(c.rows, 2 * c.width), "slots": slots(c)}
        ),
        "sizes": SMALL,
    },
    "cache_read": {"arguments": lambda c: cache(c) | {"slots": slots(c)}, "sizes": SMALL},
    "cache_copy": {
        "arguments": lambda c: (
            cache(c, "source")
            | cache(c, "target")
            | {"source_slots": slots(c), "target_slots": slots(c)}
        ),
        "sizes": SMALL,
    },
    "indexer_cache_write": {
        "arguments": lambda c: {
            "key_cache": c.normal(2, 4, c.width),
            "k": rows(c),
            "slots": slots(c),
        },
        "sizes": SMALL,
    },
    "lightning_indexer": {"arguments": indexer, "sizes": SMALL},
    "mla_attention": {"arguments": lambda c: queries(c) | cache(c) | paged(c), **ATTENTION},
    "sparse_mla_attention": {
        "arguments": lambda c: (
            queries(c) | cache(c) | {"slots": c.random.integers(-1, 8, (c.rows, 210))}
        ),
        **ATTENTION,
    },
    "attention": {
        "arguments": lambda c: (
            {name: c.normal(1, 60 * c.rows, 2, c.width) for name in "qkv"} | {"causal": True}
        ),
        **ATTENTION,
    },
    "merge_attention": {
        "arguments": lambda c: {
            "outs": c.normal(3, c.rows, 2, c.width),
            "lses": c.normal(3, c.rows, 2, dtype="fp32"),
        },
        "sizes": SMALL,
    },
}


def test_every_operator_is_listed():
    opaque = {"pack_conv2d_3x3"}  # whose result only conv2d_3x3 can judge
    opaque |= WITH_PACKED_WEIGHTS  # which have files of their own
    assert {name.removesuffix("_backward") for name in BUILT_INS} == set(OPERATORS) | opaque


def types_of(op):
    return None if "reference" in OPERATORS[op] else FLOATS


@pytest.mark.parametrize("op", OPERATORS)
def test_on_each_instruction_set(op):
    check_op(op, **OPERATORS[op], dtypes=types_of(op), backends=lo.info()["available_isas"])


@pytest.mark.parametrize("op", [op for op in OPERATORS if op not in CPU_ONLY])
def test_on_cuda(op, cuda):
    check_op(op, **OPERATORS[op] | {"sizes": SMALL}, dtypes=types_of(op), backends=["cuda"])


def test_the_checker_refuses_to_check_nothing():
    with pytest.raises(ValueError, match="expected a case to check"):
        check_op("sigmoid", arguments=lambda case: None)
    with pytest.raises(ValueError, match="backends: expected"):
        check_op("sigmoid", backends=["tpu"])
    with pytest.raises(AssertionError, match=r"(?s)sigmoid; fp16, 1 rows of 1; portable.*y"):
        check_op("sigmoid", np.tanh)
