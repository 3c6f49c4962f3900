"""An ordered, bounded parallel map on threads."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor


def prefetch_map[T, R](function: Callable[[T], R], items: Iterable[T], worker_count: int) -> Generator[R]:
    """Apply `function` to `items` on `worker_count` threads, and yield the results in order.

    Closing the generator cancels pending calls and waits for running ones.
    """
    executor = ThreadPoolExecutor(worker_count)
    try:
        yield from executor.map(function, items, buffersize=worker_count)
    finally:
        executor.shutdown(cancel_futures=True)
