from pathlib import Path

import plain
import torch
import transformers

from bbp.engine.loading import demo
from bbp.inputs.data import demo_text


def test_demo_really_learns_and_a_seed_repeats(monkeypatch):
    monkeypatch.setitem(demo.SIZES, "num_hidden_layers", 3)
    monkeypatch.setattr(demo, "LENGTH", 32)
    texts = [demo_text.training_part(name)[:20_000] for name in demo_text.NAMES]
    demo.train_demos({1: Path("a"), 2: Path("b")}, (1, 30), texts)
    demo.train_demos({1: Path("again")}, (1, 30), texts)
    ids = transformers.AutoTokenizer.from_pretrained("a")(
        demo_text.held_out("demo-general")[:200], return_tensors="pt"
    ).input_ids
    with torch.no_grad():
        loss = {
            x: plain.load(x)(ids, labels=ids).loss.item() for x in ("a/step1", "a/step30", "b/step30", "again/step30")
        }
    assert loss["a/step30"] < loss["a/step1"] - 1
    assert loss["again/step30"] == loss["a/step30"] != loss["b/step30"]


def test_held_out_text_is_not_trained_on():
    for name in demo_text.NAMES:
        trained = set(demo_text.training_part(name).split("\n\n"))
        assert not [x for x in demo_text.held_out(name).split("\n\n")[1:] if x in trained and x.strip()]
