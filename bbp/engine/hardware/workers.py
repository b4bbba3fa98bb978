"""Runs independent pieces of a sweep side by side on the CPU, and in turn on a GPU."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import torch

from bbp.engine.hardware import heap

T = TypeVar("T")
U = TypeVar("U")

MOST_WORKERS = 16  # more would queue for the interpreter lock; further cores work inside operators


class Workers:
    """Maps work over threads. A thread takes a whole window through a block, with no barrier after each operator."""

    def __init__(self, pool: ThreadPoolExecutor | None, *, is_borrowed: bool) -> None:
        self._pool = pool
        # Inference mode is quicker, but a table that a model caches in it could never be trained with.
        self._mode = torch.no_grad if is_borrowed else torch.inference_mode

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
        def run(item: T) -> U:
            heap.shrink_if_over()
            with self._mode():
                return function(item)

        if self._pool is None:
            return list(map(run, items))
        futures = [self._pool.submit(run, item) for item in items]
        try:
            wait(futures, return_when=FIRST_EXCEPTION)  # waking for each result would interrupt the workers
            return [future.result() for future in futures]
        finally:
            # After an error, no thread may still be inside the model when its hooks are taken out.
            for future in [future for future in futures if not future.cancel()]:
                future.exception()


def worker_count(device: torch.device) -> int:
    threads = torch.get_num_threads()
    return threads // -(-threads // MOST_WORKERS) if device.type == "cpu" else 1


@contextmanager
def workers_for(device: torch.device, *, is_borrowed: bool, in_turn: bool) -> Iterator[Workers]:
    """Divide torch's threads among workers for a while. With `in_turn`, the caller's thread does all the work."""
    threads = torch.get_num_threads()
    count = worker_count(device)
    if in_turn or count == 1:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            yield Workers(None, is_borrowed=is_borrowed)
        return

    def share_threads() -> None:
        torch.get_num_threads()  # a thread's first call resets its count
        torch.set_num_threads(threads // count)

    pool = ThreadPoolExecutor(count, initializer=share_threads)
    try:
        yield Workers(pool, is_borrowed=is_borrowed)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
