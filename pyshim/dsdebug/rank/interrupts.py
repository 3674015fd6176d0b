"""Ends the user's expressions from another thread, with an exception that never reaches their program."""

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")


class Interrupted(KeyboardInterrupt):
    """Of this kind, since pydevd answers for an expression that raises one."""


class Interrupts:
    """Any thread may call it. `_lock` makes sure that a piece of work gets one exception at most."""

    def __init__(self, after_interrupt: Callable[[], None]) -> None:
        self._after_interrupt = after_interrupt
        self._is_closed = False
        self._lock = threading.Lock()
        self._open: set[int] = set()

    def run(self, work: Callable[[], _Result]) -> _Result | None:
        """None if the work was interrupted."""
        ident = threading.get_ident()
        result, was_spared = None, False
        with contextlib.suppress(Interrupted):
            try:
                self._open.add(ident)
                result = None if self._is_closed else work()
            finally:
                with self._lock:
                    was_spared = ident in self._open
                    self._open.discard(ident)
                _take_delivery()
        if not was_spared:
            self._after_interrupt()
        return result

    def close(self) -> None:
        """Work that is still queued never starts."""
        self._is_closed = True
        self.interrupt(None)

    def interrupt(self, only: int | None) -> None:
        """One thread's work, or with None that of all."""
        import ctypes

        with self._lock:
            for ident in [ident for ident in self._open.copy() if only in (None, ident)]:
                self._open.discard(ident)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(ident), ctypes.py_object(Interrupted)
                )


def _take_delivery() -> None:
    """A call raises an exception that is still on its way. Taking it back instead would leave Python 3.11
    looking for it for ever, at the next traced call."""
