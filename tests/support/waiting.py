"""Waiting for a condition, with a deadline that only a fault can reach."""

import os
import time

DEADLINE_SECONDS = int(os.environ.get("DSDEBUG_TEST_DEADLINE", "120"))


def eventually(condition, seconds=DEADLINE_SECONDS, explain=lambda: ""):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s\n{explain()}"
        time.sleep(0.02)
    return value
