"""Work done ahead, mostly on threads. Lance is not fork-safe, and it and the decoders release the GIL."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager

from nslabels.errors import NslabelsError


def cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_ahead[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int,
    initializer: Callable[[], object] | None = None,
) -> Generator[Result, None, None]:
    """Yield the results of `map` in order, computed on threads with a bounded number waiting."""
    pool = ThreadPoolExecutor(workers, "nslabels", initializer)
    try:
        yield from map_on(pool, function, items, workers + 2)
    finally:
        pool.shutdown(cancel_futures=True)


def map_on[Item, Result](
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Iterator[Result]:
    """Yield the results of `map` in order, with at most `ahead` more of them under way."""
    waiting: deque[Future[Result]] = deque()
    for item in items:
        waiting.append(pool.submit(function, item))
        if len(waiting) > ahead:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


@contextmanager
def processes(workers: int) -> Iterator[Executor]:
    """Yield a pool of new processes. Unlike the standard library's, they don't run the user's script again."""
    import loky  # slow to import

    if multiprocessing.current_process().daemon:  # which may have no children
        pool = ThreadPoolExecutor(workers, "nslabels")
    else:
        pool = loky.ProcessPoolExecutor(workers, initializer=_serve_parent, initargs=(os.getpid(),))
    try:
        with pool:
            yield pool
    except loky.BrokenProcessPool:
        raise NslabelsError("A worker process died, perhaps for lack of memory. Run the same command again.") from None


def _serve_parent(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end when it has, however it did."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def grouped[Item](items: Iterable[Item], size: Callable[[Item], float], enough: float) -> Iterator[list[Item]]:
    """Yield groups of consecutive items, each ending once their sizes add up to `enough`."""
    group = []
    total = 0.0
    for item in items:
        group.append(item)
        total += size(item)
        if total >= enough:
            yield group
            group = []
            total = 0
    if group:
        yield group
