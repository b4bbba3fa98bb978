"""Started by torchrun: trains with and without a monitor, under DDP and both FSDPs, while rank 1 fails now and then."""

import json
import os
from collections import Counter
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from own_models import GPT, NeedsAutocast, OneWindowOnly, tokens, train_step
from task_items import choice_items, write_jsonl
from tiny import tiny_model
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils._python_dispatch import TorchDispatchMode

import bbp
from bbp.engine.loading.demo import byte_tokenizer

INTERVENTIONS = ["swap", "mlp"]
# By step: the module at which rank 1 fails, and after how many calls.
FAULTS = {1: ("layers.2", 0), 2: ("layers.1.attn", 1), 3: ("norm", 1), 4: ("layers.2", 3), 5: ("tokens", 2)}
LAST_STEP = 6


def fsdp2(model):
    for block in model.layers:
        fully_shard(block)
    return fully_shard(model)


def fsdp1(model):
    policy = ModuleWrapPolicy([model.block])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True)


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
    for step in range(LAST_STEP + 1):
        train_step(model, optimizer, tokens(2, 10 * step + dist.get_rank()))
        if monitor and step in FAULTS and dist.get_rank() == 1:
            place, after = FAULTS[step]
            with ExitStack() as fault:
                fault.enter_context(inner.get_submodule(place).register_forward_pre_hook(failing(after)))
                assert "out of memory" in monitor.record(model, step).error
        elif monitor:
            monitor.record(model, step)
    if wrap is fsdp1:  # its own state dict needs a GPU
        with FullyShardedDataParallel.summon_full_params(model):
            return {name: x.detach().clone() for name, x in model.named_parameters()}
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


class Collectives(TorchDispatchMode):
    """Counts the messages between the ranks."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.counts.update(name for name in ("allgather", "allreduce") if name in str(operator))
        return operator(*args, **(kwargs or {}))


def costs(wrap):
    model, monitor = wrap(GPT(blocks=32)), bbp.Monitor(tokens(), db=f"{wrap.__name__}-costs.db")
    optimizer, counts = torch.optim.SGD(model.parameters(), 0.01), {}
    for step in range(2):
        with Collectives() as training:
            train_step(model, optimizer, tokens())
        with Collectives() as recording:
            assert monitor.record(model, step).error is None
        counts |= {"training": training.counts, ("first record", "later record")[step]: recording.counts}
    return counts


def profiles():
    cases = {f"rows {rows}": (GPT, {"batch_size": rows}) for rows in (1, 4, 12, 1000)}
    cases |= {"autocast": (NeedsAutocast, {}), "one window": (OneWindowOnly, {})}
    found = {name: bbp.profile(fsdp2(kind()), tokens(), **options) for name, (kind, options) in cases.items()}
    return {name: {metric: x.per_window(metric).tolist() for metric in ("kl", "r_nat")} for name, x in found.items()}


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    for name, wrap in (("ddp", torch.nn.parallel.DistributedDataParallel), ("fsdp2", fsdp2), ("fsdp1", fsdp1)):
        without = train(wrap, None)
        for db, interventions in ((f"{name}.db", INTERVENTIONS), (f"{name}-bypass.db", [])):
            weights = train(wrap, bbp.Monitor(tokens(), db=db, interventions=interventions))
            assert all(torch.equal(weights[key], x) for key, x in without.items())
        if dist.get_rank() == 0:
            torch.save(weights, f"{name}.pt")
    results = {"costs": {wrap.__name__: costs(wrap) for wrap in (fsdp2, fsdp1)}, "profiles": profiles()}
    task = {"task": write_jsonl(choice_items(), f"task-{dist.get_rank()}.jsonl"), "tokenizer": byte_tokenizer()}
    sharded = tiny_model()
    for part in (*sharded.model.layers, sharded):
        fully_shard(part)
    results["task"] = [bbp.profile(x, **task).per_window("kl").tolist() for x in (sharded, tiny_model())]
    different = bbp.Monitor(tokens(), db="different.db", interventions=INTERVENTIONS[: dist.get_rank()])
    results["different"] = different.record(fsdp2(GPT()), 0).error
    if dist.get_rank() == 0:
        Path("results.json").write_text(json.dumps(results))
    dist.destroy_process_group()
