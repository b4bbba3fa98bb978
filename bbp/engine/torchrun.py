"""torchrun kills every rank as soon as one exits with an error, so a rank that has failed waits for the rest."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch.distributed

from bbp.core.errors import BbpError


@contextmanager
def failing_last() -> Iterator[None]:
    """Uses the key-value store that torchrun's agent serves to its ranks."""
    try:
        yield
    except BbpError:
        _finish(wait=True)
        raise
    _finish(wait=False)


def _finish(*, wait: bool) -> None:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    keys = [f"bbp/{attempt}/{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))]
    with suppress(torch.distributed.DistError):  # the first node has finished, and taken the store with it
        store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
            os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=10)
        )
        store.set(keys[int(os.environ["RANK"])], "finished")
        if wait:
            store.wait(keys, timedelta(days=20))
