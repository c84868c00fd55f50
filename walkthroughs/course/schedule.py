"""Read a stage's schedule from its source: the calls that one role makes, in order.

Nothing is compiled or run. Loops are unrolled, and branches followed, by the numbers given. A
branch that those do not decide is taken.
"""

import ast
import copy
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from course import source

_DSL = {
    "cutlass": SimpleNamespace(
        range=lambda *bounds, **_: range(*bounds), range_constexpr=range, const_expr=bool
    ),
    "Int32": int,
}


@dataclass(frozen=True)
class Call:
    name: str
    """With its dots: `shared.K.load`."""
    arguments: tuple[Any, ...]
    """Numbers where they are known, and otherwise the source's text."""

    def matches(self, *endings: str) -> bool:
        return any(f".{self.name}".endswith(f".{ending}") for ending in endings)

    @property
    def owner(self) -> str:
        """`K`, for `shared.K.load`."""
        return self.name.rpartition(".")[0].rpartition(".")[2]


def calls(function: Any, **known: Any) -> list[Call]:
    """`known` gives the names that loops, branches and tile numbers depend on.

    A call of another function of the same module stands for the calls in it.
    """
    (definition,) = ast.parse(source.code_of(function)).body
    assert isinstance(definition, ast.FunctionDef)
    found = []
    for call in _walk(definition.body, _DSL | known):
        callee = inspect.unwrap(function).__globals__.get(call.name)
        if getattr(callee, "__module__", None) == function.__module__:
            values = (known.get(argument, argument) for argument in call.arguments)
            given = zip(inspect.signature(callee).parameters, values, strict=True)
            found += calls(callee, **{name: n for name, n in given if not isinstance(n, str)})
        else:
            found.append(call)
    return found


def _walk(statements: list[ast.stmt], known: dict[str, Any]) -> Iterator[Call]:
    for statement in statements:
        match statement:
            case ast.For(target=ast.Name(id=name), iter=steps, body=body):
                for step in eval(ast.unparse(steps), dict(known)):
                    known[name] = step
                    yield from _walk(body, known)
            case ast.If(test=test, body=body, orelse=otherwise):
                yield from _walk(body if _value(test, known) else otherwise, known)
            case ast.With(body=body):
                yield from _walk(body, known)
            case ast.While():
                raise ValueError("a `while` loop has no known length")
            case _:
                yield from _calls_in(statement, known)
                if isinstance(statement, ast.Assign):
                    _remember(statement.targets[0], statement.value, known)


def _calls_in(node: ast.AST, known: dict[str, Any]) -> Iterator[Call]:
    """Arguments come before the call that takes them."""
    if isinstance(node, ast.IfExp):
        yield from _calls_in(node.body if _value(node.test, known) else node.orelse, known)
        return
    for child in ast.iter_child_nodes(node):
        yield from _calls_in(child, known)
    if isinstance(node, ast.Call):
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
        yield Call(_text(node.func, known), tuple(_value(each, known) for each in given))


def _remember(target: ast.expr, value: ast.expr, known: dict[str, Any]) -> None:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for pair in zip(target.elts, value.elts, strict=False):
            _remember(*pair, known)
    elif isinstance(target, ast.Name) and isinstance(number := _value(value, known), int):
        known[target.id] = number


def _value(node: ast.expr, known: dict[str, Any]) -> int | str:
    try:
        value = eval(ast.unparse(node), dict(known))
    except (NameError, AttributeError, SyntaxError):
        value = None
    return value if isinstance(value, int) else _text(node, known)


def _text(node: ast.expr, known: dict[str, Any]) -> str:
    """With its known indices filled in: `ready[1]` for `ready[1 - i]`."""
    node = copy.deepcopy(node)
    for part in ast.walk(node):
        if isinstance(part, ast.Subscript) and isinstance(index := _value(part.slice, known), int):
            part.slice = ast.Constant(index)
    return ast.unparse(node)
