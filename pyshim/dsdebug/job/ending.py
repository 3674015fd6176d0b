"""How a job that is ours comes to its end, leaving nothing behind."""

import asyncio
import contextlib
import glob
import math
import os
import signal
import time
from collections.abc import Iterable

from dsdebug.job import linux
from dsdebug.job.children import Children, end_descendants, until
from dsdebug.job.state import Job
from dsdebug.rankset import name_ranks

# As long as DeepSpeed's launcher allows, since a rank may save a checkpoint on SIGTERM.
GRACE_SECONDS = 30.0
# For Stop in the editor, and when the launcher has been killed.
SHORT_GRACE_SECONDS = 3.0
# A rank that waits in C does not notice Ctrl-C.
_INTERRUPT_SECONDS = 2.0


class Ending:
    def __init__(self, job: Job, children: Children) -> None:
        self._job = job
        self._children = children
        self._kill_at = math.inf
        self._terminate_at = math.inf
        self.cause: int | None = None  # The signal that asked for the end, if one did.

    def on_signal(self, number: int, delivered: bool) -> None:
        """`delivered`: it went to the launcher's whole process group, so our children have it."""
        if self._kill_at < math.inf and number == signal.SIGINT:
            self._schedule(0, 0)
        if self.cause is not None:
            return
        self.cause = number
        for process in self._job.live:
            process.signalled = True
        if not delivered:
            linux.send_signal(self._children.running, number)
        self._schedule(_INTERRUPT_SECONDS, GRACE_SECONDS)

    def stop(self) -> None:
        self.cause = self.cause or signal.SIGTERM
        self._schedule(0, SHORT_GRACE_SECONDS)

    def _schedule(self, terminate_in: float, kill_in: float) -> None:
        now = time.monotonic()
        self._terminate_at = min(self._terminate_at, now + terminate_in)
        self._kill_at = min(self._kill_at, now + kill_in)
        self._children.some_ended.set()

    async def wait(self) -> None:
        """Returns when no process of the job is left."""
        children = self._children
        while children.running and self.cause is None and not any(children.statuses.values()):
            await children.some_ended.wait()
            children.some_ended.clear()
        # Ranks that stand in the debugger stay there when another dies, until the user lets them go.
        await until(lambda: self.cause or not any(process.stops for process in self._job.live), math.inf)
        if self.cause is None:
            self._schedule(0, GRACE_SECONDS)
        await self._end_children()
        await end_descendants()

    async def _end_children(self) -> None:
        children = self._children
        await until(lambda: not children.running or time.monotonic() >= self._terminate_at, math.inf)
        if children.running and not (self.cause == signal.SIGTERM and self._all_signalled()):
            children.signal_all(signal.SIGTERM)
        notice = asyncio.get_running_loop().call_later(SHORT_GRACE_SECONDS + 1, self._explain_delay)
        await until(lambda: not children.running or time.monotonic() >= self._kill_at, math.inf)
        notice.cancel()
        if children.running:
            children.signal_all(signal.SIGKILL)
            await until(lambda: not children.running, 10)

    def _all_signalled(self) -> bool:
        """A second SIGTERM would interrupt a rank's handler for the first."""
        return bool(self._job.live) and all(process.signalled for process in self._job.live)

    def _explain_delay(self) -> None:
        left = [process.rank for process in self._job.ranks if not process.ended]
        self._job.say(
            f"dsdebug: waiting up to {self._kill_at - time.monotonic():.0f} s for "
            f"{name_ranks(left) if left else 'the command'} to end. Ctrl-C ends the wait."
        )


def remove_shared_memory(meeting_points: Iterable[str]) -> None:
    """DeepSpeed's CPU backend leaves a file per rank, named after the job's address and port."""
    for meeting_point in set(meeting_points):
        address, _, port = meeting_point.rpartition(":")
        prefix = f"/dev/shm/deepspeed_allreduce_buffer_{os.getuid()}_{address}_{port}_"
        for path in glob.glob(glob.escape(prefix) + "[0-9]*"):
            with contextlib.suppress(OSError):
                os.remove(path)
