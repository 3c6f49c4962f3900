"""The package's logger, and progress reporting: a bar on a terminal, otherwise periodic log lines."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

logger = logging.getLogger("dyko")
console = Console(stderr=True, highlight=False, soft_wrap=True)

LOG_INTERVAL_SECONDS = 15


@contextmanager
def report_progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a callback that advances the progress toward `total` by its argument."""
    if console.is_terminal and logger.isEnabledFor(logging.INFO):
        with Progress(console=console, transient=True) as bar:
            task = bar.add_task(escape(description), total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    start_time = last_log_time = time.monotonic()
    completed = 0.0

    def advance_progress(amount: float) -> None:
        nonlocal completed, last_log_time
        completed += amount
        now = time.monotonic()
        if now - last_log_time > LOG_INTERVAL_SECONDS and 0 < completed < total:
            remaining = timedelta(seconds=round((now - start_time) * (total - completed) / completed))
            logger.info("%s: %.0f%%, %s left", description, 100 * completed / total, remaining)
            last_log_time = now

    yield advance_progress


def track_progress[T](items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items`, and report each as one unit of progress toward `total`."""
    with report_progress(description, total) as advance:
        for item in items:
            yield item
            advance(1)


@contextmanager
def suppress_logs() -> Iterator[None]:
    """Hide progress, and all messages below the ERROR level, inside the context."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
