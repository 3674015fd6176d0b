"""The job's Unix socket: who may connect, and what a client may ask."""

import asyncio
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from dsdebug import __version__
from dsdebug.job import linux, registry, relay
from dsdebug.job.agents import AgentConnection, admit, demote_wrapper
from dsdebug.job.heartbeat import SILENT, Silence
from dsdebug.job.lease import Lease, attach_advice
from dsdebug.job.peer import Peer
from dsdebug.job.protocol import MAX_MESSAGE_BYTES, VERSION, CallError, Json
from dsdebug.job.remote import own_part
from dsdebug.job.report import Reporter
from dsdebug.job.state import Job, Process

_PULSE_SECONDS = 0.25


class Server:
    def __init__(self, job: Job, lease: Lease, reporter: Reporter, stop_job: Callable[[], None]) -> None:
        self._job = job
        self._lease = lease
        self._reporter = reporter
        self._stop_job = stop_job
        self._peers: dict[Peer, asyncio.WriteTransport] = {}
        self._silences: dict[Peer, Silence] = {}
        self._listener: asyncio.AbstractServer | None = None
        self.stock_debugger: Json | None = None  # Its token stays out of argv and the environment.
        self.announces_wait = True

    async def listen(self) -> None:
        path = registry.socket_path(self._job.folder)
        relay.leave_address(self._job.folder)
        self._listener = await asyncio.start_unix_server(
            self._accept, path, limit=MAX_MESSAGE_BYTES, backlog=1024
        )

    async def close(self) -> None:
        if self._listener:
            self._listener.close()
        for peer in self._peers:
            peer.close()
        if self._peers:
            await asyncio.wait([peer.closed for peer in self._peers], timeout=1)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        pid, uid = linux.peer_identity(writer.get_extra_info("socket"))
        if uid not in (os.getuid(), 0):
            writer.close()
            return
        peer = Peer(reader, writer)
        peer.handlers = {"hello": partial(self._hello, peer, pid)}
        self._peers[peer] = writer.transport
        peer.closed.add_done_callback(lambda _: self._gone(peer))

    def _gone(self, peer: Peer) -> None:
        del self._peers[peer]
        self._silences.pop(peer, None)
        self._lease.release(peer)

    def _hello(self, peer: Peer, pid: int, version: int, role: str, **about: Any) -> Json:
        if version != VERSION:
            raise CallError(
                f"the job runs under dsdebug {__version__}, which speaks protocol {VERSION}, not {version}. "
                "Use the same version at both ends."
            )
        if role == "client":
            return self._greet_client(peer)
        if role == "launcher":
            self._job.launchers = [*self._job.launchers[-9:], about["name"]]
            demote_wrapper(self._job, pid)
            return {}
        return self._greet_agent(peer, admit(self._job, pid, role, **about))

    def _greet_agent(self, peer: Peer, process: Process) -> Json:
        AgentConnection(self._job, self._lease, peer, process, self._reporter.timed_out)
        process.awaits_debugger = not self._lease.start_released and process.role == "rank"
        self._job.changed(process)
        if process.awaits_debugger and self.announces_wait and self._job.ticket.listen is None:
            self.announces_wait = False
            self._job.say(f"dsdebug: the ranks wait for a debugger.\n{attach_advice(self._job)}")
        return {**self._lease.welcome(), "rank": process.rank, "stock": self.stock_debugger}

    def _greet_client(self, peer: Peer) -> Json:
        peer.handlers = {
            "beat": partial(self._beat, peer),
            "describe": self._describe,
            "pulses": self._pulses,
            "attach": partial(self._attach, peer),
            "detach": partial(self._lease.release, peer),
            "configure": partial(self._lease.configure, peer),
            "forward": partial(self._lease.forward, peer),
            "stop_job": self._stop_job,
            **self._reporter.client_calls,
        }
        return self._describe()

    def _beat(self, peer: Peer, seconds: float) -> None:
        """A client at the end of a tunnel beats. Once it has begun, its silence counts as its end."""
        if peer not in self._silences:
            self._silences[peer] = Silence(max(1.0, seconds))
            watching = asyncio.ensure_future(self._drop_when_silent(peer))
            peer.closed.add_done_callback(lambda _: watching.cancel())
        self._silences[peer].heard()

    async def _drop_when_silent(self, peer: Peer) -> None:
        silence, transport = self._silences[peer], self._peers[peer]
        while not await silence.is_too_long():
            pass
        peer.problem = SILENT
        transport.abort()

    def _attach(self, peer: Peer, name: str, take_over: bool) -> None:
        self._lease.take(peer, name, take_over)
        for process in self._job.processes.values():
            peer.notify("process", process=process.describe())

    def _describe(self) -> Json:
        job = self._job
        return {
            **own_part(job),
            "debugger": self._lease.holder_name,
            "waiting": any(process.hold or process.awaits_debugger for process in job.live),
        }

    async def _pulses(self) -> list[Json]:
        """What each live rank is doing. One that does not answer in time has only its pid and memory."""
        ranks = [rank for rank in self._job.ranks if not rank.ended]
        answers = await asyncio.gather(*(rank.ask("pulse", _PULSE_SECONDS) for rank in ranks))
        return [
            {"pid": rank.pid, "memory": linux.resident_bytes(rank.pid), **(answer or {})}
            for rank, answer in zip(ranks, answers, strict=True)
        ]
