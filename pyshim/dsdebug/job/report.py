"""Tells the user, the editor and the report file why the job died or stands still."""

import asyncio
import contextlib
import math
import os
import signal
import stat
import time
from collections.abc import Awaitable, Hashable, Mapping, Sequence
from dataclasses import asdict, replace

from dsdebug.diagnose import deaths, hangs, launches
from dsdebug.diagnose.findings import Finding, findings_json, findings_text
from dsdebug.diagnose.live import HostSnapshot, Survey
from dsdebug.job import linux
from dsdebug.job.children import until
from dsdebug.job.evidence import read_snapshot
from dsdebug.job.lease import Lease
from dsdebug.job.outsiders import Outsiders, recent_errors
from dsdebug.job.peer import Handlers
from dsdebug.job.protocol import Json
from dsdebug.job.remote import other_hosts
from dsdebug.job.snapshots import survey_hosts
from dsdebug.job.state import Job, Process
from dsdebug.job.witness import Witness, read_tail

# Most jobs are over this soon after a death, and then one report, at the end, is enough.
_WIND_DOWN_SECONDS = 1.2
# A rank that has raised can hang on its way out.
_EXIT_SECONDS = 5.0
# How long a supervisor that only watches leaves it to the launching one.
_DEFER_SECONDS = 2.5
_LONGEST_LOOK_SECONDS = 10.0
_BUILD_NOTICE_SECONDS = 10.0
# A process with no hook has had the time to show that it will not join.
_JOIN_SECONDS = 5.0
_MAX_FINDINGS = 50


class Reporter:
    """Owns the findings. A failure is told once when it happens, and again at the end if output followed."""

    def __init__(self, job: Job, lease: Lease) -> None:
        self._job = job
        self._lease = lease
        self._witness = Witness(job)
        self._outsiders = Outsiders(job.ticket.job)
        self._is_launching = False
        self._printed_from = _printed_bytes()
        self._tasks: set[asyncio.Future[None]] = set()
        self._heard: dict[str, HostSnapshot] = {}  # Other hosts, whose supervisors may since have gone.
        self._relieved_at = -math.inf  # When a launching supervisor last asked us, in order to report.
        self._warnings: list[Finding] = []
        self._earlier: list[Finding] = []  # The failures of runs that a later one has replaced.
        self._new_run()
        self.report_file: str | None = None
        self.client_calls: Handlers = {"snapshot": self._snapshot}
        job.observers.append(self._on_change)

    def _new_run(self) -> None:
        self._run = self._job.run
        self._failure: list[Finding] = []
        self._screen_mark: Hashable = None
        self._noticed: asyncio.Future[None] | None = None
        self._standstill: list[Finding] = []
        self._stall: set[str] = set()  # What has been said of the present stall.
        self._builds: set[str] = set()
        self._explaining: asyncio.Future[None] | None = None

    def _snapshot(self, reporting: bool = False) -> Awaitable[Json]:
        if reporting:
            self._relieved_at = time.monotonic()
        return self._witness.snapshot()

    async def _survey(self, *, far: bool = True) -> Survey:
        own = asyncio.ensure_future(self._witness.snapshot())
        others = Survey(())
        if self._is_launching and far:
            async with other_hosts(self._job) as (hosts, problems):
                others = await survey_hosts(hosts, problems, reporting=True)
        self._heard.update({host.host: host for host in others.hosts})
        # Of a host that has fallen silent, only the ends of ranks are still true.
        silent = [host for host in self._heard.values() if host not in others.hosts]
        over = [replace(host, ranks=tuple(rank for rank in host.ranks if rank.is_leaving)) for host in silent]
        return Survey((read_snapshot(await own), *others.hosts, *over), others.problems)

    def _start(self, work: Awaitable[None]) -> asyncio.Future[None]:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def watch(self) -> None:
        """Runs for as long as the job does."""
        self._is_launching = self._job.has_terminal
        try:
            await asyncio.gather(self._weigh(), self._watch_for_stalls(), self._watch_for_outsiders())
        finally:
            for task in self._tasks:
                task.cancel()

    async def _weigh(self) -> None:
        while True:
            await asyncio.sleep(max(0.25, len(self._job.processes) / 50))
            self._witness.weigh()

    async def _watch_for_stalls(self) -> None:
        limit = self._job.ticket.hang_after
        limit = limit if self._is_launching else 1.5 * limit + 2 * _DEFER_SECONDS
        interval = min(max(limit / 6, 0.2), _LONGEST_LOOK_SECONDS)
        surveyed_at = time.monotonic()
        while True:
            asleep_at = time.monotonic()
            await asyncio.sleep(interval)
            if time.monotonic() - asleep_at > 2 * interval + 1:  # The whole job was frozen, and we with it.
                self._witness.restart_clocks()
            await self._witness.look()
            now, still = time.monotonic(), self._witness.still_for
            if self._noticed and not self._noticed.done():
                continue
            if has_moved := still is not None and still < limit:
                self._stall = set()
                self._standstill = self._standstill if self._noticed else []
            # Asking other hosts costs a login to each, and a rank that holds the GIL gets a signal.
            is_due = not has_moved and now - surveyed_at >= limit / 2 and (still is None or not self._stall)
            has_long_build = self._witness.take_long_build(min(limit, _BUILD_NOTICE_SECONDS))
            is_ours = self._is_launching or now - self._relieved_at > 2 * limit
            if (is_due or has_long_build) and is_ours and not self._failure:
                surveyed_at = now
                self._warn_of_stall(hangs.hang_findings(await self._survey(), limit))

    def _warn_of_stall(self, findings: list[Finding]) -> None:
        for build in findings:
            if build.severity == "info" and build.summary not in self._builds:
                self._builds.add(build.summary)
                self._job.say(findings_text([build]))
        faults = self._standstill = [finding for finding in findings if finding.severity != "info"]
        if not self._is_launching:  # It sees one host's ranks, which is enough only if the fault is there.
            faults = [finding for finding in faults if finding.ranks or finding.severity == "error"]
        if fresh := [finding for finding in faults if finding.id not in self._stall]:
            self._keep(fresh)
            hint = f"  The job is left running. `dsdebug stacks {self._job.ticket.job}` shows every rank."
            self._tell(fresh, hint)
        self._stall = {finding.id for finding in faults}

    async def _watch_for_outsiders(self) -> None:
        """Until a rank joins. Ever more rarely, since a script may prepare its data for hours."""
        job, outsiders = self._job, self._outsiders
        since, launchers, seen_at = time.monotonic(), job.launchers, math.inf
        while self._is_launching and not job.ticket.planned and not job.processes:
            if launchers is not job.launchers:
                since, launchers = time.monotonic(), job.launchers
            outsiders.scan()
            seen_at = (
                min(seen_at, time.monotonic()) if outsiders.saw_rank and outsiders.obstacles else math.inf
            )
            if time.monotonic() - seen_at > _JOIN_SECONDS:
                self._keep(found := self._unjoined(Survey(())))
                return self._tell(found)
            await asyncio.sleep(min(max((time.monotonic() - since) / 30, 0.1), _LONGEST_LOOK_SECONDS))
        return None

    def _on_change(self, process: Process) -> None:
        if self._run != self._job.run:
            self._close_run()
        is_failing = process.role == "rank" and (process.failed or process.exception is not None)
        if is_failing and not self._failure and (self._noticed is None or self._noticed.done()):
            self._noticed = self._start(self._report_promptly())

    async def _report_promptly(self) -> None:
        """For a job that outlives a rank: a wrapper goes on, or the others are slow to end or paused."""
        job, noticed_at = self._job, time.monotonic()
        wait = _WIND_DOWN_SECONDS if self._is_launching else _DEFER_SECONDS
        await until(lambda: any(rank.failed for rank in job.ranks), _EXIT_SECONDS)
        # Once the command has left the job in the background, no report follows at its end.
        await until(lambda: job.is_paused or (self._is_launching and not job.has_terminal), wait)
        if not self._is_launching and self._relieved_at > noticed_at:
            return
        survey = await self._survey()
        first = deaths.in_order_of_failure(survey.ranks, planned=job.ticket.planned)[:1]
        if first and not first[0].signalled and not job.asked_to_end_by:
            self._fail(self._death_findings(survey))

    def _close_run(self) -> None:
        """A launcher has started its ranks again, or a script its next job."""
        if self._noticed:
            self._noticed.cancel()
        self._start(self._report_replaced(self._job.replaced, self._failure, self._standstill))
        self._heard.clear()
        self._new_run()

    async def _report_replaced(
        self, ranks: list[Process], told: list[Finding], standstill: list[Finding]
    ) -> None:
        survey = Survey((read_snapshot(await self._witness.snapshot(ranks)),))
        self._witness.forget_all_but(self._job.ranks)
        found = told or deaths.death_findings(survey, planned=False, standstill=standstill)
        note = "This was in an earlier run; ranks were started again after it."
        earlier = (replace(one, severity="warning", evidence=(*one.evidence, note)) for one in found)
        self._earlier = [*self._earlier, *earlier][-_MAX_FINDINGS:]
        if found and not told and self._is_launching:
            self._tell(found)
        self._write()

    def timed_out(self) -> Awaitable[None]:
        """A rank is about to end because its collective timed out. It waits while we look at the others."""

        async def explain() -> None:
            self._standstill = hangs.standstill_findings(await self._survey()) or self._standstill

        self._explaining = self._explaining or self._start(explain())
        return asyncio.shield(self._explaining)

    def _death_findings(self, survey: Survey) -> list[Finding]:
        return deaths.death_findings(survey, planned=self._job.ticket.planned, standstill=self._standstill)

    def _unjoined(self, survey: Survey) -> list[Finding]:
        outsiders, launcher = self._outsiders, self._launcher()
        if self._job.processes or survey.ranks or not (launcher or outsiders.saw_rank or outsiders.obstacles):
            return []
        return [launches.unjoined_finding(launcher, outsiders.obstacles, survey.unheard)]

    def _launcher(self) -> str | None:
        names = (*self._job.launchers, self._outsiders.launcher)
        return next((name for name in names if name and not name.startswith("dsdebug")), None)

    async def conclude(self, statuses: Mapping[int, int | None], cause: int | None) -> int:
        """Reports on a job whose commands have ended, and returns its status: -N for signal N."""
        if self._noticed:
            self._noticed.cancel()
        culprit = None
        try:
            culprit = None if cause else await self._conclude(next(filter(None, statuses.values()), 0))
        except Exception as error:  # The job's status must reach its caller all the same.
            self._job.say(f"dsdebug: could not make the job's report: {error!r}")
        self._write()
        return job_status(statuses, culprit, cause, planned=self._job.ticket.planned)

    async def _conclude(self, status: int) -> int | None:
        """The pid of the rank that failed first."""
        # A clean end is not worth a login to each host.
        survey = await self._survey(far=bool(status or self._noticed or not self._job.ranks))
        findings = self._death_findings(survey)
        is_told = any(finding.id == "no-ranks-joined" for finding in self._warnings)
        may_yet_join = bool(survey.problems or linux.descendants(os.getpid()))
        if not findings and not is_told and (self._outsiders.obstacles or not (status or may_yet_join)):
            self._keep(unjoined := self._unjoined(survey))
            self._tell(unjoined)
        if not findings and status and not deaths.was_interrupted(survey.ranks, status):
            output = "" if self._printed_from is None else read_tail("/proc/self/fd/2", self._printed_from)
            errors = recent_errors(self._job.folder)
            findings = launches.command_findings(status, self._launcher(), survey, errors, output)
        self._fail(findings)
        failed = deaths.in_order_of_failure(survey.ranks, planned=self._job.ticket.planned)
        return failed[0].pid if failed else None

    def _fail(self, findings: list[Finding]) -> None:
        if not findings:
            return
        is_news = [(one.id, one.ranks) for one in findings] != [(one.id, one.ranks) for one in self._failure]
        self._failure = findings
        self._write()
        if is_news:
            self._tell(findings)
        elif self._screen_mark is None or self._screen_mark != self._mark_screen():
            self._job.say(findings_text(findings))
        self._screen_mark = self._mark_screen()

    def _mark_screen(self) -> Hashable:
        """A value that changes when the job prints; None if we cannot tell."""
        if self._job.ticket.planned:
            return tuple(hash(bytes(rank.tail)) for rank in self._job.ranks)
        return _printed_bytes()

    def _keep(self, warnings: Sequence[Finding]) -> None:
        self._warnings = [*self._warnings, *warnings][-_MAX_FINDINGS:]
        self._write()

    def _tell(self, findings: Sequence[Finding], *hints: str) -> None:
        if findings:
            text = findings_text(findings)
            self._lease.tell_holder("findings", findings=list(map(asdict, findings)), text=text)
            self._job.say("\n".join([text, *hints]))

    def _write(self) -> None:
        if not self.report_file:
            return
        # The warning of a stall that went on to end the job is part of that failure.
        told = {(finding.id, finding.ranks) for finding in self._failure}
        warnings = [finding for finding in self._warnings if (finding.id, finding.ranks) not in told]
        try:
            with open(self.report_file, "w", encoding="utf-8") as file:
                file.write(findings_json([*self._failure, *self._earlier, *warnings]) + "\n")
        except OSError as error:
            self._job.say(f"dsdebug: cannot write the report {self.report_file}: {error.strerror}.")


def _printed_bytes() -> int | None:
    """The size of our stderr, which a command of the user's shares, if it is a file."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((found := os.fstat(2)).st_mode):
            return found.st_size
    return None


def job_status(
    statuses: Mapping[int, int | None], culprit: int | None, cause: int | None, *, planned: bool
) -> int:
    """`culprit` is the pid of the rank that failed first."""
    own = [-signal.SIGKILL if status is None else status for status in statuses.values()]
    if not planned:
        return own[0]
    if not any(own):
        return 0
    if cause is not None:
        return -cause
    status = (statuses.get(culprit) if culprit else None) or next(filter(None, own))
    return 128 - status if status < 0 else status
