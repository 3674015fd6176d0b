"""A torch-free training loop that tests can watch and end, and the processes around it."""

import fcntl
import os
import select
import struct
import termios
import threading
from textwrap import dedent

import psutil

from support.jobs import PYTHON, Running
from support.waiting import eventually

# Each rank notes its pid and its latest step in files, and ends once the file `stop` exists.
LOOP = """
import os, sys, time

rank = int(os.environ["RANK"])

def note(name, value):
    with open(f"{name}{rank}.new", "w") as file:
        file.write(str(value))
    os.replace(f"{name}{rank}.new", f"{name}{rank}")

def train(each_step=lambda step: None):
    note("pid", os.getpid())
    step = 0
    while not os.path.exists("stop"):
        step += 1  # @step
        each_step(step)
        note("step", step)
        time.sleep(0.02)
"""
NOTES_TRACER = """
import threading
def look(step):
    tools = hasattr(sys, "monitoring") and any(map(sys.monitoring.get_events, range(6)))
    tracer = sys.gettrace() or sys.getprofile() or threading.gettrace() or tools
    note("traces", [*filter(None, [tracer]), *threading.enumerate()[1:]])
"""
# Starts two ranks as the simplest of launchers does.
TWO_RANKS = f'for r in 0 1; do RANK=$r WORLD_SIZE=2 "{PYTHON}" train.py & done; wait'


class Training:
    def __init__(self, folder):
        self.folder = folder
        self.script = folder / "train.py"

    def write(self, body="train()"):
        self.script.write_text(LOOP + dedent(body) + "\n")
        return self.script

    def noted(self, name, rank):
        path = self.folder / f"{name}{rank}"
        eventually(path.exists, explain=lambda: f"no {path}")
        return path.read_text()

    def pids(self, ranks=2):
        return [int(self.noted("pid", rank)) for rank in range(ranks)]

    def goes_on(self, *ranks, steps=3):
        for rank in ranks or (0, 1):
            goal = int(self.noted("step", rank)) + steps
            eventually(lambda rank=rank, goal=goal: int(self.noted("step", rank)) >= goal)

    def runs_untraced(self):
        """For a script that calls `look` of NOTES_TRACER at each step."""
        self.goes_on()

        def traces():
            return [self.noted("traces", rank) for rank in (0, 1)]

        eventually(lambda: traces() == ["[]", "[]"], explain=traces)

    def stop(self):
        (self.folder / "stop").touch()


def supervisor_of(running):
    def find():
        children = psutil.Process(running.pid).children()
        return next((child.pid for child in children if "supervise" in child.cmdline()), None)

    return eventually(find)


class Shell(Running):
    """An interactive bash on a real terminal, with job control."""

    PROMPT = "ready> "

    def __init__(self, cwd):
        self._screen, keyboard = os.openpty()
        self._shown = bytearray()
        self.resize(24, 100)
        super().__init__(
            ["setsid", "--ctty", "--wait", "bash", "--norc", "--noprofile", "--noediting", "-i"],
            cwd,
            {"PS1": self.PROMPT, "HISTFILE": "", "TERM": "xterm"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), keyboard),
        )
        os.close(keyboard)
        self._open = True
        self._reader = threading.Thread(target=self._watch, daemon=True)
        self._reader.start()
        self.expect(self.PROMPT)

    def _watch(self):
        while self._open:
            if select.select([self._screen], [], [], 0.05)[0]:
                try:
                    self._shown += os.read(self._screen, 1 << 16)
                except OSError:
                    return

    @property
    def output(self):
        return self._shown.decode(errors="replace")

    def type(self, text):
        os.write(self._screen, text.encode())

    def resize(self, rows, columns):
        fcntl.ioctl(self._screen, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def hang_up(self):
        if self._open:
            self._open = False
            self._reader.join()
            os.close(self._screen)

    def close(self):
        self.hang_up()
        self.wait()
        super().close()
