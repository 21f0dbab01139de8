"""The variables that a pasted script or cell sets. The environment is never read, since it may hold secrets."""

from __future__ import annotations

import ast
import operator
import posixpath
import re
import warnings
from collections.abc import Callable

_LONGEST = 10_000
_ARITHMETIC: dict[type[ast.operator], Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
_USE = re.compile(
    r"\$\{(?P<braced>\w+)(?::?[-=](?P<fallback>[^{}]*+))?\}|\$(?i:env:)?(?P<plain>\w+)|%(?P<batch>[A-Za-z_]\w*+)%"
    r"|\$?\{(?P<python>[^{}\n]{1,200}+)\}|(?P<computed>\$\(|`|%~|\$[@*])"
)


class Unknown(str):
    """A value that depends on something that the text does not say. It holds what that is."""


class Variables(dict[str, str | float]):
    def __init__(self) -> None:
        super().__init__(HOME="~", PWD=".")

    def expand(self, text: str, in_notebook: bool) -> str:
        """In a notebook's `!` line, braces hold Python too."""
        pieces, start, length = [], 0, 0
        for use in _USE.finditer(text):
            value = self._value(use, in_notebook)
            if isinstance(value, Unknown):
                return value
            pieces += [text[start : use.start()], str(value)]
            start, length = use.end(), length + len(pieces[-1])
            if length > _LONGEST:
                return Unknown("a value that is too long")
        return "".join(pieces) + text[start:]

    def of_python(self, source: str) -> str | float:
        """Literals, names, f-strings, sums, products and joined paths."""
        try:
            with warnings.catch_warnings(action="ignore"):  # of a Windows path's backslashes
                return self._computed(ast.parse(source.strip()[:_LONGEST], mode="eval").body)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, ArithmeticError):
            return Unknown("Python code")

    def _value(self, use: re.Match[str], in_notebook: bool) -> str | float:
        if use["computed"]:
            return Unknown("what a command prints")
        if use["python"]:
            return self.of_python(use["python"]) if in_notebook or use["python"] in self else use[0]
        name = use["braced"] or use["plain"] or use["batch"]
        value = self.get(name, Unknown(f"${name}"))
        return use["fallback"].strip("'\"") if use["fallback"] is not None and isinstance(value, Unknown) else value

    def _computed(self, node: ast.expr) -> str | float:
        match node:
            case ast.Constant(str() | int() | float() as value):
                return value
            case ast.Name(name):
                return self.get(name, Unknown(f"${name}"))
            case ast.FormattedValue(inner, format_spec=None) | ast.Call(ast.Name("str" | "Path"), [inner]):
                return self._computed(inner)
            case ast.JoinedStr(parts) | ast.Call(ast.Attribute(ast.Attribute(attr="path"), "join"), parts):
                values = list(map(self._computed, parts))
                texts = list(map(str, values))
                return _unless_unknown(
                    values, "".join(texts) if isinstance(node, ast.JoinedStr) else posixpath.join(*texts)
                )
            case ast.BinOp(left, operation, right) if type(operation) in _ARITHMETIC:
                return _combined(self._computed(left), type(operation), self._computed(right))
        return Unknown("Python code")


def _combined(first: str | float, operation: type[ast.operator], second: str | float) -> str | float:
    if not (isinstance(first, str) or isinstance(second, str)):
        number: float = _ARITHMETIC[operation](first, second)
        return number if abs(number) < 1e18 else Unknown("a number that is too large")
    if operation not in (ast.Add, ast.Div):
        return Unknown("Python code")
    return _unless_unknown([first, second], f"{first}/{second}" if operation is ast.Div else f"{first}{second}")


def _unless_unknown(parts: list[str | float], whole: str) -> str:
    unknown = next((part for part in parts if isinstance(part, Unknown)), None)
    return unknown or (whole if len(whole) <= _LONGEST else Unknown("a value that is too long"))
