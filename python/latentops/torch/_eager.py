"""What a call owes to torch: version counts, and a truthful autograd graph."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad


def _increment_each(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


def _fastest_increment() -> Callable[[Iterable[torch.Tensor]], None]:
    """From torch 2.5, one native call takes all the tensors."""
    return torch._C._increment_version if torch.__version__ >= "2.5" else _increment_each


_HAS_OPERATORS = torch.__version__ >= "2.8"

increment_versions = _fastest_increment()

# Newer versions have no such tracer.
is_jit_tracing = torch._C._is_tracing if hasattr(torch.jit, "trace") else None


# The operators that autograd can follow.
differentiable: set[str] = set()


def type_name(dtype: torch.dtype) -> str:
    """Return NumPy's name for a torch type."""
    return str(dtype).removeprefix("torch.")


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Weights that are mapped from a safetensors file may start at any byte. Copy such a one."""
    return tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor


def autocast_type(device: str) -> str:
    """Return the low type's name, or nothing if autocast is off on that kind of device."""
    is_on = _HAS_OPERATORS and torch.is_autocast_enabled(device)
    return type_name(torch.get_autocast_dtype(device)) if is_on else ""


def export(tensor: torch.Tensor) -> tuple[object, str]:
    """For a torch with no exchange table. It cannot export fp8, so return that type's name too."""
    if tensor.itemsize == 1 and tensor.is_floating_point():
        return torch._C._to_dlpack(tensor.view(torch.int8)), type_name(tensor.dtype)
    return torch._C._to_dlpack(tensor), ""


def is_abstract(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_meta
        or torch._is_functional_tensor(tensor)
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def _refuse_backward(gradient: torch.Tensor, sizes: list[int], op: str) -> NoReturn:
    raise RuntimeError(
        f"[{op}] has no backward pass; call it under torch.no_grad(), or detach its results"
    )


# A compiler traces the backward pass along with the forward one. As an operator, the refusal waits
# until backward() is really called.
_LIBRARY = torch.library.Library("latentops", "FRAGMENT")
_LIBRARY.define("_refuse_backward(Tensor gradient, SymInt[] sizes, str op) -> Tensor")
_LIBRARY.impl("_refuse_backward", _refuse_backward, "CompositeExplicitAutograd")
_LIBRARY.impl("_refuse_backward", lambda gradient, sizes, op: gradient.new_empty(sizes), "Meta")


class _NoBackward(torch.autograd.Function):
    """Records that `written` now depends on `sources`, in a way that cannot be differentiated."""

    @staticmethod
    def forward(ctx: Any, written: torch.Tensor, op: str, *sources: torch.Tensor) -> torch.Tensor:
        ctx.op, ctx.shapes = op, [tensor.shape for tensor in (written, *sources)]
        ctx.mark_dirty(written)
        return written

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse = torch.ops.latentops._refuse_backward
        for_written, *for_sources = (refuse(gradient, shape, ctx.op) for shape in ctx.shapes)
        return for_written, None, *for_sources


def _why_untrackable(tensor: torch.Tensor) -> str | None:
    """Say why autograd would refuse to record a write to `tensor`."""
    base = tensor if tensor._base is None else tensor._base
    if base.is_leaf and base.requires_grad:
        return "a leaf that requires grad, or a view of one"
    if tensor.is_inference():
        return "an inference tensor"
    views = torch._C._autograd
    if base is not tensor and views._get_creation_meta(tensor) != views.CreationMeta.DEFAULT:
        return "a view made by split or unbind, or under no_grad"
    return None


def _float_tensors(values: Mapping[str, object]) -> dict[str, torch.Tensor]:
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point()
    }


def refuse_tangents(op: str, values: Mapping[str, object]) -> None:
    for name, tensor in _float_tensors(values).items():
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise ValueError(f"[{op}] {name}: expected no forward-mode tangent, got a dual tensor")


def prepare(
    op: str, read: Mapping[str, object], written: Mapping[str, object]
) -> Callable[..., None]:
    """Refuse, before the write, what autograd cannot follow.

    Return what to call after it, with any results that are not among `written`.
    """
    inputs, targets = _float_tensors(read), _float_tensors(written)
    refuse_tangents(op, inputs | targets)
    recording = torch.is_grad_enabled()
    sources = [tensor for tensor in inputs.values() if recording and tensor.requires_grad]
    tracked = {
        name: tensor
        for name, tensor in targets.items()
        if recording and (sources or tensor.requires_grad)
    }
    if sources and op in differentiable:
        raise ValueError(f"[{op}] out: expected none, as an input requires grad, got a tensor")
    if (sources or tracked) and torch._C._are_functorch_transforms_active():
        raise RuntimeError(f"[{op}] has no backward pass, which torch.func's gradients need")
    for name, tensor in tracked.items():
        if reason := _why_untrackable(tensor):
            raise ValueError(
                f"[{op}] {name}: expected a tensor that autograd lets us write"
                f" (or a call under torch.no_grad()), got {reason}"
            )

    for name, target in written.items() if sources else ():
        if isinstance(target, torch.Tensor) and target.dtype in (torch.int8, torch.uint8):
            warnings.warn(
                f"[{op}] {name}: a tensor of bytes cannot record that it depends on inputs that"
                " require grad, so their gradients will lack it. Call under torch.no_grad().",
                stacklevel=1,
            )

    def join_graph(*results: torch.Tensor) -> None:
        for tensor in (*tracked.values(), *(results if sources else ())):
            _NoBackward.apply(tensor, op, *sources)

    return join_graph
