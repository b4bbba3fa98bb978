"""`python save_on_ranks.py MODEL FOLDER` saves a model and its optimizer from three processes."""

import multiprocessing
import os
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, init_device_mesh

RANKS = 3  # which divides few of the sizes


def save(rank, model, folder):
    torch.distributed.init_process_group("gloo", Path("rendezvous").absolute().as_uri(), rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    # By columns where FSDP can, as tensor parallelism does.
    fully_shard(model, mesh=mesh, shard_placement_fn=lambda x: Shard(1 if x.shape[1:] == (48,) else 0))
    weights, optimizer = get_state_dict(model, torch.optim.AdamW(model.parameters()))
    dcp.save({"app": {"model": weights, "optim": optimizer}, "step": 10}, checkpoint_id=folder)
    if hasattr(dcp, "HuggingFaceStorageWriter"):  # as save_pretrained(distributed_checkpoint=True) does
        dcp.save(weights, storage_writer=dcp.HuggingFaceStorageWriter(f"{folder}-shards", save_distributed=True))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    loaded = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
    fork = multiprocessing.get_context("fork")  # so that torch is imported once
    processes = [fork.Process(target=save, args=(rank, loaded, sys.argv[2])) for rank in range(RANKS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
