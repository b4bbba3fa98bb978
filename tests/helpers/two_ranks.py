"""Started by torchrun: trains with and without a monitor, under DDP and FSDP2, while rank 1 fails twice."""

import os
from contextlib import ExitStack
from datetime import timedelta

import torch
import torch.distributed as dist
from own_models import GPT, tokens, train_step
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

import bbp


def sharded(model):
    for block in model.layers:
        fully_shard(block)
    return fully_shard(model)


def failing(after):
    calls = []

    def hook(*_):
        calls.append(None)
        if len(calls) > after:
            raise torch.OutOfMemoryError("out of memory")

    return hook


def train(wrap, monitor):
    inner = GPT()
    model = wrap(inner)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in range(4):
        train_step(model, optimizer, tokens(2, 10 * step + dist.get_rank()))
        with ExitStack() as faults:
            if dist.get_rank() == 1 and step in (1, 2):  # as a block begins, and then outside all of them
                place = inner.layers[2] if step == 1 else inner.norm
                faults.enter_context(place.register_forward_pre_hook(failing(after=3)))
            if monitor and step in (1, 2) and dist.get_rank() == 1:
                assert "out of memory" in monitor.record(model, step).error
            elif monitor:
                monitor.record(model, step)
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for name, wrap in (("ddp", torch.nn.parallel.DistributedDataParallel), ("fsdp", sharded)):
        weights = train(wrap, bbp.Monitor(tokens(), db=f"{name}.db", interventions=["swap", "mlp"]))
        assert all(torch.equal(weights[key], x) for key, x in train(wrap, None).items())
        if dist.get_rank() == 0:
            torch.save(weights, f"{name}.pt")
    dist.destroy_process_group()
