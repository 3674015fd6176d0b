"""`test`, `[ ... ]` and `[[ ... ]]`. None stands for an answer that is not known."""

import operator
import os
import re
import warnings
from collections.abc import Callable, Sequence

from dsdebug.configs.shell import patterns
from dsdebug.configs.shell.arithmetic import BadArithmeticError, calculate
from dsdebug.configs.shell.expansion import Expander
from dsdebug.configs.shell.limits import MAX_PATTERN_TEXT, MAX_WAYS
from dsdebug.configs.shell.state import Context, Status
from dsdebug.configs.shell.syntax import Word
from dsdebug.configs.shell.unknowns import is_known

Truth = bool | None

_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    "-eq": operator.eq, "-ne": operator.ne, "-lt": operator.lt,
    "-le": operator.le, "-gt": operator.gt, "-ge": operator.ge,
}  # fmt: skip
_BINARY = frozenset({"=", "==", "!=", "<", ">", "=~", "-nt", "-ot", "-ef", *_NUMERIC})
_UNARY = re.compile(r"-[b-hknprstuvwxzGLNOS]")
_FILE_TESTS: dict[str, Callable[[str], bool]] = {
    "-e": os.path.exists,
    "-f": os.path.isfile,
    "-d": os.path.isdir,
    "-L": os.path.islink,
    "-h": os.path.islink,
    "-s": lambda path: os.path.exists(path) and os.path.getsize(path) > 0,
    "-r": lambda path: os.path.exists(path) and os.access(path, os.R_OK),
    "-w": lambda path: os.path.exists(path) and os.access(path, os.W_OK),
    "-x": lambda path: os.path.exists(path) and os.access(path, os.X_OK),
}


class _MalformedError(Exception):
    pass


def negate(truth: Truth) -> Truth:
    return None if truth is None else not truth


def as_status(truth: Truth) -> Status:
    return None if truth is None else int(not truth)


def run_test(expander: Expander, operands: Sequence[str | Word]) -> Status:
    """Strings are the arguments of `test`; words are those of `[[`, expanded only when they are reached."""
    try:
        return as_status(_Test(expander, operands).run())
    except (_MalformedError, BadArithmeticError):
        return 2 if all(isinstance(item, Word) or is_known(item) for item in operands) else None


def pattern_matches(context: Context, pattern: str, text: str, *, is_test: bool = False) -> Truth:
    pattern, text = context.as_tested(pattern), context.as_tested(text)
    if is_known(pattern + text):
        ignores_case = "nocasematch" in context.state.options and not is_test
        return patterns.matches(*(part.lower() if ignores_case else part for part in (pattern, text)))
    if pattern in ("*", text):
        return True
    return context.is_empty(pattern + text) if not pattern or not text else None


class _Test:
    def __init__(self, expander: Expander, operands: Sequence[str | Word]) -> None:
        self._expander = expander
        self._context = expander.context
        self._left: list[str | Word] = [*reversed(operands)]
        self._is_extended = any(isinstance(operand, Word) for operand in operands)

    def run(self) -> Truth:
        truth = self._either(True) if self._left else False
        if self._left:
            raise _MalformedError
        return truth

    def _peek(self, ahead: int = 1) -> str:
        item = self._left[-ahead] if len(self._left) >= ahead else ""
        return item.source if isinstance(item, Word) else item

    def _accept(self, symbol: str) -> bool:
        return self._peek() == symbol and bool(self._left.pop())

    def _either(self, live: bool) -> Truth:
        truth = self._both(live)
        while self._accept("||" if self._is_extended else "-o"):
            other = self._both(live and not truth)
            truth = True if truth or other else None if None in (truth, other) else False
        return truth

    def _both(self, live: bool) -> Truth:
        truth = self._single(live)
        while self._accept("&&" if self._is_extended else "-a"):
            other = self._single(live and truth is not False)
            truth = False if False in (truth, other) else truth and other
        return truth

    def _single(self, live: bool) -> Truth:
        if not self._left:
            raise _MalformedError
        if len(self._left) >= 3 and self._peek(2) in _BINARY:
            symbol = self._peek(2)
            left, _, right = self._left.pop(), self._left.pop(), self._left.pop()
            return self._binary(symbol, self._text(left), right) if live else None
        if len(self._left) >= 2:
            symbol = self._peek()
            if self._accept("!"):
                return negate(self._single(live))
            if self._accept("("):
                truth = self._either(live)
                if not self._accept(")"):
                    raise _MalformedError
                return truth
            if _UNARY.fullmatch(symbol):
                _, operand = self._left.pop(), self._left.pop()
                return self._unary(symbol, self._text(operand)) if live else None
        operand = self._left.pop()
        return self._unary("-n", self._text(operand)) if live else None

    def _text(self, operand: str | Word) -> str:
        return self._expander.text(operand.parts) if isinstance(operand, Word) else operand

    def _unary(self, symbol: str, text: str) -> Truth:
        context = self._context
        if symbol in ("-z", "-n"):
            return context.is_empty(text) if symbol == "-z" else negate(context.is_empty(text))
        if symbol == "-v":
            context.assumed.append(text)
            return context.lookup(text) is not None
        text = context.as_tested(text)
        path = context.absolute(text)
        if symbol not in _FILE_TESTS or not is_known(path) or path in context.setting.required:
            return None
        if path in context.files or path in context.folders_made:
            return symbol in ("-e", "-r", "-w", "-s", "-f" if path in context.files else "-d")
        context.assumed += [path] if text else []
        return bool(text) and _FILE_TESTS[symbol](path)

    def _binary(self, symbol: str, left: str, right: str | Word) -> Truth:
        context = self._context
        if symbol in ("=", "==", "!="):
            pattern = (
                self._expander.pattern(right.parts) if isinstance(right, Word) else patterns.escape(right)
            )
            truth = pattern_matches(context, pattern, left, is_test=not isinstance(right, Word))
            return negate(truth) if symbol == "!=" else truth
        if symbol == "=~" and isinstance(right, Word):
            return self._search(self._expander.pattern(right.parts, re.escape), context.as_tested(left))
        left, other = context.as_tested(left), context.as_tested(self._text(right))
        if not is_known(left + other):
            return None
        if symbol in _NUMERIC:
            first, second = self._number(left), self._number(other)
            return None if first is None or second is None else _NUMERIC[symbol](first, second)
        return {"<": left < other, ">": left > other}.get(symbol)

    def _number(self, text: str) -> int | None:
        if self._is_extended:
            return calculate(self._context, text)
        if not re.fullmatch(r"\s*[-+]?[0-9]{1,19}\s*", text):
            raise _MalformedError
        return int(text)

    def _search(self, expression: str, text: str) -> Truth:
        # A repeated group can keep Python's matcher busy for ever on a long text.
        may_explode = len(text) > MAX_PATTERN_TEXT and re.search(r"[*+}|][^(]*\)[*+{]", expression)
        if may_explode or not is_known(expression + text):
            return None
        operators = re.sub(r"\\.|\[[^][]*\]", "", expression)
        nested = len(re.findall(r"\)[*+{]", operators))
        repeats = len(re.findall(r"[*+?{]", operators))
        if patterns.has_too_many_ways(operators, repeats, text) or (
            nested > 1 and nested ** len(text) > MAX_WAYS
        ):
            return None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                flags = re.IGNORECASE if "nocasematch" in self._context.state.options else 0
                match = re.search(patterns.expand_classes(expression), text, flags)
        except (re.error, OverflowError):
            raise _MalformedError from None
        groups = (match[0], *match.groups("")) if match else ()
        self._context.assign("BASH_REMATCH", {str(number): group for number, group in enumerate(groups)})
        return match is not None
