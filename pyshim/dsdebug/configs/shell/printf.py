"""What `echo` and `printf` write."""

import re
from collections.abc import Sequence

from dsdebug.configs.shell.escapes import unescape
from dsdebug.configs.shell.limits import check_text
from dsdebug.configs.shell.unknowns import OPAQUE, is_known

_CONVERSION = re.compile(r"(%[-+ #0]*[0-9]{0,4}(?:\.[0-9]{0,4})?.?)", re.DOTALL)


def echo(arguments: Sequence[str]) -> str:
    flags = ""
    while arguments and re.fullmatch("-[neE]+", arguments[0]):
        flags, arguments = flags + arguments[0], arguments[1:]
    text = " ".join(arguments)
    if flags.rfind("e") > flags.rfind("E"):
        text = unescape(text, echo=True)
    return text if "n" in flags else text + "\n"


def printf(arguments: Sequence[str]) -> str:
    template, *values = (arguments[1:] if arguments[:1] == ["--"] else arguments) or [""]
    values.reverse()
    pieces, output = _CONVERSION.split(template), ""
    while True:
        count = len(values)
        for position, piece in enumerate(pieces):
            if position % 2 == 0 or piece == "%%":
                output += unescape(piece) if position % 2 == 0 else "%"
            else:
                output += _converted(piece, values.pop() if values else "")
            check_text(len(output))
        if len(values) in (0, count):
            return output


def _converted(conversion: str, value: str) -> str:
    kind = conversion[-1]
    if conversion == "%s":
        return value
    if not is_known(value):
        return OPAQUE
    try:
        if kind in "sbc":
            return (conversion[:-1] + "s") % {"b": unescape(value, echo=True), "c": value[:1]}.get(
                kind, value
            )
        if kind in "di" or (kind in "uxXo" and not value.startswith("-")):
            return conversion % int(value or "0", 8 if re.fullmatch(r"-?0\d+", value) else 0)
        if kind in "feEgG":
            return conversion % float(value or "0")
    except (ValueError, TypeError):
        return OPAQUE
    if conversion == "%q" and value.isprintable():
        return re.sub(r"""([][ !"$&'()*,;<>?\\^`{|}]|^[~#])""", r"\\\1", value) or "''"
    return OPAQUE
