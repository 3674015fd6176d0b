"""Keeps the tracer off for as long as no stop needs it: before Python 3.12 it slows every call."""

import builtins
import runpy
import sys
from importlib import _bootstrap_external
from threading import get_ident
from types import CodeType
from typing import Any

from dsdebug.rank import reach
from dsdebug.rank.debugpy_api.engine import Engine
from dsdebug.rank.debugpy_api.loading import USES_MONITORING
from dsdebug.rank.threads import MainThreadCall, hidden_idents, main_ident

# These run each module's code. A global named `exec` in them comes before the builtin.
_MODULE_RUNNERS = (_bootstrap_external, runpy)


class Tracing:
    """Any thread may call `update`. The rest runs on the main thread, which alone can set its own tracer."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._sites: set[reach.Site] = set()
        self._files: set[str] = set()
        self._loaded: set[str] = set()
        self._everywhere = False
        self._wanted = False
        self._main_is_traced = False
        self._importing: list[str] = []
        self._could_be_called: bool | None = None
        self._sync_main = MainThreadCall(self._sync)

    def set_breakpoints(self, sites: set[reach.Site]) -> None:
        self._sites, self._files, self._could_be_called = sites, {site.path for site in sites}, None
        if sites and not USES_MONITORING:
            self._loaded |= reach.loaded_files(sites)

    def update(self, *, everywhere: bool) -> None:
        """`everywhere`: a step, a pause or a breakpoint with no known place could stop on any line."""
        wanted = everywhere or bool(self._sites)
        changed, self._wanted, self._everywhere = wanted != self._wanted, wanted, everywhere
        if USES_MONITORING:
            self._engine.refresh_monitoring()
            return
        if changed:
            self._engine.trace_other_threads(wanted)
            self._watch_modules(wanted)
        self._sync_main.request()
        if get_ident() != main_ident() and get_ident() not in hidden_idents:
            self._engine.trace_this_thread(wanted)  # It has just left a stop.

    def abandon(self) -> None:
        self._watch_modules(False)
        self._wanted = self._main_is_traced = False

    def _watch_modules(self, watching: bool) -> None:
        def run_module(code: CodeType, *namespaces: Any) -> None:
            if get_ident() != main_ident():
                self._loaded.add(reach.real_path(code.co_filename))
                return builtins.exec(code, *namespaces)
            self._enter_module(reach.real_path(code.co_filename))
            try:
                return builtins.exec(code, *namespaces)
            finally:
                self._leave_module()

        # So named, the frame is left out of tracebacks and of warnings' stack levels, as importlib's are.
        run_module.__code__ = run_module.__code__.replace(
            co_filename="<frozen importlib._bootstrap>", co_name="_call_with_frames_removed"
        )
        for runner in _MODULE_RUNNERS:
            if watching:
                vars(runner)["exec"] = run_module
            else:
                vars(runner).pop("exec", None)

    def _enter_module(self, path: str) -> None:
        if not self._importing or self._importing[-1] in self._files:
            self._could_be_called = None  # Code with breakpoints has run since we last looked.
        self._importing.append(path)
        self._loaded.add(path)
        self._sync()

    def _leave_module(self) -> None:
        if self._importing.pop() in self._files:
            self._could_be_called = None
        self._sync()

    def _sync(self) -> None:
        traced = self._wanted and (self._everywhere or self._may_reach_breakpoint())
        if traced != self._main_is_traced:
            self._main_is_traced = traced
            self._engine.trace_this_thread(traced)

    def _may_reach_breakpoint(self) -> bool:
        if not self._importing or self._importing[-1] in self._files:
            return True
        if self._could_be_called is None:
            running = reach.running_under(sys._getframe())
            self._could_be_called = reach.import_could_reach(self._sites, running, self._loaded)
        return self._could_be_called
