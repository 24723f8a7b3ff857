"""For trouble that recurs so fast that a line each time would flood the log."""

import logging
import math
import time

_EVERY_S = 60


class RepeatedWarning:
    """Logged at most once a minute."""

    def __init__(self, log: logging.Logger) -> None:
        self._log, self._logged_at = log, -math.inf

    def log(self, message: str, *arguments: object) -> None:
        if time.monotonic() - self._logged_at >= _EVERY_S:
            self._logged_at = time.monotonic()
            self._log.warning(message, *arguments)
