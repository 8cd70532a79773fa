"""An eager call goes straight to the kernel. ops.Custom would write to a copy of a strided view."""

import functools
from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore.graph.api import _pynative_executor
from mindspore.graph.jit_context import jit_context

from latentops import _native
from latentops._schema import Schema, pack

_schema = functools.cache(Schema)
_kernel = functools.cache(_native.kernel)


def type_name(dtype: Any) -> str:
    """Return NumPy's name for a MindSpore type."""
    return str(dtype).lower().replace("float8", "float8_")


class _Exported:
    """MindSpore speaks DLPack, but not through the usual method."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.dtype = tensor, tensor.dtype

    def __dlpack__(self, **options: object) -> Any:
        if self.tensor.has_init:
            self.tensor.init_data()
        return self.tensor.to_dlpack()


def check_not_recording(name: str) -> None:
    """Neither autograd nor the tracer would see a call that goes straight to a kernel."""
    if _pynative_executor.requires_grad():
        raise RuntimeError(
            f"[{name}] has no backward pass; call it outside the gradient's function"
        )
    if jit_context() is not None:
        raise RuntimeError(f'[{name}] capture_mode="trace" would not record it; use "ast"')


def wait() -> None:
    """Queued operators may still have to fill the inputs, or to read the caches."""
    _pynative_executor.sync()


def run(name: str, values: Sequence[Any]) -> Any:
    """Run an operator on its schema's inputs, and return every output."""
    schema = _schema(name)
    check_not_recording(name)
    described = list(values)
    for position, (argument, value) in enumerate(zip(schema.inputs, values, strict=True)):
        if argument.is_tensor and value is not None:
            if not isinstance(value, ms.Tensor):
                raise TypeError(schema.error(argument.name, "a Tensor", type(value).__name__))
            described[position] = type_name(value.dtype), value.shape
    schema.check(described)
    shapes = [getattr(value, "shape", None) for value in values]
    results = [ms.ops.zeros(o.shape(shapes), values[o.like].dtype) for o in schema.outputs]
    wait()
    _kernel(name)(*(_Exported(v) if isinstance(v, ms.Tensor) else v for v in (*values, *results)))
    return pack(results)
