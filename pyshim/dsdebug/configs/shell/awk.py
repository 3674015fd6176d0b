"""awk as a calculator: `BEGIN { print 2e6 / 3 }`, or the same with `printf`."""

import ast
import math
import operator
import re
from collections.abc import Callable
from getopt import gnu_getopt

from dsdebug.configs.shell.printf import printf

_MAX_PROGRAM = 400
_LARGEST_EXACT = 2**31 - 1  # awks differ in how `print` and `%d` write a whole number past this

_PROGRAM = re.compile(r'BEGIN ?\{ ?print(?:f ?(\(?) ?"([^"]*)" ?,|(?=[ (]))([^;{}"]+)(?:; ?)?\}')
_FORMAT = re.compile(r"%(?:\.[0-9])?([defg])(?:\\n)?")
_NUMBER = re.compile(r"(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_OPERATORS: dict[type[ast.operator], Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: math.fmod,
    ast.Pow: math.pow,
}


def calculation(arguments: list[str]) -> str | None:
    """What awk writes, or None if the program is anything more than one sum."""
    options, operands = gnu_getopt(arguments, "F:v:")
    if len(operands) != 1 or len(operands[0]) > _MAX_PROGRAM:
        return None
    program = _PROGRAM.fullmatch(re.sub(r"[ \t]+", " ", operands[0].strip()))
    if not program:
        return None
    bracket, template, expression = program.groups()
    names = dict(value.partition("=")[::2] for flag, value in options if flag == "-v")
    value = _evaluate(f"{bracket or ''}{expression}".strip(), names)
    if value is None:
        return None
    template = ("%d\\n" if value.is_integer() else "%.6g\\n") if template is None else template
    conversion = _FORMAT.fullmatch(template)
    if not conversion:
        return None
    if conversion[1] == "d":
        return printf([template, str(int(value))]) if abs(value) <= _LARGEST_EXACT else None
    return printf([template, repr(value)])


def _evaluate(expression: str, names: dict[str, str]) -> float | None:
    # Python reads the rest as awk does. `--` is awk's decrement, and not every awk has `**`.
    if not re.fullmatch(r"[-+*/%^(). \w]+", expression, re.ASCII) or re.search(r"--|\+\+|\*\*", expression):
        return None
    source = expression.replace("^", "**")

    def value(node: ast.expr) -> float:
        match node:
            case ast.BinOp(left, symbol, right) if type(symbol) in _OPERATORS:
                return _OPERATORS[type(symbol)](value(left), value(right))
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.Call(ast.Name("int"), [operand]):
                return float(int(value(operand)))
        text = source[node.col_offset : node.end_col_offset]
        text = names.get(text, text)
        if not _NUMBER.fullmatch(text.removeprefix("-")):
            raise ValueError(text)
        return float(text)

    try:
        result = value(ast.parse(source, mode="eval").body)
    except (SyntaxError, ValueError, ArithmeticError):
        return None
    is_negative_zero = result == 0 and math.copysign(1, result) < 0
    return result if math.isfinite(result) and not is_negative_zero else None
