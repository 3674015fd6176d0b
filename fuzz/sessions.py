"""Throws random debug sessions at one running job, which must train on unharmed.

    python fuzz/sessions.py [--seed N] [--sessions N]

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

from support.dap import Editor, RefusedError, Session
from support.jobs import Terminal
from support.training import NOTES_TRACER, TWO_RANKS, Training

SCRIPT = f"""
import faulthandler, json, multiprocessing, signal, threading
faulthandler.register(signal.SIGUSR1)
{NOTES_TRACER}
def numbers(count):
    for number in range(count):
        yield number  # @generator

def fails():
    raise KeyError("caught")  # @raises

def on_thread(results):
    results.append(sum(numbers(3)))  # @thread

def step(number):
    total = sum(numbers(20))  # @call
    try:
        fails()
    except KeyError:
        total += 1  # @handler
    text = json.dumps([total], default=str)  # @library
    results = []
    thread = threading.Thread(target=on_thread, args=[results])
    thread.start()
    thread.join()  # @join
    if number % 2 == 0:
        worker = multiprocessing.get_context("fork").Process(target=on_thread, args=[[]])
        worker.start()
        worker.join()
        assert worker.exitcode == 0
    assert (text, results) == ("[191]", [3])
    look(number)
train(step)
"""
MARKERS = ["@generator", "@raises", "@thread", "@call", "@handler", "@library", "@join"]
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
                "setExceptionBreakpoints", filters=(detail := dice.choice([[], ["raised"], ["uncaught"]]))
            )
        case "function":
            detail = dice.choice([[], ["fails"], ["on_thread"]])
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
            if process.cmdline()[-1:] == ["train.py"]:
                process.send_signal(signal.SIGUSR1)
                time.sleep(0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sessions", type=int, default=50)
    options = parser.parse_args()
    dice = random.Random(options.seed)
    with (
        tempfile.TemporaryDirectory() as name,
        Terminal(folder := Path(name)) as terminal,
        Editor(folder) as editor,
    ):
        os.environ["DSDEBUG_RUNTIME_DIR"] = str(folder / "run")
        (training := Training(folder)).write(SCRIPT)
        job = terminal.start("exec", "--hang-after=9999", "--", "bash", "-c", TWO_RANKS)
        training.goes_on()
        for number in range(options.sessions):
            done: list[str] = []
            try:
                visit(editor, training.script, dice, done)
                training.runs_untraced()
                assert job.output == ""
            except AssertionError:
                dump_stacks(job.pid)
                print(f"Session {number}:", *done, terminal.run("stacks").output, job.output, sep="\n")
                raise
        training.stop()
        assert (job.wait().status, job.output) == (0, "")
    print(f"The job came through {options.sessions} sessions.")


if __name__ == "__main__":
    main()
