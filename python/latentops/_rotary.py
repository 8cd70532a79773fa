"""A model's rotary tables and softmax scale, plain or with YaRN. See docs/operators.md."""

import math
import numbers
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from latentops import _rotary_config
from latentops._host_values import integer, integers, tensor_like
from latentops._ops import RopeStyle, Tensor

TableType = Literal["fp32", "fp16", "bf16", "fp64"]

# The keys that each type reads, beside rope_theta.
_KEYS = {
    "default": (),
    "linear": ("factor",),
    "yarn": (
        "factor",
        "beta_fast",
        "beta_slow",
        "truncate",
        "mscale",
        "mscale_all_dim",
        "attention_factor",
    ),
}
# Any type may have these.
_COMMON_KEYS = (
    "rope_type",
    "type",
    "rope_theta",
    "max_position_embeddings",
    "original_max_position_embeddings",
    "finetuned",
)
# A key that its type does not read is refused, unless it has the value that does nothing.
_NEUTRAL = {
    "factor": 1,
    "partial_rotary_factor": 1,
    "attn_factor": 1,
    "extrapolation_factor": 1,
    "llama_4_scaling_beta": 0,
}


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"[Rotary] {name}: expected one of {', '.join(choices)}, got {value!r}")


def _number(given: dict[str, Any], key: str, default: float | None = None, above: int = 0) -> float:
    value: Any = given.get(key, default)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and above < value < math.inf:
        return float(value)
    error = ValueError if is_number or value is None else TypeError
    raise error(f"[Rotary] {key}: expected a finite number above {above}, got {value!r}")


def _interpolated_share(rope_dim: int, given: dict[str, Any]) -> NDArray[np.float64]:
    """Return how far YaRN slows each pair, from 0 for not at all to 1 for the whole factor.

    A pair that turns more than beta_fast times in the original context keeps its frequency. One
    that turns less than beta_slow times is slowed in full, and a straight ramp joins the two.
    """
    context, theta = _number(given, "original_max_position_embeddings"), given["rope_theta"]
    fast, slow = _number(given, "beta_fast", 32), _number(given, "beta_slow", 1)
    if fast < slow:
        raise ValueError(f"[Rotary] beta_fast: expected at least beta_slow, {slow}, got {fast}")
    if not isinstance(truncate := given.get("truncate", True), bool):
        raise TypeError(f"[Rotary] truncate: expected true or false, got {truncate!r}")
    # Pair i makes context * theta^(-2 i / rope_dim) / (2 pi) turns. Solve that for i.
    first, last = (rope_dim / 2 * math.log(context / (math.tau * n), theta) for n in (fast, slow))
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    # Models were trained with this bound on `last`, though the last pair is rope_dim / 2 - 1.
    first, last = max(first, 0), min(last, rope_dim - 1)
    return np.clip((np.arange(rope_dim // 2) - first) / (last - first or 1e-3), 0.0, 1.0)


def _yarn_factors(factor: float, given: dict[str, Any]) -> tuple[float, float]:
    """Return what multiplies cos and sin, and what multiplies the softmax scale."""

    def gain(key: str) -> float | None:
        return 1 + 0.1 * _number(given, key) * growth if given.get(key) else None

    growth = max(0.0, math.log(factor))
    rotary, whole = gain("mscale"), gain("mscale_all_dim")
    implied = rotary / whole if rotary and whole else 1 + 0.1 * growth
    return _number(given, "attention_factor", implied), (whole or 1.0) ** 2


class Rotary:
    """The angles by which a model turns its queries and keys, and what goes with them.

    `from_config` reads a whole config. The constructor takes the rotary width Dk, and the keys of
    `rope_parameters`, of which `rope_theta` is required. The type is "default", "linear" or
    "yarn". Any other, and any key that would change the result but is not implemented, is refused.

    Attributes:
        frequencies: [Dk / 2] in float64, each pair's angle from one position to the next.
        attention_factor: Multiplies cos and sin.
        softmax_factor: Multiplies the softmax scale.
    """

    def __init__(self, rope_dim: int, **rope_parameters: Any) -> None:
        self.rope_dim = integer("Rotary", "rope_dim", rope_dim)
        if rope_dim % 2:
            raise ValueError(f"[Rotary] rope_dim: expected an even number, got {rope_dim}")
        given = {key: value for key, value in rope_parameters.items() if value is not None}
        type_key = "rope_type" if "rope_type" in given else "type"
        self.rope_type: str = given.get(type_key, "default")
        _check_choice(type_key, self.rope_type, tuple(_KEYS))
        for key, value in given.items():
            if key not in _COMMON_KEYS + _KEYS[self.rope_type] and value != _NEUTRAL.get(key):
                raise ValueError(
                    f"[Rotary] {key}: expected none, as it is not implemented for rope_type"
                    f" {self.rope_type!r}, got {value!r}"
                )

        theta = _number(given, "rope_theta", above=1)
        self.frequencies = theta ** -(np.arange(0, rope_dim, 2) / rope_dim)
        self.attention_factor = self.softmax_factor = 1.0
        if self.rope_type == "linear":
            self.frequencies /= _number(given, "factor")
        elif self.rope_type == "yarn":
            factor, share = _number(given, "factor"), _interpolated_share(rope_dim, given)
            self.frequencies *= 1 - share + share / factor
            self.attention_factor, self.softmax_factor = _yarn_factors(factor, given)

    @classmethod
    def from_config(cls, config: Any, layer_type: str | None = None) -> "Rotary":
        """Read a transformers config, or the dict in a config.json, in its old or new spelling.

        `layer_type` chooses among several rotations, such as DeepSeek V4's "main" and "compress".
        """
        settings = _rotary_config.settings_of(config)
        parameters = _rotary_config.parameters_of(settings, layer_type)
        width = _rotary_config.width_of(settings, parameters.pop("partial_rotary_factor", None))
        rotary = cls(width, **parameters)
        # Only MLA puts YaRN into its softmax scale. V4 has a qk_rope_head_dim too, and does not.
        if "qk_rope_head_dim" not in settings or layer_type is not None:
            rotary.softmax_factor = 1.0
        return rotary

    def tables(
        self,
        positions: ArrayLike,
        *,
        rope: RopeStyle = "pairs_to_halves",
        dtype: TableType = "fp32",
        like: Tensor | None = None,
    ) -> tuple[Any, Any]:
        """Return (cos, sin), computed in float64.

        Args:
            positions: A number n gives tables [n, Dk] for positions 0 to n - 1. A list or an array
                of positions gives [..., Dk].
            rope: The style that the operators will be given; see `latentops.rope`.
            dtype: The results' type.
            like: The results are of this torch or CuPy tensor's kind and device, or else NumPy's.
        """
        _check_choice("rope", rope, get_args(RopeStyle))
        _check_choice("dtype", dtype, get_args(TableType))
        if like is not None and not hasattr(like, "__dlpack__"):
            raise TypeError(
                f"[Rotary] like: expected a torch, CuPy or NumPy array, got {type(like)}"
            )
        if isinstance(positions, numbers.Number):
            positions = np.arange(integer("Rotary", "positions", positions))
        angles = integers("Rotary", "positions", positions)[..., None] * self.frequencies

        def table(of_pairs: NDArray[np.float64]) -> Any:
            # A pair's two results lie side by side in "pairs", and otherwise in the two halves.
            both = of_pairs.repeat(2, -1) if rope == "pairs" else np.tile(of_pairs, 2)
            return tensor_like(like, both * self.attention_factor, dtype)

        return table(np.cos(angles)), table(np.sin(angles))

    def softmax_scale(self, head_dim: int) -> float:
        """Return attention's `scale`. In MLA, `head_dim` is qk_nope_head_dim + qk_rope_head_dim."""
        return self.softmax_factor / math.sqrt(integer("Rotary", "head_dim", head_dim, least=1))

    def __repr__(self) -> str:
        return (
            f"<Rotary of width {self.rope_dim}, {self.rope_type}, tables times"
            f" {self.attention_factor:.4g}, softmax scale times {self.softmax_factor:.4g}>"
        )
