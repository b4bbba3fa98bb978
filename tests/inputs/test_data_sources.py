"""What a text or a task that the user names turns out to be."""

from pathlib import Path

import pytest

from bbp.core.errors import BbpError
from bbp.core.settings import Evaluation
from bbp.inputs.data.sources import with_sources


def data(**named):
    return Evaluation.of(with_sources(Evaluation, {"sources": "model", **named})).data


@pytest.fixture(autouse=True)
def _files():
    for name in ("src/a.py", "data/val.jsonl.gz", "runs/a=1/notes.txt", "lr=3.txt", "b/val.txt", "mine.yaml", "~x.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


@pytest.mark.parametrize(
    ("kind", "argument", "domain", "form", "address"),
    [
        ("texts", "code=src", "code", "files", "./src"),
        ("texts", "data/val.jsonl.gz", "val", "files", "./data/val.jsonl.gz"),
        ("texts", "runs/a=1/notes.txt", "notes", "files", "./runs/a=1/notes.txt"),
        ("texts", "lr=3.txt", "lr=3", "files", "./lr=3.txt"),
        ("texts", "~x.txt", "~x", "files", "./~x.txt"),
        ("texts", "-", "stdin", "pipe", "-"),
        ("texts", "hellaswag", "hellaswag", "corpus", "hellaswag"),
        ("tasks", "hellaswag", "hellaswag", "harness", "hellaswag"),
        ("tasks", "sums=gsm8k", "sums", "harness", "gsm8k"),
        ("tasks", "mine.yaml", "mine", "harness", "./mine.yaml"),
        ("tasks", "b/val.txt", "val", "files", "./b/val.txt"),
    ],
)
def test_source_is_resolved(kind, argument, domain, form, address):
    [source] = data(**{kind: (argument,)})
    address = str(Path(address).resolve()) if address.startswith("./") else address
    assert (source.domain, source.form, source.address, source.is_task) == (domain, form, address, kind == "tasks")
    assert data(**{kind: {domain: argument.removeprefix(f"{domain}=")}}) == (source,)


@pytest.mark.parametrize(
    ("named", "cause"),
    [
        ({"texts": ("data/val.jsonl.gz", "b/val.txt")}, "both called 'val'"),
        ({"texts": ("b/val.txt",), "tasks": ("val=hellaswag",)}, "both called 'val'"),
        ({"texts": ("=src",)}, "name"),
        ({"texts": ("x=",)}, "source"),
        ({"texts": ("absent.txt",)}, "No text at absent.txt"),
        ({"tasks": ("absent.jsonl",)}, "No task at absent.jsonl"),
        ({"texts": "src"}, "domain"),
        ({"texts": (Path("src"),)}, "domain"),
        ({"texts": {"a": "some words " * 50}}, "not by its content"),
    ],
)
def test_wrong_source_is_refused(named, cause):
    with pytest.raises(BbpError, match=cause):
        data(**named)
