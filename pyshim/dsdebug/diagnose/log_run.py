"""The evidence about one run in a log, and the verdict on it: causes first, with their effects folded in."""

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from dsdebug.diagnose.classify import (
    Diagnosis,
    diagnose_exception,
    diagnose_exit,
    is_follow_on,
    known_diagnosis,
    signal_of,
)
from dsdebug.diagnose.failures import FAILURES, OP_MISSING
from dsdebug.diagnose.findings import Finding
from dsdebug.diagnose.log_timeouts import Waits
from dsdebug.diagnose.log_tracebacks import LoggedError
from dsdebug.diagnose.raised import Frame, Raised, quote
from dsdebug.rankset import name_ranks

MAX_FINDINGS = 50
MAX_BUILD_OUTPUT = 200_000

# A launcher's or a driver script's own exception, which says only that its child failed.
_WRAPPER = re.compile(
    r"^[\w.]*(?:ChildFailedError|ProcessRaisedException|ProcessExitedException|SignalException)\b"
    r"|^[\w.]*CalledProcessError: Command (?!'\['(?:ninja|which)')|exited with non-zero status"
)
_NO_RANK_NOTES = {
    "return code": "That names no rank: the launcher prints the last rank's command whichever died.",
    "local_rank": "That is its number on its own host; the rank is in the table that torchrun prints next.",
    "": "The log does not say which rank.",
}
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
SIGNALS_BY_DESCRIPTION = {
    "Killed": signal.SIGKILL,
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Aborted": signal.SIGABRT,
    "Illegal instruction": signal.SIGILL,
}
UNCHECKED_LOCK = replace(
    FAILURES["stale-build-lock"],
    severity="warning",
    summary="{who} was waiting for the build lock of {op}. A log cannot show whether the build was alive.",
    advice=(
        "run `dsdebug doctor`: it looks for a live builder, and prints the command that removes a stale "
        "lock.",
    ),
)


@dataclass
class Sighting:
    """One thing, seen on one rank or on several."""

    line: int
    diagnosis: Diagnosis
    ranks: set[int] = field(default_factory=set)

    def finding(self, *more_evidence: str) -> Finding:
        evidence = (*self.diagnosis.evidence, *more_evidence)
        blamed = () if self.diagnosis.row.reported_by_victim else self.ranks
        return replace(self.diagnosis, evidence=evidence).finding(blamed)


@dataclass
class Exit:
    """How processes ended, by signal or else by status."""

    line: int
    status: int
    words: str
    ranks: set[int] = field(default_factory=set)
    frames: tuple[Frame, ...] = ()


def _known(*ranks: int | None) -> set[int]:
    return {rank for rank in ranks if rank is not None}


def _is_wrapper(error: LoggedError) -> bool:
    return error.source.rank is None and _WRAPPER.search(error.raised.text) is not None


def is_effect(error: LoggedError) -> bool:
    """Whether this error can trail a failure, and so is no sign of a new one."""
    return error.ignored or _is_wrapper(error) or is_follow_on(error.raised)


@dataclass
class Run:
    world_size: int | None = None
    hosts: int | None = None
    successes: int = 0
    ranks_by_pid: dict[int, int] = field(default_factory=dict)
    causes: dict[str, Sighting] = field(default_factory=dict)
    exits: dict[int, Exit] = field(default_factory=dict)
    follow_on: LoggedError | None = None
    victims: set[int | None] = field(default_factory=set)
    wrapper: LoggedError | None = None
    oom_proof: Sighting | None = None
    waits: Waits = field(default_factory=Waits)
    build_output: str = ""
    failed_build_line: int = 0
    left_out: int = 0
    # Where a wrapper says that it sent the ranks' output.
    inner_log: str = ""

    @property
    def succeeded(self) -> bool:
        """Every rank ended well, so the job handled whatever errors it logged."""
        return self.successes >= (self.world_size or 1) and not self.exits

    @property
    def has_cause(self) -> bool:
        return bool(self.causes) or any(diagnose_exit(status).row.signal for status in self.exits)

    @property
    def has_failed(self) -> bool:
        return bool(self.causes or self.exits or self.follow_on or self.wrapper or self.failed_build_line)

    def add_build_output(self, text: str) -> None:
        if len(self.build_output) < MAX_BUILD_OUTPUT:
            self.build_output += text + "\n"

    def add_cause(self, line: int, diagnosis: Diagnosis, rank: int | None) -> None:
        key = diagnosis.key
        if diagnosis.row.id == "exception" and not dict(diagnosis.details)["where"]:
            key += re.sub(r"\d+", "", diagnosis.evidence[0])
        if key not in self.causes and len(self.causes) >= MAX_FINDINGS:
            # The first failures and the very last say the most.
            self.causes.popitem()
            self.left_out += 1
        sighting = self.causes.setdefault(key, Sighting(line, diagnosis))
        sighting.line = min(sighting.line, line)
        sighting.ranks |= _known(rank)

    def add_exit(
        self, line: int, status: int, words: str, rank: int | None = None, frames: tuple[Frame, ...] = ()
    ) -> None:
        number = signal_of(status)
        ending = self.exits.setdefault(-number if number else status, Exit(line, status, words))
        ending.ranks |= _known(rank)
        ending.frames = ending.frames or frames

    def add_oom_proof(self, line: int, words: str, pid: int | None) -> None:
        diagnosis = Diagnosis(FAILURES["host-oom"], evidence=(quote(words),))
        self.oom_proof = self.oom_proof or Sighting(line, diagnosis)
        self.oom_proof.ranks |= _known(self.ranks_by_pid.get(pid or 0))

    def add_error(self, error: LoggedError) -> None:
        raised, rank = error.raised, error.source.rank
        if error.is_crash:
            status = -SIGNALS_BY_DESCRIPTION[raised.type]
            self.add_exit(error.line, status, f"Fatal Python error: {raised.type}", rank, raised.frames)
        elif is_follow_on(raised):
            if error.has_traceback or rank is not None or OP_MISSING.search(raised.text) or self.has_failed:
                self.follow_on = min(self.follow_on or error, error, key=lambda seen: seen.line)
                self.victims.add(rank)
        elif raised.type == "KeyboardInterrupt":
            if any(frame.file.endswith("file_baton.py") for frame in raised.frames):
                evidence = (f"It was interrupted at {raised.frames[-1]}.",)
                self.add_cause(error.line, Diagnosis(UNCHECKED_LOCK, evidence=evidence), None)
        elif _is_wrapper(error):
            self.wrapper = self.wrapper or error
        elif not error.ignored:
            self._add_exception(error)

    def _add_exception(self, error: LoggedError) -> None:
        raised, rank = error.raised, error.source.rank
        diagnosis = diagnose_exception(raised, self.build_output)
        if error.tangled:
            unplaced = diagnose_exception(replace(raised, frames=()), self.build_output)
            if unplaced.row.id == diagnosis.row.id:
                diagnosis = unplaced
            else:
                diagnosis = Diagnosis(
                    diagnosis.row, (("error", raised.type), ("where", "")), unplaced.evidence[:1]
                )
        if diagnosis.row.id != "exception" or error.has_traceback or rank is not None:
            self.waits.read(raised.text, rank)
            self.add_cause(error.line, diagnosis, rank)

    def verdict(self) -> list[tuple[int, Finding]]:
        """Each finding with its line in the log, the root cause first."""
        if self.succeeded:
            return []
        causes = self._own_causes()
        causes += self._deaths(causes)
        first = min(
            (cause.line for cause in causes if not cause.diagnosis.row.reported_by_victim), default=None
        )
        is_killed = any(cause.diagnosis.row.signal for cause in causes)
        # Waiting in vain is an effect if something went wrong before it. Deaths are logged late.
        waited = [
            cause
            for cause in causes
            if cause.diagnosis.row.reported_by_victim
            and first is not None
            and (first < cause.line or is_killed)
        ]
        causes = sorted((cause for cause in causes if cause not in waited), key=lambda cause: cause.line)
        causes = causes or self._last_resort()
        if self.world_size == 1:
            for cause in causes:
                cause.ranks.add(0)
        found: list[tuple[int, Finding]] = []
        for cause in causes:
            finding = cause.finding(*(() if found else self._effects(cause, waited)))
            if finding.id in ("rank-behind", "collective-mismatch"):
                finding = self.waits.refine(finding, self.world_size if self.hosts == 1 else None)
            found.append((cause.line, finding))
        return found

    def _own_causes(self) -> list[Sighting]:
        causes = sorted(self.causes.values(), key=lambda cause: cause.line)
        builds = [cause for cause in causes if cause.diagnosis.row.id == "op-build-failed"]
        if self.failed_build_line and not builds and (found := self._build_failure("ninja: build stopped")):
            causes.append(Sighting(self.failed_build_line, found))
        # ninja's own error, parted from torch's by interleaving, and a mismatch's timeouts add nothing.
        named = [build for build in builds if "op" in dict(build.diagnosis.details)]
        causes = [cause for cause in causes if not named or cause in named or cause not in builds]
        if any(cause.diagnosis.row.id == "collective-mismatch" for cause in causes):
            causes = [cause for cause in causes if cause.diagnosis.row.id != "rank-behind"]
        # torchrun lists the ranks that exited with an error, which places a lone unsigned traceback.
        if len(causes) == 1 and not causes[0].ranks and None not in self.victims:
            failed = {rank for status, ending in self.exits.items() if status > 0 for rank in ending.ranks}
            causes[0].ranks = failed - self.victims
        return causes

    def _build_failure(self, words: str) -> Diagnosis | None:
        return known_diagnosis(words, output=self.build_output)

    def _deaths(self, causes: list[Sighting]) -> list[Sighting]:
        deaths = []
        for status, ending in self.exits.items():
            diagnosis = diagnose_exit(status, ending.frames)
            if diagnosis.row.signal == signal.SIGKILL and self.oom_proof:
                self.oom_proof.ranks |= ending.ranks
            elif diagnosis.row.signal and not any(
                cause.diagnosis.row.id == diagnosis.row.id for cause in causes
            ):
                deaths.append(self._exit_sighting(ending))
        if self.oom_proof:
            # A data worker that was killed is the same event as the proof.
            for cause in [cause for cause in causes if cause.diagnosis.row.id == "killed"]:
                self.oom_proof.ranks |= cause.ranks
                causes.remove(cause)
            deaths.append(self.oom_proof)
        return deaths

    def _exit_sighting(self, ending: Exit) -> Sighting:
        diagnosis = diagnose_exit(ending.status, ending.frames)
        evidence = [quote(ending.words), *diagnosis.evidence]
        if not ending.ranks and self.world_size != 1:
            evidence.append(next(note for words, note in _NO_RANK_NOTES.items() if words in ending.words))
        return Sighting(
            ending.line, replace(diagnosis, evidence=tuple(evidence)), ending.ranks - self.victims
        )

    def _last_resort(self) -> list[Sighting]:
        """The log shows effects alone."""
        for ending in self.exits.values():
            if ending.status != 1 and signal_of(ending.status) not in _STOP_SIGNALS:
                return [self._exit_sighting(ending)]
        if self.follow_on:
            return [Sighting(self.follow_on.line, self._effect_alone(self.follow_on.raised))]
        if self.wrapper and self.wrapper.has_traceback and "CalledProcessError" in self.wrapper.raised.type:
            diagnosis = diagnose_exception(self.wrapper.raised)
            row = replace(
                diagnosis.row, summary="a command failed{where}.", advice=FAILURES["exit-status"].advice
            )
            return [Sighting(self.wrapper.line, replace(diagnosis, row=row))]
        endings = sorted(self.exits.values(), key=lambda ending: ending.status != 1)
        return [
            self._exit_sighting(ending) for ending in endings if signal_of(ending.status) != signal.SIGINT
        ][:1]

    def _effect_alone(self, raised: Raised) -> Diagnosis:
        evidence = (quote(raised.text.partition("\n")[0]),)
        if OP_MISSING.search(raised.text):
            summary = "an op is missing because its build failed earlier, or on another rank."
            build = self._build_failure("ninja: build stopped")
            if build and len(build.evidence) > 1:
                return replace(build, evidence=(*evidence, *build.evidence[1:]))
            return Diagnosis(replace(FAILURES["op-build-failed"], summary=summary), evidence=evidence)
        summary = "ranks lost contact with another rank, whose own failure is not in this log."
        row = replace(FAILURES["exception"], summary=summary, advice=FAILURES["exit-status"].advice)
        return Diagnosis(replace(row, reported_by_victim=True), evidence=evidence)

    def _effects(self, root: Sighting, waited: Iterable[Sighting]) -> list[str]:
        effects = [f"Other ranks then waited in vain: {cause.diagnosis.evidence[0]}" for cause in waited]
        if self.follow_on:
            victims = _known(*self.victims) - root.ranks
            words = quote(self.follow_on.raised.text.partition("\n")[0])
            if words not in root.diagnosis.evidence:
                effects.append(
                    f"As a result, on {name_ranks(victims) if victims else 'other ranks'}: {words}"
                )
        if self.inner_log:
            effects.append(f"The ranks' own output is in {quote(self.inner_log)}: explain that file too.")
        return effects
