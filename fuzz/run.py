"""Fuzzes parsers with atheris (`pip install -e '.[fuzz]'`): python fuzz/run.py NAME... --seconds 60

A fault is any exception but the parser's own refusal, or an input that takes seconds. The run goes on past
an exception, and keeps one input for each place that raises. Once a fault is fixed, make its input a test.
"""

import argparse
import errno
import os
import random
import sys
import tempfile
import time
import traceback
import zlib
from pathlib import Path

import atheris
from mutation import TokenMutator

with atheris.instrument_imports(include=["dsdebug"]):
    from targets import TARGETS, seeds

    from dsdebug.configs.shell import limits

ROOT = Path(__file__).resolve().parent.parent
MAX_INPUT_BYTES = 6000
SLOW_SECONDS = 5  # of processor time, in instrumented code
STUCK_SECONDS = 120
SHELL_STEPS, SHELL_WORDS = 1500, 200  # With the real limits, endless loops would take most of the run.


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
    mutator = TokenMutator(seeds(name))
    limits.MAX_STEPS, limits.MAX_WORDS = SHELL_STEPS, SHELL_WORDS

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        chance = random.Random(seed)
        return (mutator.mutate(data, chance) if chance.random() < 0.8 else atheris.Mutate(data, most))[:most]

    def attempt(data: bytes) -> None:
        started = time.process_time()
        try:
            TARGETS[name].run(data)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = [
                frame
                for frame in frames
                if "site-packages" not in frame.filename and str(ROOT) in frame.filename
            ][-1]
            fault = results / "faults" / f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
            if not fault.exists():
                fault.write_bytes(data)
                traceback.print_exc(limit=-6)
        if time.process_time() - started > SLOW_SECONDS:
            (results / "faults" / f"slow-{zlib.crc32(data):08x}").write_bytes(data)

    flags = {
        "max_total_time": seconds,
        "max_len": MAX_INPUT_BYTES,
        "len_control": 0,
        "timeout": STUCK_SECONDS,
        "report_slow_units": STUCK_SECONDS,
        "artifact_prefix": f"{results}/faults/",
        "verbosity": 0,
        "print_final_stats": 1,
    }
    words = [f"-{flag}={value}" for flag, value in flags.items()]
    atheris.Setup([sys.argv[0], str(results / "corpus"), *words], attempt, custom_mutator=mutate)
    confine_to(workspace)
    atheris.Fuzz()


def finds_faults(name: str, seconds: int) -> bool:
    results = ROOT / "test-results" / "fuzz" / name
    for folder in ("corpus", "faults"):
        (results / folder).mkdir(parents=True, exist_ok=True)
    for old in (results / "faults").iterdir():
        old.replace(results / "corpus" / old.name)  # It is found again unless it has been fixed.
    for number, seed in enumerate(seeds(name)):
        (results / "corpus" / f"seed-{number}").write_bytes(seed)

    print(f"fuzzing {name}", flush=True)
    with tempfile.TemporaryDirectory() as workspace:
        if (child := os.fork()) == 0:
            fuzz(name, seconds, results, workspace)
        _, status = os.waitpid(child, 0)
    faults = sorted((results / "faults").iterdir())
    for fault in faults:
        print(f"fault: {fault}", flush=True)
    return bool(status or faults)


def main() -> int:
    parser = argparse.ArgumentParser(description="Fuzz parsers in turn. Exits with 1 if it finds a fault.")
    parser.add_argument("names", metavar="NAME", nargs="+", choices=TARGETS, help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=60, metavar="N", help="for each (%(default)s)")
    options = parser.parse_args()
    faulty = [name for name in options.names if finds_faults(name, options.seconds)]
    return int(bool(faulty))


if __name__ == "__main__":
    sys.exit(main())
