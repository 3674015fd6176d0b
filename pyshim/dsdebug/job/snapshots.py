"""Gathers the snapshots of a job's hosts."""

import asyncio
from collections.abc import Sequence

from dsdebug.diagnose.live import HostSnapshot, Survey
from dsdebug.job.client import ANSWER_SECONDS, Host
from dsdebug.job.evidence import read_snapshot
from dsdebug.job.protocol import CallError


async def survey_hosts(hosts: Sequence[Host], problems: Sequence[str], *, reporting: bool = False) -> Survey:
    """`reporting` tells their supervisors that the caller shows the user what it finds."""

    async def ask(host: Host) -> HostSnapshot | str:
        try:
            asked = host.peer.call("snapshot", reporting=reporting)
            return read_snapshot(await asyncio.wait_for(asked, ANSWER_SECONDS))
        except (CallError, asyncio.TimeoutError) as error:
            return f"{host.name}: {str(error) or 'its supervisor did not answer'}"
        except (KeyError, TypeError):
            return f"{host.name}: its supervisor is of another version"

    answers = await asyncio.gather(*map(ask, hosts))
    return Survey(
        tuple(answer for answer in answers if isinstance(answer, HostSnapshot)),
        (*problems, *(answer for answer in answers if isinstance(answer, str))),
    )
