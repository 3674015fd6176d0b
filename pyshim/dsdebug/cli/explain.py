"""`dsdebug explain`: why a job failed, from its log."""

import argparse
import fileinput
import io
import sys
import zlib
from collections.abc import Iterator
from functools import partial

from dsdebug.diagnose.findings import findings_json, findings_text
from dsdebug.diagnose.log_lines import CHUNK_SIZE
from dsdebug.diagnose.log_reader import explain_log
from dsdebug.errors import UserError


def _chunks(path: str) -> Iterator[bytes]:
    name = "the input" if path == "-" else path
    try:
        with open(0, "rb") if path == "-" else fileinput.hook_compressed(path, "rb") as log:
            yield from iter(partial(log.read, CHUNK_SIZE), b"")
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}.") from error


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
