"""Work done ahead on threads. Lance is not fork-safe, and it and the decoders release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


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
    waiting: deque[Future[Result]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > workers + 2:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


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
