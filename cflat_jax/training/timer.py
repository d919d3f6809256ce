"""Says when a checkpoint is due: after an interval, or because the process is asked to stop."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator

from cflat_jax.backends.hosts import on_all_hosts


class CheckpointTimer:
    """Without an interval nothing is saved, so no signal is held back either.

    Several hosts agree on each answer, so a signal to any of them stops all after the same step.
    """

    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds
        self._saved_at = time.monotonic()
        self._has_signal = False
        self._is_stopping = False

    def is_due(self) -> bool:
        self._is_stopping = any(on_all_hosts(self._has_signal))
        return self._is_stopping or time.monotonic() - self._saved_at >= self.seconds

    def after_saving(self) -> None:
        """Starts the next interval, or lets an interruption that was held back take its course."""
        self._saved_at = time.monotonic()
        if self._is_stopping:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def holding_interrupts(self) -> Iterator[None]:
        """Holds Ctrl-C and SIGTERM back until the chunk is saved. A second one is not held."""
        is_main = threading.current_thread() is threading.main_thread()
        holds = any(on_all_hosts(math.isfinite(self.seconds))) and is_main
        numbers = (signal.SIGINT, signal.SIGTERM) if holds else ()
        previous = {number: signal.signal(number, self._hold) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)
        if any(on_all_hosts(self._has_signal)):
            raise KeyboardInterrupt

    def _hold(self, *_: object) -> None:
        if self._has_signal:
            raise KeyboardInterrupt
        self._has_signal = True
