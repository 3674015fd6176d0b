"""What dsdebug itself costs, on ranks that import no torch."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
from figures import interleaved, show, timed

from support.dap import Editor
from support.jobs import DSDEBUG, PYTHON, Terminal

LOOP = "import time\nprint('up')\nwhile True:\n    x = 1  # @loop\n    time.sleep(0.001)\n"
STEPS = "x = 0  # @start\n" + "x += 1\n" * 100
IDLE = "import time\nprint('up')\ntime.sleep(600)\n"
FLOOD = """\
import os, sys, time
print("up", file=sys.stderr)
while not os.path.exists("flood"):
    time.sleep(0.05)
for _ in range(2000):
    os.write(1, (b"x" * 99 + b"\\n") * 2500)
print("done", file=sys.stderr)
time.sleep(600)
"""
FOOTPRINT = """\
import time
print(open("/proc/self/statm").read().split()[1], time.process_time())
"""


def group_step(folder: Path) -> None:
    samples = {}
    for ranks in (8, 64, 128):
        with Editor(folder) as editor:
            session = editor.launch(program="steps.py", launcherArgs=["--num_gpus", str(ranks)])
            session.break_at(folder / "steps.py", "@start")
            session.start().wait_for_stops(ranks)

            def step(session=session, ranks=ranks) -> None:
                session.request("next", threadId=1)
                session.wait_until(lambda: len(session.stops) == ranks)

            samples[f"{ranks} ranks"] = [timed(step) for _ in range(30)]
    show("group step", samples, "ms")


def attach(folder: Path) -> None:
    def first_stop() -> float:
        with Terminal(folder) as terminal, Editor(folder) as editor:
            terminal.start("--num_gpus", 2, "loop.py").expect("up", 2)
            start = time.perf_counter()
            session = editor.attach()
            session.break_at(folder / "loop.py", "@loop")
            session.start().wait_until(lambda: session.stops)
            return time.perf_counter() - start

    show(
        "attach, adapter's start included",
        interleaved({"to the first stop": first_stop}, 5),
        "ms",
        ratios=False,
    )


def footprint(folder: Path) -> None:
    def first_line(command: list[str]) -> list[float]:
        output = subprocess.check_output([*command, "footprint.py"], cwd=folder, stderr=subprocess.DEVNULL)
        return list(map(float, output.split()))

    commands = {"bare": [PYTHON], "dsdebug": [*DSDEBUG, "--num_gpus", "1"]}
    runs = {name: [first_line(command) for _ in range(9)] for name, command in commands.items()}
    page = os.sysconf("SC_PAGE_SIZE")
    show(
        "a rank's CPU time to its first line", {n: [r[1] for r in runs[n]] for n in runs}, "ms", ratios=False
    )
    show(
        "a rank's memory", {name: [run[0] * page for run in runs[name]] for name in runs}, "MB", ratios=False
    )
    whole = {name: partial(timed, partial(first_line, command)) for name, command in commands.items()}
    show("a whole one-rank job, launcher included", interleaved(whole, 9), "ms", ratios=False)


def supervisor_of(launcher: int) -> psutil.Process:
    return next(child for child in psutil.Process(launcher).children() if "supervise" in child.cmdline())


def supervisor(folder: Path) -> None:
    with Terminal(folder) as terminal:
        job = terminal.start("--num_gpus", 64, "idle.py")
        job.expect("up", 64)
        process = supervisor_of(job.pid)
        process.cpu_percent()
        time.sleep(30)
        load, memory = process.cpu_percent(), process.memory_info().rss
        print(f"supervisor, 64 idle ranks, over 30 s: {load:.2f}% of a core, {memory / 1e6:.1f} MB")
    with Terminal(folder) as terminal:
        job = terminal.start("--num_gpus", 2, "flood.py", stdout=subprocess.DEVNULL)
        job.expect("up", 2)
        process = supervisor_of(job.pid)
        before = process.memory_info().rss
        (folder / "flood").touch()
        seconds = timed(lambda: job.expect("done", 2))
        after = process.memory_info().rss
        print(
            f"supervisor, 1 GB of output in {seconds:.1f} s: from {before / 1e6:.1f} to {after / 1e6:.1f} MB"
        )


def commands(folder: Path) -> None:
    def run(*argv: str) -> Callable[[], float]:
        return partial(timed, partial(subprocess.check_output, argv))

    with Terminal(folder) as terminal:
        terminal.start("--num_gpus", 2, "idle.py").expect("up", 2)
        trials = {
            "python -c pass": run(PYTHON, "-c", "pass"),
            "dsdebug --help": run("dsdebug", "--help"),
            "dsdebug jobs": run("dsdebug", "jobs"),
        }
        show("commands", interleaved(trials, 15), "ms", ratios=False)


with tempfile.TemporaryDirectory() as scratch:
    for file, text in {
        "loop": LOOP,
        "steps": STEPS,
        "idle": IDLE,
        "flood": FLOOD,
        "footprint": FOOTPRINT,
    }.items():
        Path(scratch, f"{file}.py").write_text(text)
    for benchmark in (commands, footprint, attach, group_step, supervisor):
        benchmark(Path(scratch))
