"""A background thread that keeps one derived result up to date."""

import sqlite3
from collections.abc import Callable
from threading import Event, Thread

from dyko.core.errors import InputError
from dyko.core.progress import logger

POLL_INTERVAL_SECONDS = 0.05


class Worker:
    """Calls `run_step` until `close`, and pauses whenever it returns False, for no work."""

    def __init__(self, run_step: Callable[[], bool]) -> None:
        self._run_step, self._closed = run_step, Event()
        self._thread = Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Wait for the current step: the interpreter must not exit while a thread is inside PyTorch."""
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed.is_set():
            if not self._run_step():
                self._closed.wait(POLL_INTERVAL_SECONDS)


def describe_error(error: Exception) -> str:
    """Return the message that the page shows for `error`. Log the traceback of an internal error."""
    if isinstance(error, InputError | OSError | sqlite3.OperationalError):
        return str(error)
    logger.debug("Unhandled exception.", exc_info=error)
    return f"Internal error ({type(error).__name__}: {error})."
