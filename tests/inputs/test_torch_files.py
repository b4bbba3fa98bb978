"""Files from torch.save: foreign objects are skipped, damage is refused, and no pickled code runs."""

import collections
import datetime
import enum
import functools
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoint_writers import WRITERS, assert_holds, run_folder, save_distributed
from sweeps import (
    load,
)
from tiny import tiny_model
from torch import nn

from bbp.errors import BbpError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Payload:
    def __reduce__(self):
        return exec, ("open('code-ran', 'w').close()",)


class Settings(dict):
    class Kind(enum.Enum):
        SMALL = 1


class Steps(list):
    pass


Point = collections.namedtuple("Point", "x y")
FOREIGN = {
    "dictionary": Settings(lr=0.1, inner=Settings(kind=Settings.Kind.SMALL)),
    "containers": [Steps([1, 2]), Steps([1]), collections.deque([1, 2]), collections.defaultdict(list, a=[1])],
    "builtins": [frozenset({1}), range(3), slice(1), 1j, bytearray(b"x"), 2**70, Point(1, 2), int, len],
    "numpy": [np.arange(3), np.float32(1), np.random.get_state(), np.random.default_rng(0)],
    "library": [datetime.datetime(2020, 1, 1), functools.partial(torch.optim.Adam, lr=1), Path("data")],
    "torch": [
        nn.Linear(2, 2),
        torch.optim.SGD([nn.Parameter(torch.ones(1))]),
        torch.Generator(),
        torch.eye(2).to_sparse(),
    ],
    "config": tiny_model(blocks=3).config,
}


@pytest.mark.parametrize(
    ("kind", "is_old"), [*((kind, False) for kind in FOREIGN), ("dictionary", True), ("numpy", True)]
)
def test_foreign_objects_beside_the_weights_are_skipped(kind, is_old):
    model = tiny_model(blocks=3)
    path, allowed = run_folder(model) / "step1.ckpt", set(torch.serialization.get_safe_globals())
    saved = {"before": FOREIGN[kind], "state_dict": model.state_dict()}
    torch.save(saved, path, _use_new_zipfile_serialization=not is_old)
    assert_holds(path, model)
    assert set(torch.serialization.get_safe_globals()) >= allowed
    assert not any(isinstance(x, tuple) for x in set(torch.serialization.get_safe_globals()) - allowed)


def test_file_that_torch_refuses_is_refused():
    model = tiny_model(blocks=3)
    path = run_folder(model) / "step1.pt"
    torch.save({"model": model.state_dict()}, path)
    with zipfile.ZipFile(path) as archive:
        header = archive.getinfo("step1/data/5").header_offset
    with path.open("r+b") as file:
        file.seek(header)
        file.write(bytes(4096))
    with pytest.raises(RuntimeError):
        torch.load(path)
    with pytest.raises(BbpError, match="damaged"):
        load(path)


def test_the_old_format_cannot_be_streamed_since_it_stays_in_memory():
    model = tiny_model(blocks=3)
    WRITERS["old.pt"](model, path := run_folder(model) / "old.pt")
    with pytest.raises(BbpError, match="cannot be streamed"):
        load(path, stream=True)


def test_no_pickled_code_runs():
    model = tiny_model(blocks=3)
    out = run_folder(model)
    torch.save({"model": model.state_dict(), "settings": Payload()}, out / "beside.pt")
    assert_holds(out / "beside.pt", model)
    torch.save(model, out / "whole.pt")
    torch.save({"model": Payload()}, out / "instead.pt")
    (out / "bare.pt").write_bytes(pickle.dumps(Payload()))
    save_distributed(model.state_dict(), out / "step-1")
    (out / "step-1/.metadata").write_bytes(pickle.dumps(Payload()))
    for name in ("whole.pt", "instead.pt", "bare.pt", "step-1"):
        with pytest.raises(BbpError, match="damaged" if name == "step-1" else "runs no pickled code"):
            load(out / name)
    assert not Path("code-ran").exists()


def test_foreign_object_among_the_weights_is_refused():
    model = tiny_model(blocks=3)
    path = run_folder(model) / "step1.pt"
    torch.save(model.state_dict() | {"model.norm.weight": Payload()}, path)
    with pytest.raises(BbpError, match=r"holds model\.norm\.weight as .*exec"):
        load(path)


def test_distributed_checkpoint_in_another_serialization_is_refused():
    filesystem = pytest.importorskip("torch.distributed.checkpoint.filesystem")
    if not hasattr(filesystem, "SerializationFormat"):
        pytest.skip("this release of torch has only one")
    model = tiny_model(blocks=3)
    path = run_folder(model) / "step-1"
    writer = filesystem.FileSystemWriter(path, serialization_format=filesystem.SerializationFormat.SAFETENSORS)
    torch.distributed.checkpoint.save(model.state_dict(), storage_writer=writer)
    with pytest.raises(BbpError, match="SAFETENSORS"):
        load(path)
