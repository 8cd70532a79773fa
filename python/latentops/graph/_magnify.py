"""Finds the values whose rounding errors a later step would magnify.

Winograd's form spreads rounding errors over a tile, so it gives 1e-4 where the direct form gives an
exact 0. That is harmless while every later step is smooth. A step that jumps (a comparison,
`floor`, `argmax`) or has a pole (a division, `log`) can turn it into a wholly different result.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.fx import Graph, Node

from latentops.graph import _nodes
from latentops.graph._arguments import has_plain_memory
from latentops.graph._nodes import arguments, fake
from latentops.graph._tidy import aten_name, root_of

# Any step whose result is not a float jumps too.
_JUMPS = {"floor", "ceil", "round", "trunc", "fix", "frac", "sign", "sgn", "copysign", "heaviside"}
_JUMPS |= {"floor_divide", "remainder", "fmod", "threshold", "hardshrink", "angle", "mode", "histc"}
_JUMPS |= {"eq", "ne", "lt", "le", "gt", "ge", "bernoulli", "poisson", "item", "histogram"}
_JUMP_PREFIXES = ("fake_quantize", "quantize", "logical", "unique", "_unique")
# Steps with a pole, or an infinite slope, where the argument at this position is 0.
_POLES = dict.fromkeys(("reciprocal", "rsqrt", "sqrt", "pow", "float_power"), 0)
_POLES |= dict.fromkeys(("log", "log2", "log10", "lgamma", "digamma"), 0)
_POLES |= {"div": 1, "xlogy": 1, "addcdiv": 2}
# Steps with poles elsewhere, or that divide by something that they compute.
_SINGULAR = {"tan", "atan2", "asin", "acos", "acosh", "atanh", "erfinv", "logit", "log1p", "renorm"}
_SINGULAR |= {"cosine_similarity", "inverse", "pinverse", "logdet", "cholesky", "frexp", "ldexp"}
_SINGULAR |= {"polygamma", "mvlgamma", "igamma", "igammac"}
# All other functions of torch.special count as singular.
_SMOOTH_SPECIALS = {"erf", "erfc", "exp2", "expit", "expm1", "ndtr", "sinc"}
_SMOOTH_SPECIALS |= {"softmax", "log_softmax", "logsumexp"}
_ALIASES = {"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub"}
_ALIASES |= {"absolute": "abs", "clip": "clamp"}
# Rounding changes none of their results.
_BLIND = {
    "isnan",
    "isinf",
    "isfinite",
    "sym_size",
    "new_empty",
    "new_zeros",
    "new_ones",
    "new_full",
}

_NOT_NEGATIVE = {"abs", "exp", "relu", "sigmoid", "softplus", "softmax"}
_SPREADS = {"var", "std", "linalg_vector_norm"}
_KEEP_BOUND = {"reshape", "permute", "slice", "expand", "to", "sum", "mean"}
_KEEP_VALUES = {"reshape", "permute", "slice", "select", "expand", "to", "clone", "detach"}
_KEEP_VALUES |= {"lift_fresh_copy", "neg", "abs"}
_KEEP_ZEROS = _KEEP_VALUES | {"relu", "leaky_relu", "mul", "div"}
_PIXEL_NORMS = {"rms_norm", "layer_norm"}
_MOST_GAIN = 256  # Scaling an image to 8 bits is ordinary; more may be a soft threshold.
_LEAST_DIVISOR = _MOST_GAIN**-0.5  # where 1 / x has that slope
_LEAST_EPSILON = 1e-6  # by which a written-out norm is told from a guarded division


def _name(node: Node) -> str:
    name = aten_name(node).removesuffix("_")
    return "a" + name[3:] if name.startswith("arc") else _ALIASES.get(name, name)


def _spelling(node: Node) -> str:
    """Its name as the model spells it. Unlike `_name`, it serves our own offers too."""
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def _is_square(value: Any) -> bool:
    if not isinstance(value, Node):
        return False
    name, args = _name(value), value.args
    return name == "square" or (name, args[1:]) in (("pow", (2,)), ("mul", args[:1]))


def _is_variance(value: Any) -> bool:
    name = _name(value) if isinstance(value, Node) else None
    return name == "var" or (name == "mean" and _is_square(value.args[0]))


def _lower_bound(value: Any, depth: int = 8) -> float:
    """Return a number that no element is below. A norm's variance plus its epsilon counts as 1."""
    if isinstance(value, (int, float)):
        return value
    if not isinstance(value, Node) or depth == 0 or _nodes.written(value):
        return -math.inf
    name, args = _name(value), value.args
    bounds = [_lower_bound(each, depth - 1) for each in args[:2]]
    if name in _NOT_NEGATIVE or name in _SPREADS or _is_square(value):
        return 0
    if name == "add" and not value.kwargs:
        is_norms = any(map(_is_variance, args)) and sum(bounds) >= _LEAST_EPSILON
        return 1 if is_norms else sum(bounds)
    if name in ("clamp", "clamp_min") and arguments(value).get("max") is None:
        return max(bounds)
    if name == "sqrt":
        return math.sqrt(max(bounds[0], 0))
    return bounds[0] if name in _KEEP_BOUND and bounds[0] >= 0 else -math.inf


def _is_coarse(value: Any) -> bool:
    """Whether it is a number, or a tensor of integers, bools or 8-bit floats."""
    if not isinstance(value, torch.Tensor):
        return isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool))
    return not (value.is_floating_point() or value.is_complex()) or value.itemsize == 1


def _magnitudes(value: Any, weights: Mapping[Node, Any]) -> tuple[float, float] | None:
    """Return the least and the largest magnitude of a number, or of a weight as it is now."""
    while isinstance(value, Node) and value not in weights and _name(value) in _KEEP_VALUES:
        value = value.args[0]
    if isinstance(value, (int, float)):
        return abs(value), abs(value)
    weight: Any = weights.get(value) if isinstance(value, Node) else None
    if not has_plain_memory(weight) or weight.numel() == 0 or weight.itemsize == 1:
        return None
    least, largest = weight.detach().abs().aminmax()
    return float(least), float(largest)


def _gain(value: Any, weights: Mapping[Node, Any]) -> float:
    """Return the whole factor of the known products and quotients that end in this value."""
    gain = 1.0
    while isinstance(value, Node) and _name(value) in ("mul", "div"):
        is_product, (value, factor) = _name(value) == "mul", value.args[:2]
        if is_product and _magnitudes(factor, weights) is None:
            value, factor = factor, value
        if (known := _magnitudes(factor, weights)) is None:
            break
        least, largest = known
        gain *= largest if is_product else 1 / least if least else math.inf
    return gain


def _is_steep(node: Node, weights: Mapping[Node, Any]) -> bool:
    factor = arguments(node).get("alpha") if _name(node) in ("add", "sub", "rsub") else None
    return (abs(factor) if isinstance(factor, (int, float)) else _gain(node, weights)) > _MOST_GAIN


def _normalised_by(node: Node) -> Any:
    """Return the input of a norm over each pixel's channels, if this step is or begins one."""
    is_norm = _spelling(node) in _PIXEL_NORMS or _is_variance(node)
    return node.all_input_nodes[0] if is_norm else None


def _may_be_exact_zeros(value: Any) -> bool:
    """Whether it comes straight from a convolution with no bias, which keeps an empty region 0."""
    while isinstance(value, Node) and (_name(value) in _KEEP_ZEROS or _is_square(value)):
        value = value.args[0]
    is_convolution = isinstance(value, Node) and _name(value) in ("conv2d", "convolution")
    return is_convolution and arguments(value).get("bias") is None


def _is_blind(node: Node) -> bool:
    return _name(node) in _BLIND or _name(node).endswith("_like")


def _magnified_by(node: Node, weights: Mapping[Node, Any]) -> list[Any]:
    """Return the arguments whose errors this step magnifies."""
    name, given = _name(node), arguments(node)
    if node.op != "call_function" or _is_blind(node):
        return []
    if isinstance(node.target, HigherOrderOperator):
        inner = (_magnified_by(each, {}) for each in _nodes.inner_nodes(node))
        return node.all_input_nodes if any(inner) else []
    if _may_be_exact_zeros(source := _normalised_by(node)):
        return [source]
    if name == "grid_sampler" and given["interpolation_mode"] == 1:  # the nearest pixel
        return [given["grid"]]
    jumps = name in _JUMPS or name.startswith(_JUMP_PREFIXES) or given.get("rounding_mode")
    is_singular = name in _SINGULAR or (name.startswith("linalg") and not name.endswith("norm"))
    is_singular |= name.startswith("special_") and name[8:] not in _SMOOTH_SPECIALS
    if jumps or is_singular or _is_steep(node, weights) or _nodes.is_foreign(node):
        return node.all_input_nodes
    if _is_coarse(fake(node)):
        # Where the inputs are integers too, an earlier step has jumped, or none does.
        return [each for each in node.all_input_nodes if not _is_coarse(fake(each))]
    if name in _POLES:
        is_polynomial = name.endswith(("pow", "power")) and _lower_bound(node.args[1]) >= 1
        operand = node.args[_POLES[name]]
        return [] if is_polynomial or _lower_bound(operand) >= _LEAST_DIVISOR else [operand]
    return []


def mark(graph: Graph, weights: Mapping[Node, Any], results_too: bool) -> None:
    """Name, in `meta["magnified_by"]`, a step that magnifies each such node's errors."""
    writers = defaultdict(list)
    left: list[tuple[Any, str]] = []
    for node in graph.nodes:
        for target in _nodes.written(node):
            writers[root_of(target)].append(node)
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        left += [(each, f"a later {_spelling(source)}") for each in _magnified_by(node, weights)]
        if node.op == "output" and results_too:
            left += [
                (each, "for all we know, a step after a graph break")
                for each in node.all_input_nodes
            ]
    while left:
        node, step = left.pop()
        if isinstance(node, Node) and "magnified_by" not in node.meta:
            node.meta["magnified_by"] = step
            inputs = [] if _is_blind(node) else node.all_input_nodes
            left += [(each, step) for each in (*inputs, *writers[root_of(node)])]
