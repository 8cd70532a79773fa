"""Linear layers, experts, MLPs and norms on our kernels.

Each class here is mixed into a module's own, as transformers and PEFT find modules with isinstance.
It runs the stock forward for any call that it cannot take. Pickles name these classes and `_blank`.
"""

import functools
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

import torch
from torch import nn

import latentops as lo
from latentops._models.floats import FLOAT_FORMATS, HALF_TYPES, is_ours_faster
from latentops.transformers._families import FAMILIES, Family
from latentops.transformers._tensor import PackedTensor

Function = TypeVar("Function")

_CAPTURE_MODULE = "transformers.utils.output_capturing"


def uncompiled(function: Function) -> Function:
    """Keep torch.compile out: it can follow neither page numbers nor packed weights."""
    return cast(Function, torch.compiler.disable(function))


def stock_class(module: Any) -> Any:
    return getattr(type(module), "stock", type(module))


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def has_own_hooks(module: nn.Module) -> bool:
    """transformers leaves its hooks for `output_hidden_states` and the like on for good."""
    hooks = module._forward_hooks.values()
    is_idle = all(getattr(hook, "__module__", None) == _CAPTURE_MODULE for hook in hooks)
    return bool(not is_idle or module._forward_pre_hooks or "forward" in vars(module))


def _is_in_memory(tensor: Any) -> bool:
    """Whether a kernel can read it in place. One from a safetensors file may start at any byte."""
    return (
        type(tensor) in (nn.Parameter, torch.Tensor)
        and tensor.is_cpu
        and tensor.dtype in FLOAT_FORMATS
        and tensor.is_contiguous()
        and tensor.data_ptr() % tensor.itemsize == 0
    )


def native_weight(tensor: Any) -> Any:
    """Return what our operators take for a weight, or None."""
    if isinstance(tensor, PackedTensor):
        return tensor.packed
    return tensor if _is_in_memory(tensor) else None


def bare_weight(module: Any) -> Any:
    """The same for a module, if calling it is no more than a product with its weight."""
    if stock_class(module) is not nn.Linear or has_hooks(module) or module.bias is not None:
        return None
    return native_weight(module.weight)


def _family_of_part(module: Any) -> Family | None:
    path = stock_class(module).__module__
    return FAMILIES.get(path.removeprefix("transformers.models.").partition(".")[0])


def _is_familys(module: Any, suffix: str) -> bool:
    family = _family_of_part(module)
    return family is not None and stock_class(module).__name__ == family.class_name(suffix)


def is_grouped_linear(module: Any) -> bool:
    """Whether it is DeepSeek V4's, which has a matrix of its own for each group of heads."""
    return _is_familys(module, "GroupedLinear")


def limit_of(module: Any) -> float | None:
    """Return the clamp on the gate and the up of a family's MLP or experts, if it has one."""
    family = _family_of_part(module)
    return getattr(module, family.limit, None) if family and family.limit else None


def _clamps_as_we_do(module: Any) -> bool:
    family = _family_of_part(module)
    return family is None or not family.clamps_after_activation or limit_of(module) is None


def is_bare_norm(module: Any) -> bool:
    return _is_familys(module, "RMSNorm") and not has_hooks(module) and _is_in_memory(module.weight)


def _is_silu(module: Any) -> bool:
    return type(module).__name__ in ("SiLU", "SiLUActivation") and not has_hooks(module)


def is_gated_mlp(module: Any) -> bool:
    return _is_familys(module, "MLP") and _is_silu(module.act_fn) and _clamps_as_we_do(module)


def are_plain_experts(module: Any) -> bool:
    """Whether it is one of transformers' modules of experts, and computes what `moe` does."""
    flags = "has_gate", "is_concatenated", "has_bias", "is_transposed"
    return (
        [vars(module).get(flag) for flag in flags] == [True, True, False, False]
        and not getattr(module, "has_post_expert_norm", False)
        and _gates_by_silu(module)
    )


def _gates_by_silu(experts: Any) -> bool:
    family, activation = _family_of_part(experts), getattr(experts, "act_fn", None)
    if (
        family
        and family.limit
        and hasattr(experts, family.limit)
        and _is_familys(experts, "Experts")
    ):
        return _clamps_as_we_do(experts) and (activation is None or _is_silu(activation))
    is_default = getattr(experts._apply_gate, "__name__", None) == "_default_apply_gate"
    return is_default and _is_silu(activation)


def mlp_weights(mlp: Any) -> Any:
    """Return an MLP's keywords for `gated_mlp`, if its gate and up were packed as one, or None."""
    if not is_gated_mlp(mlp):
        return None
    parts = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    if any(bare_weight(part) is None for part in parts):
        return None
    gate, up = mlp.gate_proj.weight, mlp.up_proj.weight
    if not (isinstance(gate, PackedTensor) and isinstance(up, PackedTensor)):
        return None
    if gate.whole is not up.whole or not (gate.rows and up.rows and gate.rows < up.rows):
        return None
    clamp = {} if (limit := limit_of(mlp)) is None else {"limit": limit}
    return {"gate_up": gate.whole, "down": bare_weight(mlp.down_proj)} | clamp


def _can_read(x: Any, *weights: Any) -> bool:
    """Whether our kernels may stand in for torch's on these float tensors."""
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    needs_graph = torch.is_grad_enabled() and any(each.requires_grad for each in (x, *weights))
    return (
        not needs_graph
        and type(x) is torch.Tensor
        and x.is_cpu
        and x.layout == torch.strided
        and not torch._C._are_functorch_transforms_active()
        and all(_is_in_memory(each) and each.dtype == x.dtype for each in weights)
    )


class Mixin(nn.Module):
    stock: ClassVar[Any]
    mixin: ClassVar[Any]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.stock, self.mixin), vars(self)


class FastLinear(Mixin):
    def forward(self, input: torch.Tensor) -> Any:
        weight, bias = self.weight, self.bias
        if isinstance(weight, PackedTensor):
            linear = uncompiled(weight.linear) if torch.compiler.is_compiling() else weight.linear
            return linear(input, bias)
        tensors = (weight,) if bias is None else (weight, bias)
        if _can_read(input, *tensors) and input.ndim > 0 and is_ours_faster(input):
            return lo.linear(input, weight, bias)
        return super().forward(input)


class FastGroupedLinear(Mixin):
    def forward(self, x: torch.Tensor) -> Any:
        is_packed = isinstance(self.weight, PackedTensor)
        if not (is_packed or (_can_read(x, self.weight) and is_ours_faster(x[..., 0, :]))):
            return super().forward(x)
        return self._product(x)

    @uncompiled
    def _product(self, x: torch.Tensor) -> torch.Tensor:
        return lo.head_linear(x, native_weight(self.weight))


class FastExperts(Mixin):
    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> Any:
        weights = self.gate_up_proj, self.down_proj
        is_packed = all(isinstance(each, PackedTensor) for each in weights)
        if not (_gates_by_silu(self) and (is_packed or _can_read(hidden_states, *weights))):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        return self._moe(hidden_states, top_k_index, top_k_weights)

    @uncompiled
    def _moe(self, x: torch.Tensor, ids: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        gate_up, down = native_weight(self.gate_up_proj), native_weight(self.down_proj)
        # transformers skips the id after the last.
        ids = ids.masked_fill(ids == down.shape[0], -1)
        return lo.moe(x, gate_up, down, ids, factors, limit=limit_of(self))


class FastMlp(Mixin):
    def forward(self, x: torch.Tensor) -> Any:
        weights = None if torch.compiler.is_compiling() else mlp_weights(self)
        return super().forward(x) if weights is None else lo.gated_mlp(x, **weights)


class FastNorm(Mixin):
    def forward(self, hidden_states: torch.Tensor) -> Any:
        if _can_read(hidden_states, self.weight):
            return lo.rms_norm(hidden_states, self.weight, epsilon=self.variance_epsilon)
        return super().forward(hidden_states)


@functools.cache
def _mixed(stock: type, mixin: type) -> Any:
    members = {"stock": stock, "mixin": mixin, "__module__": __name__}
    return type(stock.__name__, (mixin, stock), members)


def _blank(stock: type, mixin: type) -> Any:
    return object.__new__(_mixed(stock, mixin))


def _mixin_for(module: Any) -> type | None:
    if type(module) is nn.Linear:
        return FastLinear
    if is_grouped_linear(module):
        return FastGroupedLinear
    if are_plain_experts(module):
        return FastExperts
    if is_gated_mlp(module):
        return FastMlp
    return FastNorm if _is_familys(module, "RMSNorm") else None


def mix_in(model: nn.Module) -> None:
    """An fp32 model is left to torch, unless it is packed or is DeepSeek V4.

    The time of V4's attention is nearly all in projections, which it calls as modules.
    """
    has_halves = any(
        isinstance(p, PackedTensor) or p.dtype in HALF_TYPES for p in model.parameters()
    )
    if not (has_halves or any(map(is_grouped_linear, model.modules()))):
        return
    for module in model.modules():
        if not isinstance(module, Mixin) and (mixin := _mixin_for(module)):
            module.__class__ = _mixed(stock_class(module), mixin)


def mix_out(model: nn.Module) -> None:
    for module in model.modules():
        is_packed = any(isinstance(each, PackedTensor) for each in module.parameters())
        if isinstance(module, Mixin) and not is_packed:
            module.__class__ = module.stock
