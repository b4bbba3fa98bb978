"""Runs independent pieces of a sweep side by side on the CPU, and in turn on a GPU."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

from bbp.engine import heap

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_WORKERS = 16  # more would queue for the interpreter lock; further cores work inside operators


class Workers:
    """A thread that takes a whole window through a block needs no barrier after every operator."""

    def __init__(self, pool: ThreadPoolExecutor | None = None) -> None:
        self._pool = pool

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        def run(item: Item) -> Result:
            with torch.inference_mode():
                return function(item)

        return list(self._pool.map(run, items) if self._pool else map(run, items))


def worker_count(device: torch.device) -> int:
    threads = torch.get_num_threads()
    return threads // -(-threads // MOST_WORKERS) if device.type == "cpu" else 1


@contextmanager
def workers_for(device: torch.device) -> Iterator[Workers]:
    if device.type == "cuda":
        with torch.cuda.device(device):
            yield Workers()
        return
    heap.keep_freed_memory()
    threads, count = torch.get_num_threads(), worker_count(device)

    def share_threads() -> None:
        torch.get_num_threads()  # a thread's first call resets its count
        torch.set_num_threads(threads // count)

    pool = ThreadPoolExecutor(count, initializer=share_threads)
    try:
        yield Workers(pool)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
