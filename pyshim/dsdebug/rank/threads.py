"""Threads of ours inside the user's process, and work that must run on its main thread."""

import _thread
import signal
import threading
from collections.abc import Callable
from typing import Any

hidden_idents: set[int] = set()
_ALL_SIGNALS = signal.valid_signals()


def start_hidden(work: Callable[[], object]) -> None:
    """Unknown to `threading`, so the program neither lists it nor waits for it, and deaf to its signals."""

    def run() -> None:
        hidden_idents.add(ident := _thread.get_ident())
        try:
            work()
        finally:
            hidden_idents.discard(ident)

    before = signal.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS)
    try:
        _thread.start_new_thread(run, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def main_ident() -> int:
    return threading.main_thread().ident or 0


class MainThreadCall:
    """Runs a function on the main thread before its next line, with no signal that could break a call."""

    def __init__(self, function: Callable[[], None]) -> None:
        import ctypes

        self._function = function
        self._queued = False
        self._add_pending_call = ctypes.PyDLL(None).Py_AddPendingCall
        self._callback = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._run)
        _kept_alive.append(self._callback)

    def request(self) -> None:
        if _thread.get_ident() == main_ident():
            self._function()
        elif not self._queued:
            self._queued = True
            if self._add_pending_call(self._callback, None) != 0:
                self._queued = False

    def _run(self, _: object) -> int:
        self._queued = False
        self._function()
        return 0


# The interpreter may call one long after its owner has gone.
_kept_alive: list[Any] = []


def interrupt(ident: int, error: type[BaseException] | None) -> None:
    """Raises `error` in a thread when it next runs Python; None takes that back."""
    import ctypes

    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), error and ctypes.py_object(error))
