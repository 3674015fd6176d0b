"""Reaches the supervisors of the user's jobs."""

import asyncio
import contextlib
from dataclasses import dataclass

from dsdebug.errors import UserError
from dsdebug.job import registry
from dsdebug.job.peer import Peer
from dsdebug.job.protocol import VERSION, CallError, Json
from dsdebug.job.survey import only_job

ANSWER_SECONDS = 10.0


@dataclass(eq=False)
class Host:
    """A connection to one host's supervisor, and what it said of the job in greeting."""

    peer: Peer
    about: Json
    is_far: bool = False  # It is at the end of a tunnel, so what it says is never run on this host.

    @property
    def name(self) -> str:
        return str(self.about["host"])


async def greet(peer: Peer, seconds: float = ANSWER_SECONDS) -> Host:
    try:
        return Host(peer, await asyncio.wait_for(peer.call("hello", version=VERSION, role="client"), seconds))
    except (CallError, asyncio.TimeoutError) as error:
        peer.close()
        raise UserError(str(error) or f"its supervisor did not answer in {seconds:g} s.") from None


async def connect(job: str) -> Host:
    folder = registry.job_folder(job)
    try:
        return await greet(await Peer.connect(path=registry.socket_path(folder)))
    except OSError as error:
        if isinstance(error, ConnectionRefusedError):
            registry.remove_if_abandoned(folder)
        raise UserError(f"there is no live job {job} on this host. `dsdebug jobs` lists them.") from None


async def connect_all() -> list[Host]:
    """Every job that answers, oldest first."""

    async def attempt(job: str) -> Host | None:
        with contextlib.suppress(UserError):
            return await connect(job)
        return None

    return [host for host in await asyncio.gather(*map(attempt, registry.job_ids())) if host]


async def connect_one(job: str | None) -> Host:
    """`job` may be left out when there is one."""
    if job:
        return await connect(job)
    hosts = await connect_all()
    if len(hosts) != 1:
        for host in hosts:
            host.peer.close()
    only_job([host.about for host in hosts], "on this host")
    return hosts[0]
