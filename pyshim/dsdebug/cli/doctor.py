"""`dsdebug doctor`: checks the environment for known causes of failure."""

import argparse
import os
import sys

from dsdebug.diagnose.doctor import doctor_findings
from dsdebug.diagnose.findings import findings_json, findings_text
from dsdebug.probe.questions import ask_all

MAX_TIMEOUT = 3600


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dsdebug doctor",
        description="Check the environment for known causes of failure. Changes nothing.",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument("--python", default=sys.executable, help="the interpreter to check (this one)")
    parser.add_argument(
        "--port",
        type=int,
        default=os.environ.get("MASTER_PORT") or "29500",
        help="the job's master port (MASTER_PORT, or 29500)",
    )
    parser.add_argument("--timeout", type=float, default=30, metavar="SECONDS", help="for each probe (30)")
    return parser


def main(argv: list[str]) -> int:
    parser = make_parser()
    options = parser.parse_args(argv)
    if not 0 < options.timeout <= MAX_TIMEOUT:
        parser.error(f"--timeout must be above 0 and at most {MAX_TIMEOUT} seconds")
    if not 0 < options.port < 2**16:
        parser.error(f"the port must be from 1 to 65535, not {options.port}")
    findings = doctor_findings(ask_all(options.python, options.port, options.timeout), options.timeout)
    print(findings_json(findings) if options.json else findings_text(findings))
    return 0
