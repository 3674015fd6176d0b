"""Evaluates one expression on several ranks at once."""

import asyncio
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dsdebug.debug import rules
from dsdebug.debug.group import Group
from dsdebug.debug.meetings import REFUSED, Meeting
from dsdebug.debug.model import Thread
from dsdebug.errors import UserError
from dsdebug.job.protocol import CallError, Json
from dsdebug.rankset import name_ranks, parse_ranks

_PREFIX = re.compile(r"\s*@(all\b|[0-9][0-9,\-]*)\s*(.*)", re.DOTALL)


@dataclass(frozen=True)
class Answer:
    text: str
    failed: bool = False
    thread: Thread | None = None
    reference: int = 0  # The rank's own, for the value's children.


def split_prefix(expression: str) -> tuple[frozenset[int] | None, str] | None:
    """The ranks (None for all) and the rest of `@all EXPR` or `@0,2-3 EXPR`. None for plain Python."""
    match = _PREFIX.fullmatch(expression)
    if match is None:
        return None
    if not match[2]:
        raise UserError(f"write an expression after @{match[1]}.")
    return None if match[1] == "all" else parse_ranks(match[1]), match[2]


def plain_refusal(message: str) -> str:
    """A refused collective without the traceback around it."""
    _, found, reason = message.rpartition(REFUSED)
    return found + reason.strip() if found else message


def start_evaluating(
    group: Group, threads: Iterable[Thread], expression: str, context: str, like: Json | None = None
) -> dict[int, asyncio.Task[Answer]]:
    """One task for each rank. Each uses its frame of the same function as `like`, or else its innermost."""
    by_rank = {thread.member.rank: thread for thread in threads}
    frozen = {rank for rank, thread in by_rank.items() if thread.stop and thread.stop.is_frozen}
    meeting = Meeting(by_rank.keys() - frozen, frozen)

    async def evaluate(thread: Thread) -> Answer:
        group.meetings[thread] = meeting
        try:
            frame = _frame_like(await thread.frames(), like)
            arguments = {"expression": expression, "context": context, "frameId": frame["id"]}
            body = await thread.request("evaluate", arguments)
            return Answer(body["result"], False, thread, body.get("variablesReference", 0))
        except CallError as error:
            # Ranks that fail alike differ at most in their tracebacks.
            return Answer(plain_refusal(str(error)).strip().rpartition("\n")[2], failed=True)
        except asyncio.CancelledError:
            thread.member.tell("cancel", thread=thread.key)
            raise
        finally:
            if group.meetings.get(thread) is meeting:
                del group.meetings[thread]
            meeting.leave(thread.member.rank)

    return {rank: asyncio.ensure_future(evaluate(thread)) for rank, thread in by_rank.items()}


def _frame_like(frames: list[Json], like: Json | None) -> Json:
    if not frames:
        raise CallError("it is in none of your code; set justMyCode to false to see its frames")

    def likeness(frame: Json) -> tuple[bool, bool]:
        same = like is not None and (frame["name"], frame["source"]) == (like["name"], like["source"])
        return same, same and like is not None and frame["line"] == like["line"]

    return max(frames, key=likeness)


def folded(answers: Mapping[int, Answer]) -> list[tuple[str, Answer]]:
    """Each distinct answer once, with its ranks' name: `ranks 0-2,4`."""
    groups = rules.fold(answers, lambda answer: (answer.text, answer.failed))
    return [(name_ranks(ranks), answer) for ranks, answer in groups]
