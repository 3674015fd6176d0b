"""How long one request of the editor may spend scanning."""

import time

_REQUEST_SECONDS = 0.12
_TENSOR_SECONDS = 0.08
# For a tensor that the user has asked for by name, and may have no way to expand.
ASKED_FOR_SECONDS = 2.0


class Budget:
    """The clock starts at the first scan. No one tensor may use it all up."""

    def __init__(self) -> None:
        self._end: float | None = None

    def seconds(self) -> float:
        now = time.monotonic()
        self._end = self._end or now + _REQUEST_SECONDS
        return max(0.0, min(self._end - now, _TENSOR_SECONDS))
