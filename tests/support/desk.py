"""A user who sits at one host of a cluster, with a terminal and an editor there."""

import json
import shlex
import textwrap

import psutil

from support.jobs import DSDEBUG, PYTHON
from support.waiting import eventually

# Ranks with no torch. Each adds a byte to `beats-RANK` at every step, until the file `done` appears.
COUNTING = """
    import os, socket, time

    rank, host = int(os.environ["RANK"]), socket.gethostname()
    with open(f"beats-{rank}", "ab", buffering=0) as beats:
        while not os.path.exists("done"):
            beats.write(b".")  # @beat
            time.sleep(0.02)  # @rest
"""


def login_launcher(folder, script, hosts=("node1", "node2"), slots=1):
    """A command that starts ranks over ssh as DeepSpeed's runner does, without its seconds of imports."""
    launcher = folder / "launch.sh"
    launcher.write_text(
        textwrap.dedent(f"""
            exports=$(for name in ${{!PYTHON@}}; do printf 'export %s=%q; ' "$name" "${{!name}}"; done)
            exports+="export WORLD_SIZE={len(hosts) * slots} MASTER_ADDR={hosts[0]} MASTER_PORT=29500; "
            first=0
            for host in {shlex.join(hosts)}; do
                ssh -n "$host" "$exports cd {folder}; for rank in {{$first..$((first + {slots - 1}))}}; do
                    RANK=\\$rank {PYTHON} -u {script} & ranks+=(\\$!); done
                    for pid in \\${{ranks[@]}}; do wait \\$pid || status=1; done; exit \\$status" &
                logins+=($!)
                first=$((first + {slots}))
            done
            for pid in "${{logins[@]}}"; do wait "$pid" || status=1; done
            exit $status
        """)
    )
    return ["bash", str(launcher)]


def processes_on(host, *words):
    """Those that a login started, whose command line has all these words, as seen from outside the host."""
    found = []
    for process in psutil.Process(host.pid).children(recursive=True):
        try:
            if set(map(str, words)) <= set(process.cmdline()):
                found.append(process)
        except psutil.Error:
            continue
    return found


class Desk:
    def __init__(self, host, terminal, editor):
        self.host = host
        self.folder = terminal.cwd
        self._terminal = terminal
        self._editor = editor

    def start(self, *args, on=None, env=None):
        return self._terminal.spawn(*(on or self.host).command([*DSDEBUG, *args], cwd=self.folder, env=env))

    def run(self, *args, **options):
        return self.start(*args, **options).wait()

    def job(self, ranks, *flags, state="running"):
        """The one job that `jobs` lists with these flags, once that many ranks are in that state."""
        listings = []

        def ready():
            listings.append(listing := self.run("jobs", "--json", *flags))
            jobs = json.loads(listing.stdout or "[]")
            return (
                len(jobs) == 1
                and [rank["state"] for rank in jobs[0]["ranks"]].count(state) == ranks
                and jobs[0]
            )

        return eventually(ready, explain=lambda: listings[-1].output)

    def begin(self, request, env=None, **config):
        """Up to the `initialized` event."""
        session = self._editor.open(self.host.command([*DSDEBUG, "dap"], cwd=self.folder, env=env))
        session.request(request, type="deepspeed", **config)
        session.wait_for_event("initialized")
        return session

    def beats(self, rank):
        path = self.folder / f"beats-{rank}"
        return path.stat().st_size if path.exists() else 0

    def expect_progress(self, *ranks):
        before = {rank: self.beats(rank) for rank in ranks}
        eventually(lambda: all(self.beats(rank) > before[rank] + 3 for rank in ranks))
