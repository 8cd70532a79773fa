"""Where a call is to run: eagerly or in a graph, and on the CPU or in the vendor's package."""

import importlib
from typing import Any

import mindspore as ms
from mindspore import ops
from mindspore._c_expression import MSContext


class _IsCompiling(ops.PrimitiveWithInfer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("LatentopsIsCompiling")
        self.set_const_prim(True)

    def __call__(self) -> bool:
        return False

    def __infer__(self) -> dict[str, Any]:
        return {"shape": None, "dtype": None, "value": True}


is_compiling = _IsCompiling()


@ops.constexpr(reuse_result=False)  # type: ignore[untyped-decorator]
def device(op: str, allowed: tuple[str, ...]) -> str:
    """MindSpore runs an operator on the process's device, wherever its tensors were made."""
    target: str = ms.get_context("device_target")
    if target not in allowed:
        raise TypeError(f"[{op}] device: expected {' or '.join(allowed)}, got {target}")
    return target


def is_on_ascend(op: str) -> bool:
    target: str = device(op, ("CPU", "Ascend"))
    return target == "Ascend"


def chip() -> str:
    name: str = MSContext.get_instance().get_ascend_soc_version()
    return name


@ms.jit_class
class _Vendor:
    """Compiled code cannot import a module, but it can read one from here."""

    module: Any = None


_vendor = _Vendor()


@ops.constexpr(reuse_result=False)  # type: ignore[untyped-decorator]
def vendor(op: str) -> Any:
    """Return an object whose `module` is the vendor's ms_custom_ops."""
    problem = f"[{op}] on Ascend needs the vendor's ms_custom_ops"
    try:
        _vendor.module = importlib.import_module("ms_custom_ops")
    except ImportError as error:
        raise ImportError(problem) from error
    if _vendor.module.__name__ == __package__:  # It is us, under the vendor's name.
        raise ImportError(problem)
    return _vendor
