"""The self-test's cases for the operators that have a backward pass: norms, activations, rope."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from latentops import _dispatch, _reference
from latentops._devices import Device
from latentops._reference import Array
from latentops._schema import Schema, unpack
from latentops.cli.samples import PRECISION, sample, step

EPSILON = 1e-5  # every norm's default
RELATIVE_BOUNDS = {"float32": 1e-5, "float64": 1e-12}

# A definition takes the inputs and options. It returns the outputs, and a function from their
# gradients to those of the inputs.
Backward = Callable[..., list[Array]]
Defined = tuple[list[Array], Backward]


def _summed_to(shape: tuple[int, ...], gradient: Array) -> Array:
    """Return the gradient of an input that was broadcast."""
    inner = gradient.sum(tuple(range(gradient.ndim - len(shape))))
    total: Array = inner.sum(tuple(i for i, size in enumerate(shape) if size == 1)).reshape(shape)
    return total


def _logistic(x: Array) -> Array:
    y: Array = 1 / (1 + np.exp(-x))
    return y


def _sigmoid(x: Array) -> Defined:
    """Its backward pass is defined on the rounded result, which the function here takes too."""
    return [_logistic(x)], lambda grad, y: [grad * y * (1 - y)]


def _gated(x: Array, gate: Array, slope_of_gate: Array) -> Defined:
    return [x * gate], lambda grad: [grad * (gate + x * slope_of_gate)]


def _silu(x: Array) -> Defined:
    return _gated(x, _logistic(x), _logistic(x) * _logistic(-x))


def _gelu(x: Array, approximate: str = "none") -> Defined:
    if approximate == "none":
        density = np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
        return _gated(x, np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2, density)
    factor, cubic = math.sqrt(2 / math.pi), 0.044715
    tanh = np.tanh(factor * (x + cubic * x**3))
    return _gated(x, (1 + tanh) / 2, (1 - tanh**2) / 2 * factor * (1 + 3 * cubic * x**2))


def _normalised(x: Array, weight: Array, mean: Callable[[Array], Array], centres: bool) -> Defined:
    """`mean` gives, for each value, the mean of the set that it is normalised with."""
    centred = x - centres * mean(x)
    deviation = np.sqrt(mean(centred**2) + EPSILON)
    normal = centred / deviation

    def backward(grad: Array) -> list[Array]:
        inner = grad * weight
        of_x = (inner - centres * mean(inner) - normal * mean(inner * normal)) / deviation
        return [of_x, _summed_to(weight.shape, grad * normal)]

    return [normal * weight], backward


def _row_mean(x: Array) -> Array:
    return np.broadcast_to(x.mean(-1, keepdims=True), x.shape)


def _rms_norm(x: Array, gamma: Array) -> Defined:
    return _normalised(x, gamma, _row_mean, centres=False)


def _add_rms_norm(x: Array, residual: Array, gamma: Array) -> Defined:
    (out,), through_norm = _rms_norm(x + residual, gamma)

    def backward(grad_out: Array, grad_sum: Array) -> list[Array]:
        of_sum, of_gamma = through_norm(grad_out)
        return [of_sum + grad_sum, of_sum + grad_sum, of_gamma]

    return [out, x + residual], backward


def _centred_norm(x: Array, weight: Array, bias: Array, groups: int | None = None) -> Defined:
    """A layer norm, or with `groups` a group norm of images [B, pixels, C]."""

    def group_mean(values: Array) -> Array:
        sets = values.reshape(*x.shape[:2], groups or 1, -1)
        return np.broadcast_to(sets.mean((1, 3), keepdims=True), sets.shape).reshape(x.shape)

    (out,), backward = _normalised(x, weight, group_mean if groups else _row_mean, centres=True)
    return [out + bias], lambda grad: [*backward(grad), _summed_to(bias.shape, grad)]


def _followed_by(activation: Callable[[Array], Defined]) -> Callable[..., Defined]:
    def fused(x: Array, weight: Array, bias: Array, groups: int | None = None) -> Defined:
        normed, through_norm = _centred_norm(x, weight, bias, groups)
        outputs, through_activation = activation(*normed)
        return outputs, lambda grad: through_norm(*through_activation(grad))

    return fused


def _rope(x: Array, cos: Array, sin: Array, rope: str) -> Defined:
    def backward(grad: Array) -> list[Array]:
        # The rotation is linear in x, so the rotated unit vectors are the rows of its matrix.
        units = np.eye(x.shape[-1])
        matrices = _reference.rope(units, cos[..., None, :], sin[..., None, :], rope)
        kept, turned = _reference.rope_terms(x, grad, grad, rope)
        of_x = (matrices @ grad[..., None])[..., 0]
        return [of_x, _summed_to(cos.shape, kept), _summed_to(sin.shape, turned)]

    return [_reference.rope(x, cos, sin, rope)], backward


DEFINITIONS: dict[str, Callable[..., Defined]] = {
    "sigmoid": _sigmoid,
    "silu": _silu,
    "gelu": _gelu,
    "rms_norm": _rms_norm,
    "add_rms_norm": _add_rms_norm,
    "layer_norm": _centred_norm,
    "layer_norm_gelu": _followed_by(_gelu),
    "group_norm": _centred_norm,
    "group_norm_silu": _followed_by(_silu),
    "rope": _rope,
}


@dataclass
class RowCase:
    """The operator's outputs, and the gradient of each of its tensors."""

    op: str
    dtype: str
    shapes: list[tuple[int, ...]]  # of its tensors, in order
    options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        notes = "".join(f", {name}={value}" for name, value in self.options.items())
        return f"{self.op} and its gradients, {self.dtype} {list(self.shapes[0])}{notes}"

    def _error_of(self, got: Array, exact: Array) -> float:
        """A value that cancels is judged against the tensor's typical size."""
        size = np.maximum(abs(exact), np.sqrt(np.mean(exact**2)))
        is_narrow = self.dtype in PRECISION
        allowed = step(size, self.dtype) if is_narrow else size * RELATIVE_BOUNDS[self.dtype]
        return float(np.max(abs(got - exact) / allowed))

    def error(self, device: Device) -> float:
        random, schema = np.random.default_rng(0), Schema(self.op)
        assert schema.backward is not None
        inputs = [sample(random, *shape) for shape in self.shapes]
        outputs, backward = DEFINITIONS[self.op](*inputs, **self.options)
        grads = [sample(random, *output.shape) for output in outputs]

        tensors = (device.put(each, self.dtype) for each in inputs)
        values = [
            next(tensors, None) if each.is_tensor else self.options.get(each.name, each.default)
            for each in schema.inputs
        ]
        results = unpack(_dispatch.operator(self.op)(*values, *[None] * len(outputs)))
        gradients = schema.backward.gradients(
            _dispatch.operator(schema.backward.name),
            [*values, *results],
            [*[None] * len(values), *(device.put(each, self.dtype) for each in grads)],
            [each.is_tensor for each in schema.inputs],
        )
        got = [device.get(each) for each in (*results, *gradients) if each is not None]
        saved = got[:1] if self.op == "sigmoid" else []
        expected = [*outputs, *backward(*grads, *saved)]
        return float(np.max([self._error_of(*pair) for pair in zip(got, expected, strict=True)]))


# On CUDA, element-wise kernels take eight values at a time, and a kernel for each type takes the
# rest. A row or a group of more than 1,024 values has kernels of its own.
VALUES: list[tuple[int, ...]] = [(3, 37)]
NARROW, WIDE = (5, 37), (2, 1100)
SMALL_IMAGES, LARGE_IMAGE = (2, 9, 20), (1, 70, 32)


def _with_weights(x: tuple[int, ...], count: int) -> list[tuple[int, ...]]:
    return [x, *[x[-1:]] * count]


CASES = [
    *(RowCase("sigmoid", dtype, VALUES) for dtype in (*PRECISION, *RELATIVE_BOUNDS)),
    RowCase("silu", "bfloat16", VALUES),
    RowCase("gelu", "float32", VALUES),
    RowCase("gelu", "float16", VALUES, {"approximate": "tanh"}),
    RowCase("rms_norm", "float16", _with_weights(NARROW, 1)),
    RowCase("add_rms_norm", "bfloat16", [NARROW, *_with_weights(NARROW, 1)]),
    RowCase("add_rms_norm", "float32", [WIDE, *_with_weights(WIDE, 1)]),
    RowCase("layer_norm", "float32", _with_weights(NARROW, 2)),
    RowCase("layer_norm_gelu", "bfloat16", _with_weights(WIDE, 2)),
    RowCase("group_norm", "float32", _with_weights(LARGE_IMAGE, 2), {"groups": 2}),
    RowCase("group_norm_silu", "float16", _with_weights(SMALL_IMAGES, 2), {"groups": 4}),
    *(
        RowCase("rope", dtype, [(3, 2, 12), (3, 1, 12), (3, 1, 12)], {"rope": style})
        for dtype, style in (
            ("float32", "pairs"),
            ("float16", "halves"),
            ("bfloat16", "pairs_to_halves"),
        )
    ),
]
