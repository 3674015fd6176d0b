"""Tells the user, the editor and the report file why the job died."""

import signal
from collections.abc import Mapping
from dataclasses import asdict

from dsdebug.diagnose.classify import exception_finding, exit_finding, is_follow_on
from dsdebug.diagnose.findings import findings_json, findings_text
from dsdebug.job.lease import Lease
from dsdebug.job.peer import Handlers
from dsdebug.job.state import Job, Process


def first_failure(job: Job) -> Process | None:
    """A rank can notice another's death, and exit, before that death reaches us."""

    def order(process: Process) -> tuple[bool, bool, float]:
        follows = process.exception is not None and is_follow_on(process.exception)
        return process.signalled and process.status in (-15, -9), follows, process.leaving_at or 0

    return min((process for process in job.processes.values() if process.failed), key=order, default=None)


class Reporter:
    def __init__(self, job: Job, lease: Lease) -> None:
        self._job = job
        self._lease = lease
        self.report_file: str | None = None
        self.client_calls: Handlers = {}

    async def watch(self) -> None:
        """Runs for as long as the job does."""

    async def timed_out(self) -> None:
        """A rank is about to end because its collective timed out. It waits for this to return."""

    async def conclude(self, statuses: Mapping[int, int | None], cause: int | None) -> int:
        """Reports on a job whose commands have ended, and returns its status: -N for signal N."""
        culprit = first_failure(self._job)
        findings = []
        if culprit and cause is None:
            output = culprit.tail.decode(errors="replace")
            if culprit.exception:
                findings.append(exception_finding(culprit.exception, [culprit.rank], output))
            else:
                findings.append(exit_finding(culprit.status or 1, [culprit.rank], (), output))
            self._lease.tell_holder(
                "findings", findings=list(map(asdict, findings)), text=findings_text(findings)
            )
            self._job.say(findings_text(findings))
        if self.report_file:
            with open(self.report_file, "w", encoding="utf-8") as file:
                file.write(findings_json(findings) + "\n")
        return job_status(statuses, culprit, cause, planned=self._job.ticket.planned)


def job_status(
    statuses: Mapping[int, int | None], culprit: Process | None, cause: int | None, *, planned: bool
) -> int:
    own = [-signal.SIGKILL if status is None else status for status in statuses.values()]
    if not planned:
        return own[0]
    if not any(own):
        return 0
    if cause is not None:
        return -cause
    status = (statuses.get(culprit.pid) if culprit else None) or next(filter(None, own))
    return 128 - status if status < 0 else status
