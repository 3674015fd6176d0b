"""Fuzzes one parser with atheris (`pip install -e '.[fuzz]'`): python fuzz/run.py NAME --seconds 60

A fault is any exception but the parser's own refusal, or an input that takes seconds. The run goes on past
an exception, and keeps one input for each place that raises. Once a fault is fixed, make its input a test.
"""

import argparse
import errno
import os
import sys
import tempfile
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["dsdebug"]):
    from targets import TARGETS, seeds

ROOT = Path(__file__).resolve().parent.parent
MAX_INPUT_BYTES = 2048
# Instrumented code is some ten times slower, and the evaluator's step limit is a second's work without it.
SLOW_SECONDS = 30


def confine_to(folder: str) -> None:
    """A script may name any file. Beyond the empty workspace, only code can be read."""
    allowed = tuple(os.path.join(path, "") for path in (folder, sys.prefix, sys.base_prefix, ROOT))

    def audit(event: str, arguments: tuple[object, ...]) -> None:
        path = arguments[0] if event in ("open", "os.scandir", "os.listdir") else None
        if isinstance(path, str | Path) and not os.path.join(os.path.abspath(path), "").startswith(allowed):
            raise PermissionError(errno.EACCES, "outside the fuzzer's workspace")

    os.chdir(folder)
    sys.addaudithook(audit)


def fuzz(name: str, seconds: int, results: Path, workspace: str) -> None:
    """Never returns: libFuzzer ends the process."""
    places = set()

    def attempt(data: bytes) -> None:
        try:
            TARGETS[name].run(data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if place not in places:
                places.add(place)
                (results / "faults" / place).write_bytes(data)
                traceback.print_exc()

    flags = {
        "max_total_time": seconds,
        "max_len": MAX_INPUT_BYTES,
        "timeout": SLOW_SECONDS,
        "report_slow_units": SLOW_SECONDS // 3,
        "artifact_prefix": f"{results}/faults/",
        "verbosity": 0,
        "print_final_stats": 1,
    }
    words = [f"-{flag}={value}" for flag, value in flags.items()]
    atheris.Setup([sys.argv[0], str(results / "corpus"), *words], attempt)
    confine_to(workspace)
    atheris.Fuzz()


def main() -> int:
    parser = argparse.ArgumentParser(description="Fuzz one parser. Exits with 1 if it finds a fault.")
    parser.add_argument("name", metavar="NAME", choices=TARGETS, help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=60, metavar="N")
    options = parser.parse_args()

    results = ROOT / "test-results" / "fuzz" / options.name
    for folder in ("corpus", "faults"):
        (results / folder).mkdir(parents=True, exist_ok=True)
    for old in (results / "faults").iterdir():
        old.replace(results / "corpus" / old.name)  # It is found again unless it has been fixed.
    for number, seed in enumerate(seeds(options.name)):
        (results / "corpus" / f"seed-{number}").write_bytes(seed)

    with tempfile.TemporaryDirectory() as workspace:
        if (child := os.fork()) == 0:
            fuzz(options.name, options.seconds, results, workspace)
        _, status = os.waitpid(child, 0)
    faults = sorted((results / "faults").iterdir())
    for fault in faults:
        print(f"fault: {fault}")
    return int(bool(status or faults))


if __name__ == "__main__":
    sys.exit(main())
