"""From F5 until every rank stands at a breakpoint in the training loop."""

import shutil
import tempfile
import time
from pathlib import Path

import recipes
from figures import interleaved, show

from support.jobs import EXAMPLES, line_of
from support.waiting import eventually


def mark(script: Path, marker: str) -> None:
    """Adds a line by which bare ranks, too, can say that they have arrived."""
    lines = script.read_text().splitlines(keepends=True)
    at = line_of(script, marker) - 1
    indent = lines[at][: -len(lines[at].lstrip())]
    lines.insert(at, f'{indent}print("arrived")  # @arrived\n')
    script.write_text("".join(lines))


def measure(script: Path, args: list[str], rounds: int) -> None:
    def bare() -> float:
        start = time.perf_counter()
        with recipes.bare(script, args) as ranks:
            for rank in ranks:
                rank.expect("arrived")
            return time.perf_counter() - start

    def stock() -> float:
        start = time.perf_counter()
        with recipes.stock(script, args, ["@arrived"]) as sessions:
            eventually(lambda: sum(bool(session.stops) for session in sessions) == recipes.RANKS, 600)
            return time.perf_counter() - start

    def ours() -> float:
        start = time.perf_counter()
        with recipes.ours(script, args, ["@arrived"]) as session:
            session.wait_until(lambda: len(session.stops) == recipes.RANKS)
            return time.perf_counter() - start

    bare()  # Fills the caches.
    show(script.name, interleaved({"bare": bare, "stock debugpy": stock, "dsdebug": ours}, rounds), "s")


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(shutil.copytree(EXAMPLES, Path(scratch, "examples")))
    for name, config, marker in [
        ("train.py", "zero3.json", "@backward"),
        ("finetune.py", "zero2.json", "@loss"),
    ]:
        mark(folder / name, marker)
        measure(folder / name, ["--deepspeed", config], rounds=3)
