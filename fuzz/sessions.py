"""Throws random debug sessions at one running job, which must train on unharmed.

    python fuzz/sessions.py [--seed N] [--sessions N] [--zero]

`DSDEBUG_TEST_PYTHON` picks the job's interpreter. Threads make a run differ even with the same seed.
"""

import argparse
import contextlib
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import psutil
from session_jobs import FUNCTIONS, MARKERS, PLAIN, ZERO

from support.dap import Editor, RefusedError, Session
from support.jobs import Running, Terminal
from support.training import Training
from support.waiting import eventually

KINDS = [
    {},
    {},
    {"condition": "False"},
    {"condition": "time.sleep(0.01)"},
    {"condition": "1 / 0"},
    {"hitCondition": "3"},
    {"logMessage": "at {rank}"},
]
EXPRESSIONS = [
    "rank",
    "@all rank",
    "1 / 0",
    "model[0].weight",
    "@all model[0].weight",
    "torch.distributed.barrier()",
    "time.sleep(0.2)",
    "while True: pass",
    "@all any(x for x in iter(int, 1))",
]


def act(session: Session, script: Path, dice: random.Random) -> str:
    """Answers are not awaited, as an impatient user's are not."""
    thread = dice.choice([*session.stops.copy()] or [1, 2])
    match action := dice.choice(["break", "filters", "function", "move", "move", "move", "evaluate", "look"]):
        case "break":
            markers, kind = dice.sample(MARKERS, dice.randint(0, 2)), dice.choice(KINDS)
            session.break_at(script, *markers, **kind)
            return f"{action} {markers} {kind}"
        case "filters":
            session.send(
                "setExceptionBreakpoints", filters=(detail := dice.choice([[], ["raised"], ["nan"]]))
            )
        case "function":
            detail = dice.sample(FUNCTIONS, dice.randint(0, 1))
            session.send("setFunctionBreakpoints", breakpoints=[{"name": name} for name in detail])
        case "move":
            detail = [dice.choice(["continue", "next", "stepIn", "stepOut", "pause"])]
            session.send(detail[0], threadId=thread, singleThread=dice.random() < 0.2)
        case _:
            detail = [dice.choice(EXPRESSIONS)] if action == "evaluate" else []
            for frame in session.request("stackTrace", threadId=thread)["stackFrames"][:1]:
                if detail:
                    seq = session.send("evaluate", expression=detail[0], frameId=frame["id"], context="repl")
                    time.sleep(dice.random() / 20)
                    session.send("cancel", requestId=seq)
                else:
                    session.children(session.request("scopes", frameId=frame["id"])["scopes"][0])
    return f"{action} {detail} on thread {thread}"


def visit(editor: Editor, script: Path, dice: random.Random, done: list[str]) -> None:
    session = editor.attach(takeOver=True, justMyCode=dice.random() < 0.7).start()
    for _ in range(dice.randint(1, 25)):
        with contextlib.suppress(RefusedError):
            done.append(act(session, script, dice))
        time.sleep(dice.choice([0, 0, 0.005, 0.05, 0.2]))
    if dice.random() < 0.5:
        session.request("disconnect")
    else:
        session.process.kill()
    session.close()


def dump_stacks(root: int) -> None:
    """`dsdebug stacks` leaves out workers, and our own frames."""
    for process in psutil.Process(root).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "--local_rank" in " ".join(process.cmdline()):
                process.send_signal(signal.SIGUSR1)
                time.sleep(0.2)


def start(terminal: Terminal, training: Training, script: str) -> Running:
    training.write(script)
    job = terminal.start("--hang-after=9999", "--num_gpus=2", "train.py", cwd=training.folder)
    eventually((training.folder / "step1").exists, 600, lambda: job.output)
    return job


def end(job: Running) -> None:
    job.process.terminate()
    job.wait()


def compare_losses(terminal: Terminal, debugged: Training) -> None:
    (folder := debugged.folder / "again").mkdir()
    job = start(terminal, again := Training(folder), ZERO)
    again.goes_on(steps=int(debugged.noted("step", 0)) + 2)
    end(job)
    for name in ("losses0", "losses1"):
        assert (folder / name).read_text().startswith((debugged.folder / name).read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sessions", type=int, default=50)
    parser.add_argument("--zero", action="store_true", help="train under ZeRO-3, and compare the losses")
    options = parser.parse_args()
    dice = random.Random(options.seed)
    with (
        tempfile.TemporaryDirectory() as name,
        Terminal(folder := Path(name)) as terminal,
        Editor(folder) as editor,
    ):
        os.environ["DSDEBUG_RUNTIME_DIR"] = str(folder / "run")
        job = start(terminal, training := Training(folder), ZERO if options.zero else PLAIN)
        for number in range(options.sessions):
            done: list[str] = []
            try:
                visit(editor, training.script, dice, done)
                training.runs_untraced()
            except AssertionError:
                dump_stacks(job.pid)
                print(f"Session {number}:", *done, terminal.run("stacks").output, job.output, sep="\n")
                raise
        end(job)
        if options.zero:
            compare_losses(terminal, training)
    print(f"The job came through {options.sessions} sessions.")


if __name__ == "__main__":
    main()
