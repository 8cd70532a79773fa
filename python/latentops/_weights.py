"""The typed functions for linear layers and experts. docs/weights.md explains them."""

from numbers import Integral
from typing import Any, Literal, Protocol

from latentops import _dispatch
from latentops._diffusion import Nonlinearity
from latentops._ops import T, Tensor, pair
from latentops._packed import PackedWeight


class PlainWeight(Tensor, Protocol):
    """A float tensor, which is read in place."""

    @property
    def shape(self) -> Any: ...


Activations = Literal["auto", "exact", "int8"]
FloatType = Literal["fp32", "fp16", "bf16"]
Weight = PackedWeight | PlainWeight

_embedding = _dispatch.operator("embedding")
_gated_mlp = _dispatch.operator("gated_mlp")
_head_linear = _dispatch.operator("head_linear")
_linear = _dispatch.operator("linear")
_moe = _dispatch.operator("moe")
_route = _dispatch.operator("route")


def operands_of(operator: str, name: str, weight: Any, x: Tensor) -> tuple[Any, str, int, int]:
    """Return the four arguments that stand for a weight in a schema."""
    if isinstance(weight, PackedWeight):
        return weight.arguments(x)
    shape: Any = getattr(weight, "shape", ())
    if len(shape) < 2:
        expected = "a PackedWeight, or a tensor [(E,) N, K]"
        got = type(weight).__name__ + (f" of shape {list(shape)}" if shape else "")
        raise TypeError(f"[{operator}] {name}: expected {expected}, got {got}")
    return weight, "plain", shape[-2], shape[-1]


def embedding(ids: T, weight: Weight, *, dtype: FloatType = "fp32", out: T | None = None) -> T:
    """Return the rows `ids` [T] of a weight [N, K], as [T, K] in `dtype`."""
    result: T = _embedding(ids, *operands_of("embedding", "weight", weight, ids), dtype, out)
    return result


def linear(
    x: T,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    activations: Activations = "auto",
    residual: Tensor | None = None,
    nonlinearity: Nonlinearity | None = None,
    out: T | None = None,
) -> T:
    """Return nonlinearity(x weight^T + bias + residual), rounded once to x's type.

    Args:
        x: [..., K].
        weight: [N, K].
        bias: [N], in x's type or fp32.
        activations: "exact" uses x as it is. "int8" first rounds each 32 values against their
            largest magnitude. "auto" is "int8" for the integer and 4-bit formats, else "exact".
        residual: [..., N], in x's type.
        nonlinearity: "gelu_tanh" is GELU's tanh approximation.
        out: A tensor to fill, [..., N].
    """
    operands = operands_of("linear", "weight", weight, x)
    result: T = _linear(x, *operands, bias, activations, residual, nonlinearity or "none", out)
    return result


def head_linear(
    x: T,
    weight: Weight,
    *,
    first_row: int = 0,
    rows: int | None = None,
    transposed: bool = False,
    activations: Activations = "auto",
    out: T | None = None,
) -> T:
    """Return x[..., h, :] W[h]^T for each head h, or if it is `transposed`, x[..., h, :] W[h].

    Args:
        x: [..., H, K]; transposed, [..., H, N].
        weight: [H * R, K] or [H, R, K]. W[h] is N of head h's R rows.
        first_row: The first of those N.
        rows: N. By default they run up to R; transposed, N is x's width.
        transposed: Sums over the rows. x is then never rounded, and "int8" is refused.
        activations: As for `linear`.
        out: A tensor to fill, [..., H, N]; transposed, [..., H, K].
    """
    packed = operands_of("head_linear", "weight", weight, x)
    # The operator refuses an x that has no heads, and a first_row that is no integer.
    heads, width = (1, 0, *getattr(x, "shape", ()))[-2:]
    if (
        len(weight.shape) == 3
        and weight.shape[0] == 1
        and len(getattr(x, "shape", ())) > 1
        and heads != 1
    ):
        expected = f"a matrix for each of x's {heads} heads"
        raise ValueError(
            f"[head_linear] weight: expected {expected}, got shape {list(weight.shape)}"
        )
    if rows is None:
        own = weight.shape[-2] // (max(heads, 1) if len(weight.shape) == 2 else 1)
        rows = width if transposed else own - (first_row if isinstance(first_row, Integral) else 0)
    result: T = _head_linear(x, *packed, first_row, rows, transposed, activations, out)
    return result


def gated_mlp(
    x: T,
    gate_up: Weight,
    down: Weight,
    *,
    activations: Activations = "auto",
    limit: float | None = None,
    out: T | None = None,
) -> T:
    """Return down (silu(gate x) * (up x)), for a dense layer or the shared experts.

    Args:
        x: [..., D].
        gate_up: [2 * I, D], with the gate first.
        down: [D, I].
        activations: As for `linear`, in both products.
        limit: DeepSeek V4's clamp: gate x is cut off at it, and up x at it and at its negative.
        out: A tensor to fill, as x.
    """
    first = operands_of("gated_mlp", "gate_up", gate_up, x)
    second = operands_of("gated_mlp", "down", down, x)
    result: T = _gated_mlp(x, *first, *second, activations, limit, out)
    return result


def moe(
    x: T,
    gate_up: Weight,
    down: Weight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activations: Activations = "auto",
    limit: float | None = None,
    out: T | None = None,
) -> T:
    """Return the weighted sum of each token's `gated_mlp` by each of its experts.

    Args:
        x: [T, D].
        gate_up: [E, 2 * I, D], with the gate first.
        down: [E, D, I].
        expert_ids: [T, k]. A negative one is skipped, and a repeated one counts twice.
        expert_weights: [T, k].
        activations: As for `linear`, in both products.
        limit: As for `gated_mlp`.
        out: A tensor to fill, as x.
    """
    first, second = operands_of("moe", "gate_up", gate_up, x), operands_of("moe", "down", down, x)
    result: T = _moe(x, *first, *second, expert_ids, expert_weights, activations, limit, out)
    return result


def route(
    logits: T,
    top_k: int,
    bias: Tensor | None = None,
    *,
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax",
    groups: int = 1,
    top_groups: int = 1,
    group_score: Literal["top2", "max"] = "top2",
    normalize: bool = False,
    scale: float = 1.0,
    out: tuple[T, T] | None = None,
) -> tuple[T, T]:
    """Return each token's expert ids (int64, the best first) and weights (fp32), for `moe`.

    Args:
        logits: [..., E], from the router.
        top_k: The experts for each token.
        bias: [E]. It is added to the scores for the choice, but not for the weights.
        scoring: What makes scores of the logits.
        groups: Equal runs of experts. Only the best `top_groups` of them are chosen from.
        top_groups: See `groups`.
        group_score: Ranks a group by the sum of its two best, or by its best.
        normalize: Makes the chosen scores add up to 1.
        scale: Then multiplies them.
        out: Two tensors to fill, [..., top_k].
    """
    options = scoring, groups, top_groups, group_score, normalize, scale
    targets = pair("route", out, "expert_ids, expert_weights")
    results: tuple[T, T] = _route(logits, top_k, bias, *options, *targets)
    return results
