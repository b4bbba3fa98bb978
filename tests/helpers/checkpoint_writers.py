"""Saving a model in each form that training code writes, by the libraries that write it."""

import argparse
import zipfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_model
from sweeps import (
    load,
)
from tiny import save
from torch import nn

from bbp.engine.loading.weights import value_of


def run_folder(model, folder="out"):
    """With the config and tokenizer, and no weights."""
    (save(model, folder) / "model.safetensors").unlink()
    return Path(folder)


def optimizer_state(model):
    return {"state": {name: {"exp_avg": torch.ones_like(x)} for name, x in model.named_parameters()}, "lr": 0.1}


def held(model, name):
    return nn.ModuleDict({name: model})


def prefixed(model, prefix):
    return {prefix + name: x for name, x in model.state_dict().items()}


def as_views(model):
    """Transposed, and within one flat storage, as FSDP and DeepSpeed leave them."""
    state = model.state_dict()
    flat = torch.cat([x.t().flatten() for x in state.values()]).split([x.numel() for x in state.values()])
    return {name: part.view(x.t().shape).t() for (name, x), part in zip(state.items(), flat, strict=True)}


def lightning(model):
    return {
        "epoch": 0,
        "state_dict": held(model, "net").state_dict(),
        "optimizer_states": [optimizer_state(model)],
        "hyper_parameters": argparse.Namespace(lr=0.1, data=Path("data"), dtype=torch.bfloat16, tags={"a"}),
        "callbacks": {"EMA": {"weights": {name: 0 * x for name, x in model.state_dict().items()}}},
    }


def with_attributes(model):
    """As in every full state dict from FSDP1."""
    state = {name: x.clone() for name, x in model.state_dict().items()}
    for tensor in state.values():
        tensor._has_been_cloned = True
    return state


def save_distributed(state, path):
    dcp.save(state, checkpoint_id=path)


WRITERS = {
    "plain.pt": lambda model, path: torch.save(model.state_dict(), path),
    "parameters.pth": lambda model, path: torch.save(dict(model.named_parameters()), path),
    "old.pt": lambda model, path: torch.save({"model": as_views(model)}, path, _use_new_zipfile_serialization=False),
    "fsdp1.pt": lambda model, path: torch.save(with_attributes(model), path),
    "views.pt": lambda model, path: torch.save(as_views(model), path),
    "ddp.pt": lambda model, path: torch.save(
        {"model_state_dict": prefixed(model, "module._orig_mod."), "optimizer": optimizer_state(model), "step": 5}, path
    ),
    "unusual-key.pt": lambda model, path: torch.save({"lm": prefixed(model, "model._orig_mod.")}, path),
    "lightning.ckpt": lambda model, path: torch.save(lightning(model), path),
    "wrapped.safetensors": lambda model, path: save_model(held(model, "model"), path),
    "distributed": lambda model, path: save_distributed(model.state_dict(), path),
    "distributed-under-a-key": lambda model, path: save_distributed(
        {"model": model.state_dict(), "optimizer": optimizer_state(model)}, path
    ),
    "distributed-beside-state": lambda model, path: save_distributed(
        {**model.state_dict(), "optimizer": optimizer_state(model), "train_state": {"step": torch.tensor(3)}}, path
    ),
    "trainer-fsdp": lambda model, path: save_distributed({"model": model.state_dict()}, path / "pytorch_model_fsdp_0"),
}


def assert_holds(path, model):
    for stream in (False, True) if zipfile.is_zipfile(path) or path.suffix not in (".pt", ".ckpt") else (False,):
        found = {name: value_of(x) for name, x in load(path, stream=stream).named_parameters()}
        torch.testing.assert_close(found, dict(model.float().named_parameters()), rtol=0, atol=0)
