"""What agents report, as the types that diagnosis reads."""

from collections.abc import Iterable
from typing import Any

from dsdebug.diagnose.raised import Frame, Raised
from dsdebug.job.protocol import Json


def read_frames(stack: Iterable[list[Any]]) -> tuple[Frame, ...]:
    return tuple(Frame(*frame) for frame in stack)


def read_exception(exception: Json) -> Raised:
    cause = read_exception(exception["cause"]) if exception["cause"] else None
    return Raised(exception["type"], exception["message"], read_frames(exception["frames"]), cause)
