"""Brings uncaught exceptions, `breakpoint()` and `pdb.set_trace()` to the agent."""

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

from dsdebug.rank.agent import Agent
from dsdebug.rank.imports import after_import

_CONSOLE_DEBUGGERS = ("pdb", "ipdb")


def watch_errors(agent: Agent) -> None:
    _watch_uncaught(agent)
    if agent.ticket.no_debug:
        return
    if os.environ.get("PYTHONBREAKPOINT", "") == "":
        sys.breakpointhook = _stopping_in_editor(agent, sys.breakpointhook)
    for name in _CONSOLE_DEBUGGERS:
        after_import(name, f"{name}.set_trace() in the editor", functools.partial(_replace_set_trace, agent))


def _watch_uncaught(agent: Agent) -> None:
    """By hooks, not by the `sys.excepthook` audit event: an audit hook slows every `id()` for good."""
    show_in_main, show_in_thread = sys.excepthook, threading.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        show_in_main(kind, error, traceback)
        agent.on_uncaught(error)

    def thread_excepthook(args: threading.ExceptHookArgs) -> None:
        show_in_thread(args)
        if isinstance(args.exc_value, Exception):
            agent.stop_after(args.exc_value)

    def at_exit() -> None:
        # The program has replaced our hook, as rich and others do. Python still keeps the exception.
        if (error := getattr(sys, "last_value", None)) is not None:
            with contextlib.suppress(KeyboardInterrupt):
                agent.on_uncaught(error)
        agent.notify("leaving")

    sys.excepthook, threading.excepthook = excepthook, thread_excepthook
    atexit.register(at_exit)


def _replace_set_trace(agent: Agent, module: Any) -> None:
    module.set_trace = _stopping_in_editor(agent, module.set_trace)


def _stopping_in_editor(agent: Agent, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def stop(*args: Any, **kwargs: Any) -> Any:
        if not agent.has_joined:
            return original(*args, **kwargs)
        return agent.on_breakpoint_call(sys._getframe(1))

    return stop
