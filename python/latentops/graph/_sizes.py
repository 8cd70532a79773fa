"""Sizes that follow the call.

torch.export gives a symbol to each size that may vary, and records a guard for each decision that
depended on one. From then on a size is an int, or a SymPy expression in those symbols. `==`
compares two expressions' forms and adds no guard, so a rewrite that relies on it holds at any size.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.fx.node import map_aggregate
from torch.utils._sympy.printers import PythonPrinter

Size: TypeAlias = Any  # an int, or an expression
Values = tuple[int, ...]  # of the symbols, in one call

aten = torch.ops.aten


def size_of(value: Any) -> Size:
    """Return a size of a traced tensor, or the result of arithmetic on sizes, in its usual form."""
    value = value.node.expr if isinstance(value, torch.SymInt) else value
    return int(value) if isinstance(value, sympy.Integer) else value


def symbols_in(value: Any) -> set[Any]:
    """Return those of a size, or of the sizes in nested lists and dicts."""
    leaves: list[Any] = []
    map_aggregate(value, leaves.append)
    sizes = (each for each in map(size_of, leaves) if isinstance(each, sympy.Expr))
    return {symbol for size in sizes for symbol in size.free_symbols}


def varies(value: Any) -> bool:
    return bool(symbols_in(value))


def follows_the_call(value: Any) -> bool:
    """Whether it is a symbolic number that the arguments' sizes decide, and not their data."""
    return isinstance(value, (torch.SymInt, torch.SymBool)) and value.node.has_hint()


def measures_of(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """Return all that a plan may assume of some tensors' layouts."""
    return [number for each in tensors for number in (*each.shape, *each.stride())]


class Symbols:
    """Those of one trace. `traced` are its inputs, and `examples` the tensors that it was given."""

    def __init__(
        self, graph: Graph, traced: Sequence[torch.Tensor], examples: Sequence[torch.Tensor]
    ) -> None:
        measures = measures_of(traced)
        symbolic = [each for each in measures if isinstance(each, torch.SymInt)]
        self._environment = symbolic[0].node.shape_env if symbolic else None
        self._measures = list(map(size_of, measures))
        # The stride of an axis of one element leads nowhere, and varies with a tensor's history.
        self._matters = [
            matters
            for each in examples
            for matters in (*[True] * each.ndim, *(size != 1 for size in each.shape))
        ]
        # Each symbol takes its value from one of a call's measures: one that matters, if it can.
        self._positions: dict[Any, int] = {}
        for at, measure in enumerate(self._measures):
            if isinstance(measure, sympy.Symbol) and (
                self._matters[at] or measure not in self._positions
            ):
                self._positions[measure] = at
        self._example = self._values_in(measures_of(examples))
        self._expected = self.compile(self._measures)
        self._conditions = [*self._inline(graph), *self._guards_of_trace()]
        self._guards = self.compile(self._conditions)

    def _guards_of_trace(self) -> list[Any]:
        if (environment := self._environment) is None:
            return []
        guards = [environment.replace(guard.expr) for guard in environment.guards]
        for symbol in self._positions:  # torch assumes, among other things, that none is 0 or 1.
            bounds = environment.var_to_range[symbol]
            guards.append(sympy.Ge(symbol, bounds.lower, evaluate=False))
            guards += [symbol <= bounds.upper] if isinstance(bounds.upper, sympy.Integer) else []
        return list(dict.fromkeys(guards))

    def _inline(self, graph: Graph) -> list[Any]:
        """Write each size as an expression where it is used, so that it reads no tensor.

        The graph's checks of sizes are taken out and returned, to be guards.
        """
        checks = []
        for node in graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
            condition: Any = getattr(node.args[0], "meta", {}).get("val")
            if follows_the_call(condition):
                checks.append(condition.node.expr)
                graph.erase_node(node)

        def inlined(node: Node) -> Any:
            value = node.meta.get("val")
            is_size = isinstance(value, torch.SymInt) and follows_the_call(value)
            return size_of(value) if is_size else node

        for node in graph.nodes if self._environment else ():
            if node.op == "call_function":
                node.args, node.kwargs = torch.fx.node.map_arg((node.args, node.kwargs), inlined)
        return checks

    def assume_equal(self, first: Sequence[Size], second: Sequence[Size]) -> bool:
        """Whether two shapes are equal in the example. If so, a guard keeps them equal."""
        if list(map(self.evaluate, first)) != list(map(self.evaluate, second)):
            return False
        new = [sympy.Eq(a, b) for a, b in zip(first, second, strict=True) if a != b]
        if new := [each for each in new if each not in self._conditions]:
            self._conditions += new
            self._guards = self.compile(self._conditions)
        return True

    def _values_in(self, measures: Sequence[int]) -> Values:
        return tuple(measures[at] for at in self._positions.values())

    def match(self, measures: Sequence[int]) -> Values | None:
        """Return the symbols' values, if the trace holds for tensors with these measures."""
        values = self._values_in(measures)
        try:
            holds, expected = all(self._guards(*values)), self._expected(*values)
        except ArithmeticError:  # A guard that fails may be what keeps a divisor from 0.
            return None
        pairs = zip(measures, expected, self._matters, strict=True)
        return values if holds and all(a == b for a, b, matters in pairs if matters) else None

    def compile(self, expressions: Sequence[Any]) -> Callable[..., Any]:
        """Return a function from the symbols' values to those of a list, which may hold lists."""
        printer = PythonPrinter()

        def source(value: Any) -> str:
            if isinstance(value, (list, tuple)):
                return f"[{', '.join(map(source, value))}]"
            if not isinstance(value, sympy.Basic):
                return str(value)
            if unknown := value.free_symbols - self._positions.keys():
                raise NotImplementedError(f"no argument's size gives {unknown.pop()}")
            return str(printer.doprint(value))

        parameters = ", ".join(map(str, self._positions))
        function: Callable[..., Any] = eval(
            f"lambda {parameters}: {source(expressions)}", dict(SYMPY_INTERP)
        )
        return function

    def evaluate(self, size: Size, values: Values | None = None) -> int:
        """Return its value in a call, by default in the example."""
        if isinstance(size, int):
            return size
        pairs = zip(self._positions, self._example if values is None else values, strict=True)
        return int(size.xreplace({symbol: sympy.Integer(value) for symbol, value in pairs}))

    def for_torch(self, value: Any) -> Any:
        """Return an expression as a SymInt, and anything else as it is."""
        if not isinstance(value, sympy.Expr) or self._environment is None:
            return value
        return self._environment.create_symintnode(value, hint=self.evaluate(value))
