"""Tools that count, cut and rearrange text."""

import re
from getopt import gnu_getopt
from itertools import groupby

from dsdebug.configs.shell.escapes import unescape
from dsdebug.configs.shell.invocation import Invocation, NotKnownError, join_lines, require

_CLASSES = {"[:upper:]": "A-Z", "[:lower:]": "a-z", "[:digit:]": "0-9", "[:space:]": " \t\n\r\f\v"}
_SPAN = re.compile(r"(?=.)([1-9][0-9]{0,5})?(?:(-)([1-9][0-9]{0,5})?)?")


def wc(call: Invocation) -> str:
    options, files = gnu_getopt(call.arguments, "lwc")
    require(len(options) == 1)
    text = call.text(files)
    counts = {"-l": text.count("\n"), "-w": len(text.split()), "-c": len(text.encode(errors="replace"))}
    return " ".join([str(counts[options[0][0]]), *files]) + "\n"


def _characters(written: str) -> str:
    for name, members in _CLASSES.items():
        written = written.replace(name, members)
    return re.sub(
        r"([ -~])-([ -~])",
        lambda span: "".join(map(chr, range(ord(span[1]), ord(span[2]) + 1))),
        unescape(written),
    )


def tr(call: Invocation) -> str:
    options, operands = gnu_getopt(call.arguments, "cds")
    flags, sets = {flag for flag, _ in options}, [_characters(operand) for operand in operands]
    require(all(members and "[:" not in members for members in sets))
    text = call.text()
    if flags - {"-c"} == {"-d"} and len(sets) == 1:
        return "".join(character for character in text if (character in sets[0]) == ("-c" in flags))
    require(flags <= {"-s"} and len(sets) in (2 - len(flags), 2))
    source, target = sets[0], sets[-1]
    text = text.translate(str.maketrans(source, target.ljust(len(source), target[-1])[: len(source)]))
    return "".join(key if flags and key in target else "".join(run) for key, run in groupby(text))


def _span(written: str) -> range:
    if not (span := _SPAN.fullmatch(written)) or written == "-":
        raise NotKnownError
    first, dash, last = span.groups()
    return range(int(first or 1), int((last or 10**9) if dash else first) + 1)


def cut(call: Invocation) -> str:
    pairs, files = gnu_getopt(call.arguments, "d:f:c:")
    options = dict(pairs)
    spans = [_span(written) for written in (options.get("-f") or options.get("-c", "")).split(",")]
    delimiter = options.get("-d", "\t")
    require(len(delimiter) == 1 and all(spans) and len(spans) <= 20)

    def kept(items: list[str] | str) -> list[str]:
        return [item for number, item in enumerate(items, 1) if any(number in span for span in spans)]

    lines = call.lines(files)
    if "-c" in options:
        return join_lines("".join(kept(line)) for line in lines)
    return join_lines(
        delimiter.join(kept(line.split(delimiter))) if delimiter in line else line for line in lines
    )


def _counted(call: Invocation) -> tuple[list[str], str]:
    """What `head` or `tail` counts, lines or bytes, and the count as written."""
    arguments = [re.sub(r"^-(?=[0-9])", "-n", word) for word in call.arguments[:1]] + call.arguments[1:]
    options, files = gnu_getopt(arguments, "n:c:")
    flag, count = options[-1] if options else ("-n", "10")
    text = call.text(files)
    require(re.fullmatch(r"[-+]?[1-9][0-9]{0,8}", count) and (flag == "-n" or text.isascii()))
    return list(text) if flag == "-c" else re.findall(r".*\n|.+", text), count


def head(call: Invocation) -> str:
    items, count = _counted(call)
    return "".join(items[: int(count)])


def tail(call: Invocation) -> str:
    items, count = _counted(call)
    return "".join(items[int(count) - 1 if count[0] == "+" else -abs(int(count)) :])


def paste(call: Invocation) -> str:
    pairs, files = gnu_getopt(call.arguments, "sd:")
    delimiter = dict(pairs).get("-d", "\t")
    require(("-s", "") in pairs and len(delimiter) == 1)
    return delimiter.join(call.lines(files)) + "\n"


def rev(call: Invocation) -> str:
    require(not call.arguments)
    return "\n".join(line[::-1] for line in call.text().split("\n"))


def xargs(call: Invocation) -> str:
    text = call.text()
    require(not call.arguments and not re.search(r"""['"\\]|^\s*-""", text))
    return " ".join(text.split()) + "\n"
