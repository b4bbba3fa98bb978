"""Measuring a model whose weights are spread over several processes, each of which makes the same calls."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed
from torch import nn

from bbp.core.errors import BbpError, CheckpointError
from bbp.engine.borrowing import replaced_forwards


def is_first_rank() -> bool:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not is_distributed or torch.distributed.get_rank() == 0


def _gathering_modules(module: nn.Module) -> list[Any]:
    """List the modules that `fully_shard` has made gather their weights in every forward pass."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [part for part in module.modules() if isinstance(part, fsdp.FSDPModule)] if fsdp else []


def is_sharded(module: nn.Module) -> bool:
    """Say whether the weights are sharded by FSDP of either generation, tensor parallelism or DeepSpeed's ZeRO-3."""
    return (
        bool(_gathering_modules(module))
        or any(type(part).__name__ == "FullyShardedDataParallel" for part in module.modules())
        or any(type(weight).__name__ == "DTensor" or hasattr(weight, "ds_id") for weight in module.parameters())
    )


class _OtherRankFailed(CheckpointError):
    pass


@contextmanager
def ranks_in_step(module: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    """If one rank fails, all raise, and none is left waiting for its share of the weights.

    The ranks take a vote before each gathering of weights, and one at the end. A rank that has failed joins the
    next vote, whichever that is.
    """
    ballot = torch.zeros(2, device=device)  # made now, because the failure may be a lack of memory
    gathering = _gathering_modules(module)
    held: list[Exception] = []

    def vote(*_: Any, has_failed: bool = False, has_finished: bool = False) -> None:
        ballot[0], ballot[1] = has_failed, has_finished
        torch.distributed.all_reduce(ballot)
        failed, finished = ballot.tolist()
        if failed and not has_failed:
            raise _OtherRankFailed("Another rank could not measure the model. Its own message says why.")
        if not failed and 0 < finished < torch.distributed.get_world_size():
            raise _OtherRankFailed("The ranks were given different work. Give each the same tokens and settings.")

    # An error is held back until FSDP has finished with the module, which would otherwise stay half gathered.
    def holding_errors(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        except Exception as error:
            held.append(error)
            return None

    def raise_held(*_: Any) -> None:
        if held:
            raise held.pop()

    try:
        with ExitStack() as stack:
            stack.enter_context(replaced_forwards({part: partial(holding_errors, part.forward) for part in gathering}))
            for part in dict.fromkeys([*gathering, *blocks]):
                stack.enter_context(part.register_forward_pre_hook(vote, prepend=True))
                stack.enter_context(part.register_forward_hook(raise_held))
            yield
    except Exception as error:
        if not isinstance(error, _OtherRankFailed):
            vote(has_failed=True)
        for part in gathering:
            with suppress(AttributeError, RuntimeError):  # only an outermost module can, and only in a recent torch
                part.reset_iter_state()  # or the next training step would find this forward pass unfinished
        raise
    else:
        vote(has_finished=True)
    finally:
        for part in gathering:
            part.reshard()  # the outermost keeps its weights for a backward pass, which will not come


@contextmanager
def failing_last() -> Iterator[None]:
    """Make a rank that has failed wait for the rest, because torchrun kills them all as soon as one exits so.

    The ranks meet in the key-value store that torchrun's agent serves.
    """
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
