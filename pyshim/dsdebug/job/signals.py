"""Hears the launcher's signals, and tells which of them the job has had already."""

import asyncio
import signal
import subprocess
from collections.abc import Callable

_HEARD = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
# A scheduler signals a job's processes one by one.
_SETTLE_SECONDS = 0.05


class SignalListener:
    """A signal from the terminal, `timeout` or a scheduler reaches the job without us, and passing it on
    would deliver it twice. So a witness sits in our process group with these signals blocked: one that is
    pending there was not sent to us alone."""

    def __init__(self, on_signal: Callable[[int, bool], None]) -> None:
        self._on_signal = on_signal
        self._witness = _start_witness()
        self._heard: set[int] = set()
        self._loop = asyncio.get_running_loop()
        for number in _HEARD:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                self._loop.add_signal_handler(number, self._hear, number)
        self._loop.add_signal_handler(signal.SIGWINCH, on_signal, signal.SIGWINCH, True)

    def close(self) -> None:
        self._heard.clear()
        self._witness.communicate()

    def _hear(self, number: int) -> None:
        if not self._heard:
            self._loop.call_later(_SETTLE_SECONDS, self._pass_on)
        self._heard.add(number)

    def _pass_on(self) -> None:
        heard, pending = sorted(self._heard), _pending_signals(self._witness.pid)
        if heard:
            self.close()
            self._witness = _start_witness()
        for number in heard:
            self._on_signal(number, bool(pending >> (number - 1) & 1))


def _start_witness() -> subprocess.Popen[bytes]:
    """It ends when its input closes, so also when we are killed."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _HEARD)
    try:
        return subprocess.Popen(
            ["/bin/cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _pending_signals(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/status", "rb") as status:
            return next((int(line.split()[1], 16) for line in status if line.startswith(b"ShdPnd:")), 0)
    except OSError:
        return 0
