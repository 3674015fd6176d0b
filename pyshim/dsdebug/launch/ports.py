"""Choosing the port where ranks meet."""

import socket
from contextlib import suppress

DEFAULT_MASTER_PORT = 29500
_TRIES = 20


def claim_port(preferred: int) -> tuple[int, socket.socket]:
    """`preferred` if it is free, or else a free port, and a claim on it that lasts until it is closed.

    Ranks bind the port only once they have imported torch, so two jobs started together would both find it
    free. The claim is a name in the kernel's abstract socket space: it takes no connections, leaves no
    file, and only other dsdebug launchers look at it.
    """
    claim = socket.socket(socket.AF_UNIX)
    for port in (preferred, *[0] * _TRIES):
        with suppress(OSError):
            return _claim(port, claim), claim
    return preferred, claim  # the ranks will report what is wrong with the network


def _claim(port: int, claim: socket.socket) -> int:
    with socket.socket() as trial:
        # As torch binds it: a port whose last connections are still closing counts as free.
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        trial.bind(("", port))
        bound: int = trial.getsockname()[1]
    claim.bind(f"\0dsdebug-master-port-{bound}")
    return bound
