"""Files that could be read in two ways. bbp settles which from evidence, or refuses, and says what it took."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import torch
from databases import execute
from pyarrow import parquet
from safetensors.torch import load_file, save_file
from sweeps import TEXT, measured, numbers, profile, read_text, refusal, stored_files
from tiny import SMALL, query, save, save_run, tiny_model, write_text

from bbp.engine.loading.demo import byte_tokenizer
from bbp.errors import BbpError

ZIPF = np.random.default_rng(0).permutation(50_000)[np.random.default_rng(0).zipf(1.2, 40_000) % 50_000]


@pytest.fixture(autouse=True)
def _text():
    write_text()


def write_table(name, columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if name.endswith(".parquet"):
        parquet.write_table(pyarrow.table(columns), name)
    else:
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def ids_in(source, **options):
    return read_text(source, limit=1000, **options).open(50_304)[:].tolist()


def test_what_was_taken_is_said_in_a_dry_run_and_a_real_one_and_stored(bbp):
    save(model := tiny_model(blocks=3), "model")
    torch.save({"state_dict": model.state_dict()}, "step=5.ckpt")
    write_table("val.jsonl", {"id": ["a"], "Body": ["Once upon a time " * 99]})
    np.array(byte_tokenizer().encode("Twice below a space " * 99), "u4").tofile("ids.bin")
    command = ["eval", "step=5.ckpt", "--config", "model", "--text", "val.jsonl", "--text", "ids.bin", *SMALL]
    lines = {
        f"Reading the weights from {Path.cwd()}/step=5.ckpt, under the key state_dict.",
        f"Reading {Path.cwd()}/val.jsonl as text from the field Body, which begins 'Once upon a '.",
        f"Reading {Path.cwd()}/ids.bin as uint32 token ids, which begins 'Twice below '.",
    }
    assert set(bbp(*command, "--dry-run").stderr.splitlines()) == lines
    assert stored_files() == []
    assert set(bbp(*command).stderr.splitlines()) >= lines
    assert query("SELECT environment ->> 'weights' FROM executions") == [("under the key state_dict",)]
    assert "the field Body" in query("SELECT text_options ->> 'read_as' FROM contexts")[0][0]


def test_trained_weights_beside_their_average_are_named_and_can_be_taken(bbp):
    average, trained = tiny_model(blocks=3, seed=1), tiny_model(blocks=3)
    save(trained, "trained"), save(average, "average"), Path("out").mkdir()
    saved = {"state_dict": average.state_dict(), "current_model_state": trained.state_dict()}
    torch.save(saved, "out/step=5.ckpt")
    command = ["eval", "out", "--config", "trained", *TEXT]
    assert "not under current_model_state, which --weights-key" in bbp(*command, "--db", "usual.db").stderr
    assert numbers("usual.db") == profile(bbp, "average", db="average.db")
    assert "changed" in refusal(bbp(*command, "--weights-key", "current_model_state", "--db", "usual.db", fails=True))
    assert "'current_model_state']" in refusal(bbp(*command, "--weights-key", "ema", "--db", "no.db", fails=True))
    bbp(*command, "--weights-key", "current_model_state")
    torch.save(saved, "out/step=6.ckpt")
    bbp("eval", "out")
    assert numbers() == 2 * profile(bbp, "trained", db="trained.db")
    later = ["eval", "out/step=6.ckpt", *command[2:], "--weights-key", "current_model_state", "--db", "usual.db"]
    assert "A run has one kind" in bbp(*later, fails=True).stderr


def test_tensors_beside_the_model_are_named_and_those_inside_it_refused(bbp):
    expected = profile(bbp, save(tiny_model(blocks=3), "model"), db="plain.db")
    weights = load_file("model/model.safetensors")
    save_file(
        weights | {"v_head.summary.weight": torch.ones(1, 32), "model.layers.1.mlp.up_proj.bias": torch.zeros(48)},
        "model/model.safetensors",
        {"format": "pt"},
    )
    assert "Leaving out v_head" in bbp("eval", "model", *TEXT).stderr
    assert numbers() == expected
    for name in (
        "model.layers.1.mlp.gain",
        "model.layers.0.self_attn.q_norm.weight",
        "lm_head.bias",
        "model.wpe.weight",
    ):
        save_file(weights | {name: torch.ones(8)}, "model/model.safetensors", {"format": "pt"})
        assert f"1 unexpected, such as {name}." in refusal(bbp("eval", "model", *TEXT, "--db", "inside.db", fails=True))
    shutil.copy(save(tiny_model(blocks=4), "deeper") / "model.safetensors", "model")
    assert "unexpected, such as model.layers.3." in refusal(bbp("eval", "model", *TEXT, "--db", "x.db", fails=True))


def verl(model, step):
    folder = save(model, f"run/global_step_{step}/actor/huggingface")
    torch.save({"position": step}, f"run/global_step_{step}/data.pt")
    return folder


def zero_2(model, step):
    (folder := Path(f"run/global_step_{step}")).mkdir(parents=True)
    save(model, "run").joinpath("model.safetensors").unlink()
    Path("run/zero_to_fp32.py").touch()
    torch.save({"module": model.state_dict(), "optimizer": None}, folder / "mp_rank_00_model_states.pt")
    torch.save({"optimizer_state_dict": {}}, folder / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
    return folder / "mp_rank_00_model_states.pt"


@pytest.mark.parametrize("write", [verl, zero_2])
def test_model_below_its_steps_folder_takes_that_name_however_it_is_given(bbp, monkeypatch, write):
    monkeypatch.setattr("bbp.measure.watching.POLL_SECONDS", 0.01)
    models = [write(tiny_model(blocks=3, seed=step), step) for step in (5, 20)]
    expected = profile(bbp, save_run("usual", (5, 20), blocks=3), db="usual.db")
    for number, sources in enumerate((["run"], models[::-1], ["run/global_step_5", "run/global_step_20"])):
        assert profile(bbp, *sources, db=f"{number}.db") == expected
        assert measured(f"{number}.db") == ["global_step_5", "global_step_20"]
        assert query("SELECT name FROM trajectories", db=f"{number}.db") == [("run",)]
    bbp("eval", "run", *TEXT, "--watch", "--idle", "0s")
    assert numbers() == expected


def test_one_of_a_steps_two_models_takes_the_steps_name_and_a_mixture_is_refused(bbp):
    for step in (5, 20):
        for role in ("actor", "critic"):
            save(tiny_model(blocks=3, seed=step + len(role)), f"run/step_{step}/{role}")
    bbp("eval", "run/step_20/actor", "run/step_5/actor", *TEXT)
    assert measured() == ["step_5", "step_20"]
    shutil.rmtree("run/step_5/actor"), shutil.rmtree("run/step_20/critic")
    assert "may be different models" in refusal(bbp("eval", "run", *TEXT, "--db", "mixed.db", fails=True))


def test_folders_of_numbered_jobs_are_not_steps(bbp):
    for job in (4711, 4712):
        save(tiny_model(blocks=3, seed=job), f"jobs/{job}/final")
    assert "jobs has no config.json" in refusal(bbp("eval", "jobs", *TEXT, fails=True))


def test_models_that_only_share_a_folder_with_a_step_keep_their_names(bbp):
    models = [save(tiny_model(blocks=3, seed=len(name)), f"step100-trial/{name}") for name in ("base", "tuned")]
    bbp("eval", *models, *TEXT)
    assert measured() == ["base", "tuned"]


@pytest.mark.parametrize("name", ["val.jsonl", "val.parquet"])
def test_names_match_in_any_case_and_an_exact_one_wins(name):
    assert read_text(write_table(name, {"id": ["a"], "TEXT": ["b"]}), limit=1000).content == "b"
    assert read_text(write_table(name, {"id": ["a"], "Ask": ["b"]}), fields=["ask"], limit=1000).content == "b"
    assert read_text(write_table(name, {"text": ["a"], "Text": ["b"]}), limit=1000).content == "a"
    assert read_text(name, fields=["Text"], limit=1000).content == "b"
    write_table(name, {"Input_IDs": [[4, 5, 0]], "Attention_Mask": [[1, 1, 0]]})
    assert read_text(name, limit=1000)[:].tolist() == [4, 5]


@pytest.mark.parametrize("name", ["val.jsonl", "val.parquet"])
@pytest.mark.parametrize("value", ["[1, 2]", "[ 1  2 ... 9]", "17 4 256", '[{"kind": "user"}]', "{'a': 1}", "['x']"])
def test_only_string_is_no_evidence_if_it_is_serialized(name, value):
    with pytest.raises(BbpError, match=r"only string in .*, column, holds lists"):
        read_text(write_table(name, {"column": ["", value]}), limit=1000)
    assert read_text(name, fields=["column"], limit=1000).content.strip() == value
    assert read_text(write_table(name, {"column": ["[1] See [2]", value]}), limit=1000).content.endswith(value)


@pytest.mark.parametrize(
    "value", [[5, 6, 7, 8, 900], "[ 5  6  7\n 800 ... 9]", [{"role": "user", "content": "Why?"}]], ids=str
)
@pytest.mark.parametrize("fields", [[], ["text"]])
def test_list_that_was_saved_as_a_string_is_no_text(value, fields):
    with pytest.raises(BbpError, match="text holds a list"):
        read_text(write_table("val.jsonl", {"text": ["", str(value)]}), fields=fields, limit=1000)
    among_prose = write_table("val.jsonl", {"text": ["Some prose. " * 9, str(value)]})
    assert read_text(among_prose, fields=fields, limit=1000).content.endswith(str(value))


def test_only_string_is_no_evidence_beside_a_text_of_another_type():
    with pytest.raises(BbpError, match=r"field text of .* does not hold strings"):
        read_text(write_table("val.parquet", {"id": ["doc-1"], "text": [b"words"]}), limit=1000)


def test_stored_windows_go_on_where_the_text_is_now_read_in_another_way(bbp):
    write_table("val.jsonl", {"Text": ["one " * 99], "body": ["two " * 99]})
    command = ["eval", save(tiny_model(blocks=3), "model"), "--text", "val.jsonl", *SMALL]
    bbp(*command, "--text-field", "body")
    execute("UPDATE contexts SET text_options = json_remove(text_options, '$.read_as', '$.text_field')")
    assert "read it in another way" in refusal(bbp(*command, fails=True))
    bbp("eval", "model")


def test_source_tree_is_read_without_what_is_not_text(caplog):
    Path("src/__pycache__").mkdir(parents=True)
    Path("src/__pycache__/a.pyc").write_bytes(bytes(range(256)))
    Path("src/package.json").write_text(json.dumps({"name": "app", "private": True}, indent=2))
    Path("src/tsconfig.json").write_text('{"target": "es6", "module": "none"}')
    Path("src/README.md").write_text("Read me")
    with pytest.raises(BbpError, match=r"package\.json"):  # these may be the data, so their fault is reported
        read_text("src", limit=1000)
    Path("src/a.py").write_text("pass")
    assert read_text("src", limit=1000).content == "Read me\n\npass"
    assert "Skipped 3 of the 5 files" in caplog.text
    Path("src/a.py").write_text(code := 1000 * "pass\n")
    np.save("src/fixture.npy", np.arange(9))
    Path("src/losses.jsonl").write_text('{"loss": 1.0}\n')
    assert read_text("src", limit=10_000).content.strip() == "Read me\n\n" + code.strip()


@pytest.mark.parametrize("dtype", ["?", "u1", "u2", "u4"])
@pytest.mark.parametrize("options", [{}, {"token_dtype": "uint16"}])
def test_mask_among_token_files_is_refused_by_name(dtype, options):
    Path("sft").mkdir()
    ZIPF.astype("u2").tofile("sft/ids.npy")
    (np.arange(len(ZIPF)) % 500 > 120).astype(dtype).tofile("sft/mask.npy")
    with pytest.raises(BbpError, match=r"sft/mask\.npy (has far fewer|seems to hold single bytes|holds uint32)"):
        ids_in("sft", **options)


def test_flag_makes_ids_of_a_binary_file_of_any_name_and_is_remembered(bbp):
    (ZIPF % 261).astype("u2").tofile("00.ds")
    command = ["eval", save(tiny_model(blocks=3), "model"), "--text", "00.ds", *TEXT]
    assert "--token-dtype" in refusal(bbp(*command, fails=True))
    bbp(*command, "--token-dtype", "uint16")
    bbp(*command)
    assert query("SELECT text_tokens FROM contexts") == [(len(ZIPF),), (len(Path("text.txt").read_text()),)]


def test_bytes_are_not_taken_for_wider_ids():
    Path("val.bin").write_bytes(content := b"\0" + Path("text.txt").read_bytes())
    with pytest.raises(BbpError, match="--token-dtype uint8"):
        ids_in("val.bin")
    assert ids_in("val.bin", token_dtype="uint8") == list(content)


@pytest.mark.parametrize("dtype", ["u2", "u4"])
@pytest.mark.parametrize(
    "header",
    [
        b"",
        np.array([31_337, 7, len(ZIPF), *[0] * 253], "u4").tobytes(),
        b"LITPKDS" + (1).to_bytes(8, "little") + b"\x08" + (2**16).to_bytes(8, "little"),
        json.dumps({"tokenizer": "gpt2", "count": len(ZIPF), "written by": "some script"}).encode().ljust(128),
    ],
    ids=["none", "numbers", "short", "words"],
)
def test_unknown_header_is_refused(header, dtype):
    Path("val.bin").write_bytes(header + ZIPF.astype(dtype).tobytes())
    try:
        ids = ids_in("val.bin", token_dtype=np.dtype(dtype).name)
    except BbpError as error:
        assert header and "unlike the rest" in str(error)
    else:
        assert max(ids) >= 50_304 if header else list(ids) == list(ZIPF)  # an id that is no token is refused later


def test_last_checkpoint_that_is_no_better_than_chance_gets_a_warning(bbp):
    model, ids = tiny_model(blocks=3), torch.tensor([byte_tokenizer().encode(Path("text.txt").read_text()[:60])])
    save(model, "out/step0")
    assert (
        "step0, the last checkpoint of run 0, predicts text no better than chance" in bbp("eval", "out", *TEXT).stderr
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(10):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    save(model, "out/step10")
    assert "chance" not in bbp("eval", "out", *TEXT).stderr
