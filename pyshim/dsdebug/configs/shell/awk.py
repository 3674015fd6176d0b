"""awk programs that print one thing: `BEGIN { print 2e6 / 3 }`, `NR == 1 { print $(NF - 1) }`."""

import ast
import math
import re
from collections.abc import Mapping, Sequence
from getopt import gnu_getopt

from dsdebug.configs.shell.calculators import MAX_SUM, OPERATORS, evaluated
from dsdebug.configs.shell.invocation import Invocation, NotKnownError, require
from dsdebug.configs.shell.printf import printf

_LARGEST_EXACT = 2**31 - 1  # awks differ in how `print` and `%d` write a whole number past this

_PROGRAM = re.compile(
    r"(BEGIN|END|NR ?== ?[0-9]{1,9}|) ?"
    r'\{ ?print(?:f ?(\(?) ?"([^"]*)" ?,|(?=[ ($]))([^;{}"]+)(?:; ?)?\}'
)
_FORMAT = re.compile(r"%(?:\.[0-9])?([defg])(?:\\n)?")
_NUMBER = re.compile(r"(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_OPERATORS = {**OPERATORS, ast.Mod: math.fmod, ast.Pow: math.pow}
_STEPS_PER_LINE = 2
_MAX_LINES = 500


def awk(call: Invocation) -> str:
    options, operands = gnu_getopt(call.arguments, "F:v:")
    require(operands and len(operands[0]) <= MAX_SUM)
    if not (program := _PROGRAM.fullmatch(re.sub(r"[ \t]+", " ", operands[0].strip()))):
        raise NotKnownError
    when, bracket, template, expression = program.groups()
    source = _as_python(f"{bracket or ''}{expression}".strip())
    names = dict(value.partition("=")[::2] for flag, value in options if flag == "-v")
    separator = dict(options).get("-F", " ")
    require(len(separator) == 1 and names.keys().isdisjoint(("FS", "RS", "ORS", "OFMT")))
    if when == "BEGIN":
        return _printed(_value(source, names, []), template)
    rows = list(enumerate(call.lines(operands[1:]), 1))
    if when:
        rows = rows[-1:] if when == "END" else [row for row in rows if row[0] == int(when.split("==")[1])]
    require(len(rows) <= _MAX_LINES and (rows or when != "END"))
    call.context.budget.spend(len(rows) * _STEPS_PER_LINE)
    pieces = []
    for number, line in rows:
        fields = re.findall(r"[^ \t]+", line) if separator == " " else line.split(separator) if line else []
        counts = {"NR": str(number), "NF": str(len(fields))}
        pieces.append(_printed(_value(source, {**names, **counts}, [line, *fields]), template))
    return "".join(pieces)


def _as_python(expression: str) -> str:
    # Python reads the rest as awk does. `--` is awk's decrement, and not every awk has `**`.
    require(not re.search(r"--|\+\+|\*\*|//|field", expression))
    return re.sub(r"\$(\w+)", r"$(\1)", expression).replace("$", "field").replace("^", "**")


def _printed(value: str | float, template: str | None) -> str:
    if template is None and isinstance(value, str):
        return value + "\n"
    number = _number(value)
    is_negative_zero = number == 0 and math.copysign(1, number) < 0
    template = ("%d\\n" if number.is_integer() else "%.6g\\n") if template is None else template
    conversion = _FORMAT.fullmatch(template)
    if not conversion or is_negative_zero or not math.isfinite(number):
        raise NotKnownError
    require(conversion[1] != "d" or abs(number) <= _LARGEST_EXACT)
    return printf([template, str(int(number)) if conversion[1] == "d" else repr(number)])


def _number(value: str | float) -> float:
    require(not isinstance(value, str) or _NUMBER.fullmatch(value.removeprefix("-")))
    return float(value)


def _value(source: str, names: Mapping[str, str], fields: Sequence[str]) -> str | float:
    def value(node: ast.expr) -> str | float:
        match node:
            case ast.BinOp(left, symbol, right) if type(symbol) in _OPERATORS:
                return float(_OPERATORS[type(symbol)](_number(value(left)), _number(value(right))))
            case ast.UnaryOp(ast.USub(), operand):
                return -_number(value(operand))
            case ast.Call(ast.Name("int"), [operand], []):
                return float(int(_number(value(operand))))
            case ast.Call(ast.Name("field"), [operand], []) if fields:
                position = int(_number(value(operand)))
                require(position >= 0)
                return "".join(fields[position : position + 1])
            case ast.Call(ast.Name("tolower" | "toupper" as name), [operand], []):
                if isinstance(text := value(operand), str) and text.isascii():
                    return text.lower() if name == "tolower" else text.upper()
            case ast.Name(name) if name in names and "\\" not in names[name]:
                return names[name]
        return _number(source[node.col_offset : node.end_col_offset])

    result: str | float = evaluated(source, value)
    return result
