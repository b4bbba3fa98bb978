"""What is meant for sharing names no folder of the machine, and what is forgotten is gone."""

import os
from pathlib import Path

import peft
import pytest
from sweeps import TEXT
from tiny import SMALL, query, save, save_run, tiny_model, write_text


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_shared_outputs_name_no_folder(bbp):
    home = Path("alice smith/secret client").absolute()
    home.mkdir(parents=True)
    os.chdir(home)
    base = save(tiny_model(blocks=4), home / "base")
    tuned = peft.get_peft_model(type(tiny_model()).from_pretrained(base), peft.LoraConfig(init_lora_weights="gaussian"))
    tuned.save_pretrained("out/checkpoint-1")
    save(tiny_model(blocks=4, seed=1), "out/checkpoint-2")
    (save(tiny_model(blocks=4), "out/checkpoint-3") / "model.safetensors").write_bytes(b"damaged")
    text = ["--text", write_text(home / "val.txt"), *SMALL, "--db", home / "bbp.db"]
    bbp("eval", home / "out", *text, fails=True)
    bbp("prune", home / "out/checkpoint-1", "--blocks", 1, *text, "--export", "shared/model")
    bbp("report", "--out", "shared/report.html", "--db", home / "bbp.db")
    bbp("figure", "all", "--format", "svg", "--out", "shared")
    for view in ("profiles", "responses", "results"):
        bbp("export", view, "--out", f"shared/{view}.csv")
    Path("shared/tables.tex").write_text(bbp("stats", "--format", "latex").stdout + bbp("table").stdout)
    assert "secret client" in bbp("status").stdout
    assert all(x in Path("shared/report.html").read_text() for x in ("val.txt", "checkpoint-3 (run 0) failed"))
    for file in filter(Path.is_file, Path("shared").rglob("*")):
        assert b"alice" not in file.read_bytes() and b"client" not in file.read_bytes(), file


@pytest.mark.parametrize("what", [["--trajectory", "secret"], ["--trajectory", "public", "--run", "secret"]])
def test_what_is_forgotten_is_gone_from_the_file(bbp, what):
    write_text()
    bbp("eval", save_run("public", (1, 2), blocks=4), *TEXT)
    bbp("eval", save_run("secret", (1, 2), blocks=4, seed=1), "--text", write_text("secret.txt", seed=1), *SMALL, *what)
    bbp("stats")
    [(window,)] = query(
        "SELECT token_ids FROM windows JOIN contexts ON id = context_id WHERE domain = 'secret' LIMIT 1"
    )
    assert window in Path("bbp.db").read_bytes()
    bbp("forget", *what, "--yes")
    assert window not in Path("bbp.db").read_bytes() and b"secret" not in Path("bbp.db").read_bytes()
    assert query("SELECT count(*) FROM profiles") == [(4,)]
