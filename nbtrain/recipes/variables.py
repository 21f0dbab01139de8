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
_SUBSTITUTION = re.compile(
    r"\$\{(?P<braced>\w+)(?::?[-=](?P<fallback>[^{}]*+))?\}"  # ${OUT} or ${OUT:-out}
    r"|\$(?i:env:)?(?P<plain>\w+)"  # $OUT, or PowerShell's $Env:OUT
    r"|%(?P<batch>[A-Za-z_]\w*+)%"  # a batch file's %OUT%
    r"|\$?\{(?P<python>[^{}\n]{1,200}+)\}"  # a notebook's {photos * 100}
    r"|(?P<computed>\$\(|`|%~|\$[@*])"  # a command's output or a script's arguments, such as $(date) or $@
)


class Unknown(str):
    """A value that the text does not determine. The string says what it depends on, such as "$PROMPT"."""


class Variables(dict[str, str | float]):
    """The variables that have been set so far, by name. `PWD` follows the text's `cd` commands."""

    def __init__(self) -> None:
        super().__init__(HOME="~", PWD=".")

    def expand(self, text: str, in_notebook: bool) -> str:
        """Return `text` with its variables filled in, or an `Unknown`. In a notebook's `!` line, braces hold Python."""
        pieces = []
        start = 0
        length = 0
        for use in _SUBSTITUTION.finditer(text):
            value = self._value(use, in_notebook)
            if isinstance(value, Unknown):
                return value
            length += len(str(value))
            if length > _LONGEST:
                return Unknown("a value that is too long")
            pieces += [text[start : use.start()], str(value)]
            start = use.end()
        return "".join(pieces) + text[start:]

    def of_python(self, source: str) -> str | float:
        """Work out a Python expression without running it, or return an `Unknown`.

        This understands literals, names, f-strings, simple arithmetic and joined paths.
        """
        try:
            with warnings.catch_warnings(action="ignore"):  # Python warns about a Windows path's backslashes
                return self._computed(ast.parse(source.strip()[:_LONGEST], mode="eval").body)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, ArithmeticError):
            return Unknown("Python code")

    def _value(self, use: re.Match[str], in_notebook: bool) -> str | float:
        if use["computed"]:
            return Unknown("what a command prints")
        if use["python"]:
            if in_notebook or use["python"] in self:
                return self.of_python(use["python"])
            return use[0]  # plain braces, as in the caption "{a|b}"
        name = use["braced"] or use["plain"] or use["batch"]
        value = self.get(name, Unknown(f"${name}"))
        if isinstance(value, Unknown) and use["fallback"] is not None:
            return use["fallback"].strip("'\"")
        return value

    def _computed(self, node: ast.expr) -> str | float:
        match node:
            case ast.Constant(str() | int() | float() as value):
                return value
            case ast.Name(name):
                return self.get(name, Unknown(f"${name}"))
            case ast.FormattedValue(inner, format_spec=None) | ast.Call(ast.Name("str" | "Path"), [inner]):
                return self._computed(inner)
            case ast.JoinedStr(parts):
                values = [self._computed(part) for part in parts]
                return _unless_unknown(values, "".join(map(str, values)))
            case ast.Call(ast.Attribute(ast.Attribute(attr="path"), "join"), parts):
                values = [self._computed(part) for part in parts]
                return _unless_unknown(values, posixpath.join(*map(str, values)))
            case ast.BinOp(left, operation, right) if type(operation) in _ARITHMETIC:
                return _combined(self._computed(left), type(operation), self._computed(right))
        return Unknown("Python code")


def _combined(first: str | float, operation: type[ast.operator], second: str | float) -> str | float:
    """Apply an operator to two numbers. With text, + joins the two, and / joins them as a path."""
    if not (isinstance(first, str) or isinstance(second, str)):
        number: float = _ARITHMETIC[operation](first, second)
        if abs(number) < 1e18:
            return number
        return Unknown("a number that is too large")
    if operation is ast.Add:
        return _unless_unknown([first, second], f"{first}{second}")
    if operation is ast.Div:
        return _unless_unknown([first, second], f"{first}/{second}")
    return Unknown("Python code")


def _unless_unknown(parts: list[str | float], whole: str) -> str:
    """Return `whole`, unless one of the `parts` that it was made of is unknown or it is too long."""
    for part in parts:
        if isinstance(part, Unknown):
            return part
    if len(whole) > _LONGEST:
        return Unknown("a value that is too long")
    return whole
