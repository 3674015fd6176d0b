"""`dsdebug explain`: why a job failed, from its log."""

import argparse
import io
import sys
from collections.abc import Iterator

from dsdebug.diagnose.findings import findings_json, findings_text
from dsdebug.diagnose.log_lines import CHUNK_SIZE
from dsdebug.diagnose.log_reader import explain_log
from dsdebug.errors import UserError

# Read as text, these would look like a log with no failure in it.
_NOT_TEXT = {
    b"\x1f\x8b": "is compressed. Run: zcat LOG | dsdebug explain -",
    b"\xff\xfe": "is UTF-16. Run: iconv -f utf-16 -t utf-8 LOG | dsdebug explain -",
    b"\xfe\xff": "is UTF-16. Run: iconv -f utf-16 -t utf-8 LOG | dsdebug explain -",
}


def _chunks(path: str) -> Iterator[bytes]:
    name = "the input" if path == "-" else path
    try:
        with open(0 if path == "-" else path, "rb") as log:
            chunk = log.read(CHUNK_SIZE)
            if chunk[:2] in _NOT_TEXT and (chunk[:3] == b"\x1f\x8b\x08" or b"\0" in chunk[2:6]):
                raise UserError(f"{name} {_NOT_TEXT[chunk[:2]]}")
            chunk = chunk.removeprefix(b"\xef\xbb\xbf")
            while chunk:
                yield chunk
                chunk = log.read(CHUNK_SIZE)
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}.") from error


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dsdebug explain", description="Say why a job failed, from its log."
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument("log", metavar="LOG", help="the log file, or - for standard input")
    return parser


def main(argv: list[str]) -> int:
    options = make_parser().parse_args(argv)
    findings = explain_log(_chunks(options.log))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    text = findings_text(findings) or "dsdebug: no failure found in this text."
    print(findings_json(findings) if options.json else text)
    return 0
