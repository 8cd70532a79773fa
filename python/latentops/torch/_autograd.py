"""Gradients: from an operator's backward kernels, or from a formula in torch."""

import marshal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.function import _SingleLevelFunction

from latentops import _dispatch
from latentops._schema import Schema, pack, unpack
from latentops.torch import _cache_key, _eager


@dataclass(frozen=True)
class _Rule:
    saved: frozenset[int]  # positions among the arguments
    # Takes the arguments, their gradients and which inputs want one. Gives one for each input.
    gradients: Callable[[Sequence[Any], Sequence[Any], Sequence[bool]], Sequence[Any]]


_RULES: dict[str, _Rule] = {}


def learn(schema: Schema) -> None:
    """Take an operator's gradient from its schema, if that has one."""
    if schema.name == "sigmoid_backward":
        _use_formula(schema, _second_derivative_of_sigmoid)
    if (backward := schema.backward) is None:
        return
    run = _dispatch.operator(backward.name)
    differentiated = {output.source for output in backward.outputs}

    def gradients(values: Sequence[Any], grads: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        for i, argument in enumerate(schema.inputs):
            if wanted[i] and i not in differentiated:
                expected = "a tensor that needs no gradient, as the backward pass gives it none"
                raise RuntimeError(schema.error(argument.name, expected, "one that requires grad"))
        return backward.gradients(run, values, grads, wanted)

    saved = (each.source for each in backward.inputs if each.is_tensor and not each.is_gradient)
    _RULES[schema.name] = _Rule(frozenset(saved), gradients)
    _eager.differentiable.add(schema.name)


def define_backward(op: str, formula: Callable[..., Any]) -> None:
    """Give an operator a gradient that is written in torch, in place of any that it has.

    `formula` takes each output's gradient and then the operator's arguments, all by position. It
    returns a gradient for each tensor argument, where None stands for zeros.
    """
    schema = Schema(op)
    if any(argument.role == "updated" for argument in schema.inputs):
        raise ValueError(f"[define_backward] op: expected one that updates no tensor, got {op!r}")
    code = getattr(formula, "__code__", None)
    _cache_key.depend_on(op, marshal.dumps(code, 2) if code else repr(formula))
    _use_formula(schema, formula)


def _use_formula(schema: Schema, formula: Callable[..., Any]) -> None:
    tensors = [i for i, argument in enumerate(schema.inputs) if argument.is_tensor]

    def gradients(values: Sequence[Any], grads: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        count = len(wanted)
        given = schema.count_for(formula, values, before=len(grads) - count)
        results = unpack(formula(*grads[count:], *values[:given]))
        needed = sum(i < given for i in tensors)
        if len(results) not in (needed, len(tensors)):
            raise TypeError(schema.error("formula", f"{needed} gradients", len(results)))
        found = dict(zip(tensors, results, strict=False))
        return [found.get(i) if wanted[i] else None for i in range(count)]

    _RULES[schema.name] = _Rule(frozenset(tensors), gradients)
    _eager.differentiable.add(schema.name)


def _second_derivative_of_sigmoid(outer: torch.Tensor, grad: torch.Tensor, y: torch.Tensor) -> Any:
    return torch.ops.latentops.sigmoid_backward(outer, y), outer * grad * (1 - 2 * y)


def _refusal(op: str, inputs: Sequence[Any]) -> _Rule:
    """Return the rule of an operator with no backward pass, which fails only if it is used."""
    kinds = [(v.shape, v.dtype) if isinstance(v, torch.Tensor) else None for v in inputs]

    def gradients(values: Sequence[Any], grads: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        refuse = torch.ops.latentops._refuse_backward
        given = next(grad for grad in grads if grad is not None)
        pairs = zip(kinds, wanted, strict=True)
        return [
            refuse(given, kind[0], op).to(kind[1]) if kind and wants else None
            for kind, wants in pairs
        ]

    return _Rule(frozenset(), gradients)


class _Recorded(_SingleLevelFunction):
    """The dispatcher has peeled off torch.func's transforms, so this deals with one level."""

    @staticmethod
    def forward(ctx: Any, schema: Schema, run: Callable[[], Any], *inputs: Any) -> Any:
        with torch.enable_grad():  # for the levels beneath
            results = unpack(run())
        ctx.rule, ctx.unwanted = (
            _RULES.get(schema.name) or _refusal(schema.name, inputs),
            [not o.is_wanted(inputs) for o in schema.outputs],
        )
        values = [
            *inputs,
            *(None if skip else r for r, skip in zip(results, ctx.unwanted, strict=True)),
        ]
        ctx.options = [None if isinstance(value, torch.Tensor) else value for value in values]
        ctx.save_for_backward(
            *(value if i in ctx.rule.saved else None for i, value in enumerate(values))
        )
        return pack(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[Any, ...]:
        wanted = ctx.needs_input_grad[2:]
        pairs = zip(ctx.saved_tensors, ctx.options, strict=True)
        values = [option if tensor is None else tensor for tensor, option in pairs]
        given = [None if skip else grad for grad, skip in zip(grads, ctx.unwanted, strict=True)]
        return None, None, *ctx.rule.gradients(values, [None] * len(wanted) + given, wanted)


def follows(schema: Schema, read: Mapping[str, Any]) -> bool:
    """Say whether a call joins the graph through `record`. Writes in place do so otherwise."""
    if not torch.is_grad_enabled() or any(each.role == "updated" for each in schema.inputs):
        return False
    _eager.refuse_tangents(schema.name, read)
    return any(tensor is not None and tensor.requires_grad for tensor in read.values())


def record(schema: Schema, run: Callable[[], Any], inputs: Sequence[Any]) -> Any:
    with enable_single_level_autograd_function():
        return _Recorded.apply(schema, run, *inputs)  # type: ignore[attr-defined]
