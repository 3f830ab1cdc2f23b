"""Working on a stream of samples with every core."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import joblib

T = TypeVar("T")
R = TypeVar("R")
# Each one holds a sample's tensors. On more cores, onnxruntime divides each run further.
_THREADS = min(joblib.cpu_count(), 4)
CORES_EACH = joblib.cpu_count() // _THREADS


def mapped(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`. It works only a few items ahead, so memory stays flat, and stopping early costs little."""
    begun = deque[Future[R]]()
    with ThreadPoolExecutor(_THREADS) as threads:
        for item in items:
            begun.append(threads.submit(work, item))
            if len(begun) > _THREADS:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
