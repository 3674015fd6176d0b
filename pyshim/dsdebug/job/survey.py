"""Asks this host's supervisors about their jobs. It does without asyncio, whose import is slow."""

import socket
import time
from collections.abc import Sequence

from dsdebug.errors import UserError
from dsdebug.job import registry
from dsdebug.job.protocol import MAX_MESSAGE_BYTES, VERSION, CallError, Json, decode, encode

HOW_TO_START = "Start one with `dsdebug SCRIPT`, or put `dsdebug exec --` in front of your own command."
_ANSWER_SECONDS = 5.0
_LAST_CHANCE_SECONDS = 0.05


def dial(job: str) -> socket.socket | None:
    """None if no supervisor listens for that job."""
    folder = registry.job_folder(job)
    path = registry.socket_path(folder)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_ANSWER_SECONDS)
    try:
        connection.connect(path)
    except OSError as error:
        connection.close()
        if isinstance(error, ConnectionRefusedError):
            registry.remove_if_abandoned(folder)
        return None
    connection.settimeout(None)
    return connection


def survey(*, with_pulses: bool = False) -> tuple[list[Json], list[str]]:
    """What each supervisor says of its job, oldest first, and a sentence for each that is left out."""
    calls = [{"op": "hello", "args": {"version": VERSION, "role": "client"}, "id": 0}]
    calls += [{"op": "pulses", "args": {}, "id": 1}] if with_pulses else []
    connections = {job: connection for job in registry.job_ids() if (connection := dial(job))}
    # All are asked before any is heard, so that one time limit covers them.
    for job, connection in list(connections.items()):
        try:
            connection.sendall(b"".join(map(encode, calls)))
        except OSError:
            connections.pop(job).close()
    parts, problems, deadline = [], [], time.monotonic() + _ANSWER_SECONDS
    for job, connection in connections.items():
        try:
            connection.settimeout(max(deadline - time.monotonic(), _LAST_CHANCE_SECONDS))
            about, *pulses = _answers(connection, len(calls))
            parts.append({**about, "pulses": pulses[0]["pulses"] if pulses else []})
        except TimeoutError:
            problems.append(f"the supervisor of job {job} does not answer.")
        except CallError as error:
            problems.append(f"job {job}: {error}")
        except (OSError, ValueError):
            pass  # It has just ended.
        finally:
            connection.close()
    return parts, problems


def _answers(connection: socket.socket, count: int) -> list[Json]:
    answers: list[Json] = []
    with connection.makefile("rb") as lines:
        while len(answers) < count:
            message = decode(lines.readline(MAX_MESSAGE_BYTES))
            if "error" in message:
                raise CallError(message["error"])
            if "re" in message:
                answers.append({"pulses": message["result"]} if answers else message["result"])
    return answers


def only_job(jobs: Sequence[Json], where: str) -> Json:
    if len(jobs) == 1:
        return jobs[0]
    if not jobs:
        raise UserError(f"you have no live job {where}. {HOW_TO_START}")
    listed = "".join(f"\n  {job['id']}  {job['command']}" for job in jobs)
    raise UserError(f"you have {len(jobs)} live jobs. Name one:{listed}")
