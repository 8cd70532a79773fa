"""A packed weight, as the parameter of a torch module.

Pickles name `as_parameter` and `SplitKvB`; see docs/compatibility.md.
"""

from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

import latentops as lo
from latentops._models.floats import FLOAT_FORMATS
from latentops._models.kv_b import SplitKvB
from latentops._packed import PackedWeight, rows_of

_aten = torch.ops.aten


class PackedTensor(torch.Tensor):
    """Has the shape and the type of the tensor that it replaces, and cannot be written.

    Linear layers and embeddings read the packed bytes. Any other operator gets an unpacked copy, so
    code that reads a weight directly is slow, but right.

    Args:
        whole: The bytes.
        dtype: The model's type.
        rows: If given, it is only these rows of `whole`, as a gate is half of gate_up.
    """

    whole: PackedWeight | SplitKvB
    rows: tuple[int, int] | None
    packed: PackedWeight | SplitKvB

    def __new__(
        cls, whole: Any, dtype: torch.dtype, rows: tuple[int, int] | None = None
    ) -> "PackedTensor":
        packed = whole if rows is None else rows_of(whole, *rows)
        tensor: PackedTensor = torch.Tensor._make_wrapper_subclass(
            cls, packed.shape, dtype=dtype, device=torch.device("cpu")
        )
        tensor.whole, tensor.rows, tensor.packed = whole, rows, packed
        return tensor

    def __init__(self, *arguments: Any) -> None:
        """__new__ has done it all."""

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if isinstance(self.packed, SplitKvB):
            out = torch.cat(self.packed.expand(x), dim=-1).flatten(-2)
            return out if bias is None else out + bias
        return lo.linear(x, self.packed, bias)

    def refuse_write(self, how: object) -> NoReturn:
        # Not a TypeError, which `+=` would take as a reason to try `+`.
        raise RuntimeError(
            f"[PackedTensor] {how}: expected a float weight, got one that is packed as"
            f" {self.packed.format}, and cannot change. Do this before packing."
        )

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        self.refuse_write("[...] =")

    def __setattr__(self, name: str, value: Any) -> None:
        # `Module.to` sets it to the same bytes, with another type.
        if name == "data" and not _are_same(self, value):
            self.refuse_write(".data =")
        super().__setattr__(name, value)

    def unpacked(self) -> torch.Tensor:
        return torch.as_tensor(self.packed.unpack()).to(self.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            weight: Any = args[1] if len(args) > 1 else None
            if func is functional.linear and isinstance(weight, cls):
                return weight.linear(args[0], args[2] if len(args) > 2 else kwargs.get("bias"))
            is_table = isinstance(weight, cls) and isinstance(weight.packed, PackedWeight)
            if func is functional.embedding and is_table and kwargs.get("max_norm") is None:
                ids, dtype = args[0], FLOAT_FORMATS[weight.dtype]
                rows = lo.embedding(ids.reshape(-1), weight.packed, dtype=dtype)
                return rows.view(*ids.shape, weight.shape[1])
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (_aten.detach.default, _aten.alias.default):
            return cls(args[0].whole, args[0].dtype, args[0].rows)
        if (
            func is _aten._to_copy.default
            and torch.device(kwargs.get("device") or "cpu").type == "cpu"
        ):
            dtype = kwargs.get("dtype") or args[0].dtype
            if dtype in FLOAT_FORMATS:
                return cls(args[0].whole, dtype, args[0].rows)
        if func is _aten.set_.source_Tensor and _are_same(*args):  # as `parametrize` does
            return args[0]
        for position, argument in enumerate(func._schema.arguments):
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            if isinstance(value, cls) and argument.alias_info and argument.alias_info.is_write:
                value.refuse_write(func)
        args, kwargs = tree_map_only(cls, cls.unpacked, (args, kwargs))
        return func(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedTensor({list(self.shape)}, {self.packed.format}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return as_parameter, (self.whole, self.dtype, self.rows)

    def __deepcopy__(self, memo: Any) -> Any:
        return as_parameter(self.whole, self.dtype, self.rows)


def _are_same(a: Any, b: Any) -> bool:
    are_packed = isinstance(a, PackedTensor) and isinstance(b, PackedTensor)
    return are_packed and a.whole is b.whole and a.rows == b.rows


def as_parameter(whole: Any, dtype: torch.dtype, rows: tuple[int, int] | None = None) -> Any:
    with torch.inference_mode(False):
        return nn.Parameter(PackedTensor(whole, dtype, rows), requires_grad=False)
