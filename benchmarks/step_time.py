"""A ZeRO-3 training step so small that Python bounds it, which is where a tracer costs most.

All jobs stay alive and take turns. A sample is the fastest of a batch of steps: means swing by half on a
shared machine, and the fastest repeats within a few percent.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import recipes
from figures import interleaved, show

from support.dap import Editor
from support.jobs import EXAMPLES, Terminal

JOB = """\
import os, sys, time
import deepspeed, torch
from train import build_model, make_batch

def main():
    model = build_model()
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config="zero3.json")
    inputs, targets = make_batch(torch.Generator(), 8, engine.device)
    pipe = f"{sys.argv[-1]}.{engine.global_rank}"
    while open(pipe).read():
        times = []
        for step in range(40):
            start = time.perf_counter()
            loss = torch.nn.functional.mse_loss(engine(inputs), targets)
            engine.backward(loss)
            engine.step()
            if step < 0:
                print("never")  # @never
            times.append(time.perf_counter() - start)
        with open(pipe + ".time", "w") as answer:
            answer.write(str(min(times)))

main()
"""


def batch_of(folder: Path, name: str) -> Callable[[], float]:
    pipes = [folder / f"{name}.{rank}" for rank in range(recipes.RANKS)]
    for pipe in pipes:
        os.mkfifo(pipe)
        os.mkfifo(f"{pipe}.time")

    def run() -> float:
        for pipe in pipes:
            pipe.write_text("go")
        return max(float(Path(f"{pipe}.time").read_text()) for pipe in pipes)

    return run


def main(folder: Path, cleanup: contextlib.ExitStack) -> None:
    script = folder / "job.py"
    script.write_text(JOB)
    bare, stock, unattached, ours = (
        batch_of(folder, name) for name in ("bare", "stock", "unattached", "ours")
    )
    terminal, editor = cleanup.enter_context(Terminal(folder)), cleanup.enter_context(Editor(folder))
    cleanup.enter_context(recipes.bare(script, ["bare"]))
    bare()
    stock_sessions = cleanup.enter_context(recipes.stock(script, ["stock"], []))
    stock()
    terminal.start("--num_gpus", recipes.RANKS, script, "unattached", env=recipes.ENV)
    unattached()
    terminal.start("--num_gpus", recipes.RANKS, script, "ours", env=recipes.ENV)
    ours()
    job = terminal.jobs()[-1]["id"]

    def under_stock(*markers: str) -> float:
        for session in stock_sessions:
            if not session.events("terminated"):
                session.break_at(script, *markers)
        return stock()

    def attached(*markers: str) -> float:
        session = editor.attach(job=job)
        session.break_at(script, *markers)
        session.start()
        try:
            return ours()
        finally:
            session.request("disconnect")
            session.close()

    trials = {
        "bare": bare,
        "dsdebug, never attached": unattached,
        "dsdebug, attached, no breakpoint": attached,
        "dsdebug, a breakpoint that is not hit": lambda: attached("@never"),
        "dsdebug, after a detach": ours,
        "stock debugpy, no breakpoint": under_stock,
        "stock debugpy, a breakpoint not hit": lambda: under_stock("@never"),
    }
    show(
        "fastest step of a batch; the ratio is of the fastest of all",
        interleaved(trials, 25),
        "ms",
        compare=min,
    )


with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
    main(Path(shutil.copytree(EXAMPLES, Path(scratch, "examples"))), stack)
