"""Measures how long the editor waits for a frame full of tensors, and what the rank spends in memory.

Usage: python benchmarks/values.py [REPEATS]

Each figure is one `variables` request, from a DAP client through the adapter to a real rank and back.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.dap import Editor

TARGET_MS = 300
PLAIN = """
import resource, torch

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024

def hold(**values):
    space = {}
    exec(f"def frame({', '.join(values)}, stop): stop()", space)
    space["frame"](**values, stop=stop)

def stop():
    pass  # @stop

hold(**{f"t{index}": torch.randn(64, 64) for index in range(1000)})
hold(**{f"t{index}": each for index, each in enumerate(torch.ones(1000, 512, 512))})
hold(tensors=[torch.randn(64, 64) for _ in range(1000)])
huge = torch.ones(16384, 16384)
hold(huge=huge)
hold(huge=huge.t())
"""
PLAIN_FRAMES = (
    "1,000 tensors of 16 KB",
    "1,000 tensors of 1 MB",
    "a list of 1,000 tensors",
    "one tensor of 1 GB",
    "the same, transposed",
)
ZERO = """
import deepspeed, torch

def main():
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(150)))
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10000}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    optimizer = torch.optim.Adam(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    parameters = dict(model.named_parameters())
    torch.distributed.destroy_process_group()  # @stop

main()
"""


def launch(editor, source, ranks):
    script = editor.folder / f"ranks{ranks}.py"
    script.write_text(source)
    session = editor.launch(program=str(script), launcherArgs=["--num_gpus", str(ranks)], justMyCode=False)
    session.break_at(script, "@stop")
    return session.start()


def rank_cpu_ms(session):
    """Repeats better than the time on the clock does, on a shared machine."""
    return float(session.evaluate("__import__('time').process_time()")) * 1000


def measure(name, session, value, repeats, *, has_target=True):
    times, cpu = [], rank_cpu_ms(session)
    for _ in range(repeats):
        started = time.perf_counter()
        rows = session.children(value)
        times.append((time.perf_counter() - started) * 1000)
    cpu = (rank_cpu_ms(session) - cpu) / repeats
    if not any(" mean=" in row["value"] for row in rows.values()):
        sys.exit(f"{name}: no tensor was shown")
    median, cut = statistics.median(times), sum("scanned" in row["value"] for row in rows.values())
    verdict = "" if not has_target else "  within target" if median < TARGET_MS else "  OVER TARGET"
    timing = f"first {times[0]:4.0f} ms  median {median:4.0f} ms  rank CPU {cpu:4.0f} ms"
    print(f"{name:<32}{timing} {cut:4} cut short{verdict}", flush=True)
    return rows


def main(repeats=5):
    with tempfile.TemporaryDirectory() as folder, Editor(Path(folder)) as editor:
        session = launch(editor, PLAIN, 1)
        for name in PLAIN_FRAMES:
            session.wait_for_stops(1)
            before = int(session.evaluate("peak()"))
            rows = measure(name, session, session.scope(depth=1), repeats)
            if "huge" in rows:
                print(f"  {rows['huge']['value']}")
                measure("  expanded, for exact figures", session, rows["huge"], 1, has_target=False)
                print(f"  the rank's peak memory grew by {int(session.evaluate('peak()')) - before} MiB")
            session.resume()
        session.finish()

        session = launch(editor, ZERO, 2)
        session.wait_for_stops(2)
        rows = measure("a frame with a ZeRO-3 model", session, session.scope(), repeats)
        measure("its 300 parameters, on 2 ranks", session, rows["parameters"], repeats)
        session.resume()
        session.finish()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
