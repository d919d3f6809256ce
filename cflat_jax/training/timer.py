"""Says when a checkpoint is due: after an interval, or because the process is asked to stop."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator

import jax


class CheckpointTimer:
    """Without an interval nothing is saved, so no signal is held back either."""

    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds
        self._saved_at = time.monotonic()
        self._is_interrupted = False

    def is_due(self) -> bool:
        return self._is_interrupted or time.monotonic() - self._saved_at >= self.seconds

    def after_saving(self) -> None:
        """Starts the next interval, or lets an interruption that was held back take its course."""
        self._saved_at = time.monotonic()
        if self._is_interrupted:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def holding_interrupts(self) -> Iterator[None]:
        """Holds Ctrl-C and SIGTERM back until the chunk is saved. A second one is not held."""
        is_main = threading.current_thread() is threading.main_thread()
        is_alone = jax.process_count() == 1  # Other hosts would not wait for this one.
        holds = math.isfinite(self.seconds) and is_main and is_alone
        numbers = (signal.SIGINT, signal.SIGTERM) if holds else ()
        previous = {number: signal.signal(number, self._hold) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)
        if self._is_interrupted:
            raise KeyboardInterrupt

    def _hold(self, *_: object) -> None:
        if self._is_interrupted:
            raise KeyboardInterrupt
        self._is_interrupted = True
