"""Tools that work out numbers: `expr`, `seq`, `bc` and `python -c "print(...)"`."""

import ast
import math
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from dsdebug.configs.shell.arithmetic import calculate
from dsdebug.configs.shell.invocation import Invocation, NotKnownError, Result, require
from dsdebug.configs.shell.limits import MAX_WORDS, check_text

MAX_SUM = 400  # characters
_MAX_DIGITS = 60  # bc breaks a longer line

_INTEGER = re.compile(r"-?[0-9]{1,18}")
OPERATORS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
}  # fmt: skip
_COMPARISONS: dict[type[ast.AST], Callable[[Fraction, Fraction], bool]] = {
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {"float": float, "int": int, "max": max, "min": min}


def expr(call: Invocation) -> Result:
    symbols = ("+", "-", "*", "/", "%", "(", ")", "<", "<=", ">", ">=", "=", "!=")
    require(call.arguments and all(word in symbols or _INTEGER.fullmatch(word) for word in call.arguments))
    words = ["==" if w == "=" else w if w in symbols else f"({int(w)})" for w in call.arguments]
    number = calculate(call.context, " ".join(words))
    return Result(f"{number}\n", int(number == 0))


def seq(call: Invocation) -> str:
    arguments, separator = call.arguments, "\n"
    if arguments and arguments[0].startswith("-s"):
        count = 2 if arguments[0] == "-s" else 1
        separator, arguments = "".join(arguments[:count])[2:], arguments[count:]
    require(len(arguments) in (1, 2, 3) and all(map(_INTEGER.fullmatch, arguments)))
    *start, last = map(int, arguments)
    first, step = [*start, 1, 1][:2]
    require(step and (last - first) // step <= MAX_WORDS)  # as when it lists all ports to pick one
    numbers = range(first, last + (1 if step > 0 else -1), step)
    check_text(len(numbers) * len(separator))
    return separator.join(map(str, numbers)) + "\n" * bool(numbers)


def evaluated(source: str, value: Callable[[ast.expr], Any]) -> Any:
    """Reads a sum with Python's grammar, and gives its tree to `value`."""
    require(len(source) <= MAX_SUM and re.fullmatch(r"[-+*/%(),.<>=! \w]+", source, re.ASCII))
    require(not re.search(r"[0-9.](?![eE][-+]?[0-9])[A-Za-z_]", source))  # Python warns of some of these
    try:
        return value(ast.parse(source, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, ArithmeticError):
        raise NotKnownError from None


def python(call: Invocation) -> str:
    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, symbol, right) if type(symbol) in OPERATORS:
                first, second = value(left), value(right)
                require(not isinstance(symbol, ast.Pow) or (abs(first) < 1e30 and abs(second) <= 64))
                return OPERATORS[type(symbol)](first, second)
            case ast.Call(ast.Name(name), operands, []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(value, operands))
        raise NotKnownError

    require(len(call.arguments) == 2 and call.arguments[0] == "-c" and call.arguments[1].startswith("print("))
    source = call.arguments[1].removeprefix("print").strip()

    def printed(node: ast.expr) -> str:
        require(node.col_offset > 0)  # `print(1) + 2` is no sum
        return f"{value(node)}\n"

    return str(evaluated(source, printed))


def bc(call: Invocation) -> str:
    require(call.arguments in ([], ["-l"]))
    program = re.fullmatch(r"(?:scale *= *([0-9]{1,2}) *[;\n] *)?([-+*/%^(). 0-9<>=!]+)", call.text().strip())
    # bc negates before it raises to a power, and reads `--` as a decrement.
    if not program or re.search(r"\*\*|//|--|-[^^]*\^", program[2]):
        raise NotKnownError
    source, scale = program[2].strip().replace("^", "**"), int(program[1] or 20 * len(call.arguments))

    def value(node: ast.expr) -> tuple[Fraction, int]:
        """A number, and how many digits it has after the point."""
        match node:
            case ast.Constant():
                written = source[node.col_offset : node.end_col_offset]
                return Fraction(written), len(written.partition(".")[2])
            case ast.UnaryOp(ast.USub(), operand):
                number, digits = value(operand)
                return -number, digits
            case ast.BinOp(left, symbol, right):
                return _bc_operation(type(symbol), value(left), value(right), scale)
            case ast.Compare(left, [test], [right]):
                return Fraction(_COMPARISONS[type(test)](value(left)[0], value(right)[0])), 0
        raise NotKnownError

    number, digits = evaluated(source, value)
    text = str(int(abs(number) * 10**digits)).zfill(digits)
    require(len(text) <= _MAX_DIGITS)
    text = f"{text[:-digits]}.{text[-digits:]}" if digits and number else text if number else "0"
    return f"{'-' * (number < 0)}{text}\n"


def _bc_operation(
    symbol: type[ast.AST], left: tuple[Fraction, int], right: tuple[Fraction, int], scale: int
) -> tuple[Fraction, int]:
    (first, first_digits), (second, second_digits) = left, right
    digits = max(first_digits, second_digits)
    require(symbol in OPERATORS and max(abs(first), abs(second)) < 10**_MAX_DIGITS)
    if symbol is ast.Mod:
        require(not scale and not digits)
        return first - second * math.trunc(first / second), 0
    if symbol is ast.Pow:
        require(not digits and 0 <= second <= 64)
    elif symbol is ast.Mult:
        digits = min(first_digits + second_digits, max(scale, digits))
    elif symbol is ast.Div:
        digits = scale
    return Fraction(math.trunc(OPERATORS[symbol](first, second) * 10**digits), 10**digits), digits
