"""Whether code that runs now could reach a breakpoint. Where it cannot, no tracer is needed."""

import os
from collections.abc import Container, Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

from dsdebug.job.protocol import Json
from dsdebug.rank.stacks import outward

_MODULE = "<module>"
_TRACED_FILTERS = {"raised", "userUnhandled"}

real_path = lru_cache(maxsize=None)(os.path.realpath)


class Site(NamedTuple):
    """The innermost piece of code around a breakpoint."""

    path: str
    function: str
    first_line: int


def is_anywhere(settings: Json) -> bool:
    """Some stop has no known place."""
    return bool(settings["functions"] or _TRACED_FILTERS.intersection(settings["filters"]))


def path_here(client_path: str, mappings: list[Json]) -> str:
    for mapping in mappings:
        local = mapping["localRoot"].rstrip("/") + "/"
        if client_path.startswith(local):
            return os.path.join(mapping["remoteRoot"], client_path.removeprefix(local))
    return client_path


def sites(settings: Json) -> set[Site]:
    found: set[Site] = set()
    for client_path, breakpoints in settings["breakpoints"].items():
        path = os.path.realpath(path_here(client_path, settings["options"].get("pathMappings", [])))
        found.update(_sites_in(path, [point["line"] for point in breakpoints]))
    return found


def _sites_in(path: str, lines: list[int]) -> Iterator[Site]:
    try:
        with open(path, "rb") as file:
            module = compile(file.read(), path, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError, RecursionError):
        yield Site(path, "?", 0)  # Edited since it was loaded, perhaps: it may be anywhere in the file.
        return
    starts = [(line, code) for code in _nested(module) for _, _, line in code.co_lines() if line]
    for wanted in lines:
        # debugpy moves a breakpoint on a line with no code to the one before.
        line = max((line for line, _ in starts if line <= wanted), default=None)
        for code in {code for start, code in starts if start == line} or {module}:
            yield Site(path, code.co_name, code.co_firstlineno)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def could_be_called(sites: set[Site], frame: FrameType | None, loaded: Container[str] | None) -> bool:
    """Whether some breakpoint is in a function that exists, and that is not running already under `frame`.

    `loaded` holds the files whose module has run; with None, any may have.
    """
    running = {
        Site(real_path(outer.f_code.co_filename), outer.f_code.co_name, outer.f_code.co_firstlineno): outer
        for outer in outward(frame)
    }
    for site in sites:
        if site.function == _MODULE or site in running:
            continue
        module = running.get(Site(site.path, _MODULE, 1))
        if module is not None and loaded is not None:
            if site.first_line < module.f_lineno:
                return True
        elif loaded is None or site.path in loaded:
            return True
    return False
