"""Jobs that are run for their reports."""

import json
import textwrap
from pathlib import Path

import psutil

from support.waiting import eventually

PRELUDE = """\
import argparse, ctypes, os, signal, subprocess, sys, time
RANK = int(os.environ.get("RANK", 0))
def await_file(name):
    while not os.path.exists(name): time.sleep(0.02)
def meet():
    open(f"here-{RANK}", "w").close()
    for other in range(int(os.environ["WORLD_SIZE"])): await_file(f"here-{other}")
"""
# Starts ranks and ends the rest when one fails, as any launcher does, without the cost of importing torch.
LAUNCHER = """\
import os, subprocess, sys, time
count, *command = sys.argv[1:]
ranks = [
    subprocess.Popen(command, env={**os.environ, "RANK": str(n), "LOCAL_RANK": str(n), "WORLD_SIZE": count})
    for n in range(int(count))
]
while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
    time.sleep(0.1)
for rank in ranks:
    rank.terminate()
    rank.wait()
print("launcher: done", file=sys.stderr)
sys.exit(any(statuses))
"""


class Jobs:
    def __init__(self, terminal):
        self.terminal = terminal
        self.folder = Path(terminal.cwd)
        self.script = self.folder / "train.py"
        self.report = self.folder / "report.json"
        (self.folder / "launch.py").write_text(LAUNCHER)

    def write(self, source):
        self.script.write_text(PRELUDE + textwrap.dedent(source), encoding="utf-8")

    def run(self, source, ranks=3, options=(), **popen):
        self.write(source)
        words = ["--report", self.report, *options, "--num_gpus", ranks, self.script]
        return self.terminal.start(*words, **popen)

    def exec(self, source, line="python launch.py 3 python train.py", options=(), **popen):
        self.write(source)
        words = ["exec", "--report", self.report, *options, "--", "bash", "-c", line]
        return self.terminal.start(*words, **popen)

    def touch(self, name):
        (self.folder / name).touch()

    def await_files(self, *names):
        eventually(lambda: all((self.folder / name).exists() for name in names))

    @property
    def findings(self):
        return json.loads(self.report.read_text())["findings"]

    def stacks(self):
        answer = self.terminal.run("stacks", "--json")
        assert answer.status == 0, answer.output
        return json.loads(answer.stdout)

    def rank_pids(self, job):
        children = psutil.Process(job.pid).children(recursive=True)
        return {int(child.environ()["RANK"]): child.pid for child in children if "RANK" in child.environ()}


def verdicts(findings):
    return [(finding["id"], finding["ranks"]) for finding in findings]


def words(finding):
    return "\n".join([finding["summary"], *finding["evidence"], *finding["advice"]])


def ends_with_report(job, finding):
    return job.stderr.rstrip().endswith(finding["advice"][-1])
