"""Work in threads that Ctrl-C need not wait for, as it must for those of a ThreadPoolExecutor."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_THREADS = 8  # more would only queue at the disk


def in_background(work: Callable[[], Result], name: str) -> Future[Result]:
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """For reading and hashing, which let other threads run. The first error stops all of it."""
    waiting, results = deque(enumerate(items)), dict[int, Result]()

    def take_turns() -> None:
        try:
            while True:
                try:
                    index, item = waiting.popleft()
                except IndexError:
                    return
                results[index] = work(item)
        finally:
            waiting.clear()

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    helpers = [in_background(take_turns, "bbp-read") for _ in range(min(cores, MOST_THREADS, len(items)) - 1)]
    take_turns()
    for helper in helpers:
        helper.result()
    return [results[index] for index in range(len(items))]
