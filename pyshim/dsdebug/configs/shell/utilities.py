"""The common, pure forms of the small tools that scripts call. Any other form gives None: not known."""

import os
import re
from collections.abc import Callable
from getopt import GetoptError, gnu_getopt

from dsdebug.configs.shell.arithmetic import BadArithmeticError, calculate
from dsdebug.configs.shell.awk import calculation
from dsdebug.configs.shell.escapes import unescape
from dsdebug.configs.shell.limits import check_text, check_words
from dsdebug.configs.shell.state import Context
from dsdebug.configs.shell.streams import Input
from dsdebug.configs.shell.unknowns import OPAQUE, is_known

_INTEGER = re.compile(r"-?[0-9]{1,18}")
_CLASSES = {"[:upper:]": "A-Z", "[:lower:]": "a-z", "[:digit:]": "0-9", "[:space:]": " \t\n\r\f\v"}


def emulate(context: Context, argv: list[str], stdin: Input) -> str | None:
    """The tool's output."""
    name = os.path.basename(argv[0])
    home = context.text("HOME")
    arguments = [word.replace(home, context.as_tested(home)) for word in argv[1:]]
    if not all(map(is_known, arguments)):
        return None
    try:
        if name == "cat":
            _, names = gnu_getopt(arguments, "")
            return "".join(stdin.read_all() if n == "-" else context.read_file(n) for n in names or ["-"])
        if name == "awk" and (result := calculation(arguments)):
            return result
        if name in _CALCULATORS:
            return _CALCULATORS[name](context, arguments)
        if name in _FILTERS:
            text = stdin.read_all()
            context.budget.spend(len(text) // 200)
            return _FILTERS[name](arguments, text) if is_known(text) else None
        if name == "bc" and not arguments:
            return _bc(context, stdin.read_all())
    except (GetoptError, BadArithmeticError):
        return None
    return None


def _lines(lines: list[str]) -> str:
    return "".join(line + "\n" for line in lines)


def _split(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []


def _dirname(context: Context, arguments: list[str]) -> str:
    paths = gnu_getopt(arguments, "")[1]
    return _lines(
        [os.path.dirname(p.rstrip("/")).rstrip("/") or ("/" if p[:1] == "/" else ".") for p in paths]
    )


def _basename(context: Context, arguments: list[str]) -> str | None:
    operands = gnu_getopt(arguments, "")[1]
    if len(operands) not in (1, 2):
        return None
    name = os.path.basename(operands[0].rstrip("/")) or operands[0][:1]
    return (name.removesuffix("".join(operands[1:])) or name) + "\n"


def _realpath(context: Context, arguments: list[str]) -> str | None:
    options, paths = gnu_getopt(arguments, "fems")
    resolve = os.path.normpath if ("-s", "") in options else os.path.realpath
    joined = [os.path.join(context.state.cwd, path) for path in paths]
    return _lines([resolve(path) for path in joined]) if all(map(is_known, joined)) else None


def _readlink(context: Context, arguments: list[str]) -> str | None:
    return _realpath(context, arguments) if arguments[:1] in (["-f"], ["-e"], ["-m"]) else None


def _expr(context: Context, arguments: list[str]) -> str | None:
    symbols = ("+", "-", "*", "/", "%", "(", ")", "<", "<=", ">", ">=", "=", "!=")
    if not arguments or not all(word in symbols or _INTEGER.fullmatch(word) for word in arguments):
        return None
    words = ["==" if word == "=" else word if word in symbols else f"({int(word)})" for word in arguments]
    return f"{calculate(context, ' '.join(words))}\n"


def _bc(context: Context, text: str) -> str | None:
    expression = text.removeprefix("scale=0;").strip()
    if not re.fullmatch(r"[-+*/%() 0-9]+", expression) or re.search(r"\b0\d|\*\*", expression):
        return None
    # bc's numbers have no upper end.
    return f"{calculate(context, expression)}\n" if len(re.findall(r"\d", expression)) < 19 else None


def _seq(context: Context, arguments: list[str]) -> str | None:
    separator = "\n"
    if arguments and arguments[0].startswith("-s"):
        count = 2 if arguments[0] == "-s" else 1
        separator, arguments = "".join(arguments[:count])[2:], arguments[count:]
    if len(arguments) not in (1, 2, 3) or not all(map(_INTEGER.fullmatch, arguments)):
        return None
    *start, last = map(int, arguments)
    first, step = [*start, 1, 1][:2]
    if step == 0:
        return None
    check_words((last - first) // step)
    numbers = range(first, last + (1 if step > 0 else -1), step)
    check_text(len(numbers) * len(separator))
    return separator.join(map(str, numbers)) + "\n" * bool(numbers)


def _wc(arguments: list[str], text: str) -> str | None:
    counts = {"-l": text.count("\n"), "-w": len(text.split()), "-c": len(text.encode(errors="replace"))}
    return f"{counts[arguments[0]]}\n" if len(arguments) == 1 and arguments[0] in counts else None


def _characters(written: str) -> str:
    for name, members in _CLASSES.items():
        written = written.replace(name, members)
    return re.sub(
        r"([ -~])-([ -~])",
        lambda span: "".join(map(chr, range(ord(span[1]), ord(span[2]) + 1))),
        unescape(written),
    )


def _tr(arguments: list[str], text: str) -> str | None:
    options, operands = gnu_getopt(arguments, "cd")
    flags, sets = {flag for flag, _ in options}, [_characters(operand) for operand in operands]
    if any("[:" in members or not members for members in sets):
        return None
    if "-d" in flags and len(sets) == 1:
        return "".join(character for character in text if (character in sets[0]) == ("-c" in flags))
    if flags or len(sets) != 2:
        return None
    return text.translate(str.maketrans(sets[0], sets[1].ljust(len(sets[0]), sets[1][-1])[: len(sets[0])]))


def _cut(arguments: list[str], text: str) -> str | None:
    pairs, files = gnu_getopt(arguments, "d:f:c:")
    options = dict(pairs)
    span = re.fullmatch(r"([1-9]\d{0,5})?(-)?([1-9]\d{0,5})?", options.get("-f") or options.get("-c", ""))
    delimiter = options.get("-d", "\t")
    if files or not span or not span[0] or len(delimiter) != 1:
        return None
    kept = slice(int(span[1] or 1) - 1, int((span[3] or len(text)) if span[2] else span[1]))
    if "-c" in options:
        return _lines([line[kept] for line in _split(text)])
    return _lines(
        [delimiter.join(line.split(delimiter)[kept]) if delimiter in line else line for line in _split(text)]
    )


def _line_count(arguments: list[str]) -> int | None:
    match = re.fullmatch(r"-n? ?([1-9]\d{0,8})", " ".join(arguments) or "-10")
    return int(match[1]) if match else None


def _head(arguments: list[str], text: str) -> str | None:
    count = _line_count(arguments)
    return "".join(text.splitlines(keepends=True)[:count]) if count else None


def _tail(arguments: list[str], text: str) -> str | None:
    count = _line_count(arguments)
    return "".join(text.splitlines(keepends=True)[-count:]) if count else None


def _awk(arguments: list[str], text: str) -> str | None:
    options, operands = gnu_getopt(arguments, "F:")
    separator = dict(options).get("-F", " ")
    program = (
        re.fullmatch(r"\{ *print +(NF|\$NF|\$[1-9]\d?) *;? *\}", operands[0]) if len(operands) == 1 else None
    )
    if not program or len(separator) != 1:
        return None
    rows = [line.split(separator.strip(" ") or None) if line else [] for line in _split(text)]
    if program[1] == "NF":
        return _lines([str(len(row)) for row in rows])
    kept = slice(-1, None) if program[1] == "$NF" else slice(int(program[1][1:]) - 1, int(program[1][1:]))
    return _lines(["".join(row[kept]) for row in rows])


def _sed(arguments: list[str], text: str) -> str | None:
    """Only `s` with plain text on both sides."""
    script = "\n".join(arguments[1:] if arguments[:1] == ["-e"] else arguments)
    pieces = script[2:].split(script[1]) if re.match("s[/|#@:]", script) else []
    if len(pieces) != 3 or pieces[2] not in ("", "g") or not pieces[0]:
        return None
    if re.search(r"[][\\.*^$\n]", pieces[0]) or re.search(r"[\\&\n]", pieces[1]):
        return None
    check_text(text.count(pieces[0]) * len(pieces[1]))
    return "\n".join(line.replace(pieces[0], pieces[1], -1 if pieces[2] else 1) for line in text.split("\n"))


def _rev(arguments: list[str], text: str) -> str | None:
    return None if arguments else "\n".join(line[::-1] for line in text.split("\n"))


def _xargs(arguments: list[str], text: str) -> str | None:
    return OPAQUE if arguments or re.search(r"""['"\\]|^\s*-""", text) else " ".join(text.split()) + "\n"


_CALCULATORS: dict[str, Callable[[Context, list[str]], str | None]] = {
    "basename": _basename,
    "dirname": _dirname,
    "expr": _expr,
    "readlink": _readlink,
    "realpath": _realpath,
    "seq": _seq,
}
_FILTERS: dict[str, Callable[[list[str], str], str | None]] = {
    "awk": _awk,
    "cut": _cut,
    "head": _head,
    "rev": _rev,
    "sed": _sed,
    "tail": _tail,
    "tr": _tr,
    "wc": _wc,
    "xargs": _xargs,
}
