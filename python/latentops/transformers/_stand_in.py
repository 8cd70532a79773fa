"""What the modules that stand in for a family's attention have in common."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import torch
from torch import nn

from latentops.transformers._families import Family
from latentops.transformers._modules import uncompiled
from latentops.transformers._step import Angles, Call


class _NoBackward(torch.autograd.Function):
    """Computes without a graph, so that only backward() fails where gradients are on."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], torch.Tensor], *sources: torch.Tensor) -> Any:
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError("[patch] a patched model has no backward pass; call unpatch(model)")


def angles_of(embeddings: Any, batch: int) -> Angles:
    if isinstance(embeddings, torch.Tensor):  # DeepSeek V2 has a complex number for each pair.
        embeddings = torch.view_as_real(embeddings).repeat_interleave(2, dim=-2).unbind(-1)
    cos, sin = (x.float().expand(batch, -1, -1).flatten(0, 1)[:, None] for x in embeddings)
    return cos, sin


class StandIn(nn.Module):
    """Mixed into a family's attention class, whose attributes and submodules it uses."""

    family: ClassVar[Family]
    stock: ClassVar[Any]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def plan(self, call: Call) -> Any:
        """Return the step that all the layers of this one's type take."""
        raise NotImplementedError

    def compute(self, hidden: torch.Tensor, embeddings: Any, positions: Any, step: Any) -> Any:
        raise NotImplementedError

    @uncompiled
    def forward(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: Any = None,
        *args: Any,
        latentops_steps: dict[int, Any] | None = None,
        position_ids: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[torch.Tensor | None, ...]:
        if latentops_steps is None:
            raise TypeError("[patch] expected a call of the model, got one of a layer alone")
        step = latentops_steps[self.layer_idx]
        compute = functools.partial(
            self.compute, hidden_states, position_embeddings, position_ids, step
        )
        if torch.is_grad_enabled():
            out = _NoBackward.apply(compute, hidden_states, *self.parameters())
        else:
            out = compute()
        return (out, None, None) if self.family.shares_selection else (out, None)
