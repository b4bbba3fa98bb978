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
from torch import Tensor, nn

from bbp.core.errors import BbpError, CheckpointError, ForwardError
from bbp.engine.model.borrowing import replaced_forwards


def is_first_rank() -> bool:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not is_distributed or torch.distributed.get_rank() == 0


def _gathering_modules(module: nn.Module) -> dict[Any, Any]:
    """Find the modules that FSDP makes gather their weights, each with the module whose forward then uses them."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return {}
    kinds = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)
    return {x: x._modules.get("_fsdp_wrapped_module", x) for x in module.modules() if isinstance(x, kinds)}


def is_sharded(module: nn.Module) -> bool:
    """Say whether the weights are sharded by FSDP of either generation, tensor parallelism or DeepSpeed's ZeRO-3."""
    return bool(_gathering_modules(module)) or any(
        type(weight).__name__ == "DTensor" or hasattr(weight, "ds_id") for weight in module.parameters()
    )


def computing_device(module: nn.Module, weight: Tensor) -> torch.device:
    """Give the device that a model with this weight computes on. FSDP may offload the weights to main memory."""
    if weight.is_cpu and is_sharded(module) and "nccl" in torch.distributed.get_backend() and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return weight.device


class _OtherRankFailed(CheckpointError):
    pass


# A vote says where a rank is, or that it has failed. The values from 0 up between these are for `Ranks.least`.
_AT_MODULE = -1
_AT_PASS = -2
_AT_RETRY = -3
_AT_END = -4
_FAILED = 2**40


class Ranks:
    """The processes that measure a model together. This class is for a model that one process holds whole."""

    def least(self, value: int) -> int:
        """Give the least of the ranks' values, which are from 0 up."""
        return value

    def require_all_failed(self) -> None:
        """Call this before going on after an error. It raises unless every rank met one at the same place."""
        self.least(_AT_RETRY)

    def before_pass(self) -> None:
        """Call this before a forward pass. It raises unless every rank is about to make one."""
        self.least(_AT_PASS)


class _VotingRanks(Ranks):
    """Ranks that share the weights, and vote so that none waits for the share of one that has failed.

    They vote before each gathering of weights, and a rank that has failed joins the next vote, whichever that is.
    """

    def __init__(self, device: torch.device) -> None:
        self._ballot = torch.zeros(2, dtype=torch.int64, device=device)  # made now, since memory may run out

    def tally(self, vote: int) -> tuple[int, int]:
        """Cast a vote, and give the least and the greatest of all."""
        self._ballot[0] = -vote
        self._ballot[1] = vote
        torch.distributed.all_reduce(self._ballot, torch.distributed.ReduceOp.MAX)
        negated, greatest = self._ballot.tolist()
        return -negated, greatest

    def least(self, value: int) -> int:
        least, greatest = self.tally(value)
        if greatest >= _FAILED:
            raise _OtherRankFailed("Another rank could not measure the model. Its own message says why.")
        if least < min(0, greatest):
            raise _OtherRankFailed("The ranks were given different work. Give each the same tokens and settings.")
        return least

    def before_module(self, *_: Any) -> None:
        self.least(_AT_MODULE)


@contextmanager
def ranks_in_step(module: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> Iterator[Ranks]:
    """Measure a sharded model so that, if one rank fails, all raise. An error that not all met is a CheckpointError."""
    gathering = _gathering_modules(module)
    ranks = _VotingRanks(device)
    held: list[Exception] = []

    # An error is held back until FSDP has finished with the module, which would otherwise stay half gathered.
    def holding_errors(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        except Exception as error:
            held.append(error)
            return None

    def voting_first(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        ranks.before_module()
        return forward(*args, **kwargs)

    def raise_held(*_: Any) -> None:
        if held:
            raise held.pop()

    try:
        with ExitStack() as stack:
            stack.enter_context(replaced_forwards({x: partial(holding_errors, x.forward) for x in gathering.values()}))
            for part in gathering or blocks:
                if gathering.get(part, part) is part:
                    stack.enter_context(part.register_forward_pre_hook(ranks.before_module, prepend=True))
                else:  # the older FSDP gathers in its forward method, after hooks that might fail
                    stack.enter_context(replaced_forwards({part: partial(voting_first, part.forward)}))
                stack.enter_context(part.register_forward_hook(raise_held))
            yield ranks
    except Exception as error:
        vote = _FAILED + isinstance(error, ForwardError)  # which the caller may try again, if all the ranks do
        is_shared = isinstance(error, _OtherRankFailed) or ranks.tally(vote) == (vote, vote)
        for part in gathering:
            with suppress(AttributeError, RuntimeError):  # only an outermost module can, and only in a recent torch
                part.reset_iter_state()  # or the next training step would find this forward pass unfinished
        if isinstance(error, BbpError) and not is_shared:
            raise CheckpointError(str(error)) from error
        raise
    else:
        ranks.least(_AT_END)
    finally:
        for part, inner in gathering.items():
            if part is inner:  # as in FSDP2, whose outermost module keeps its weights for a backward pass
                part.reshard()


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
