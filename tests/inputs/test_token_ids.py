"""Token ids in place of text."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from prunings import halves
from pyarrow import parquet
from sweeps import WITHOUT_TORCH, in_new_process, read_text, refusal, stored_files, windows_of_text
from tiny import SMALL, query, save, tiny_model, tokenizer_with, write_text

from bbp.core.settings import Evaluation, Resources
from bbp.core.windows import window_starts
from bbp.errors import BbpError
from bbp.inputs.data import contents
from bbp.inputs.data.sources import source_at
from bbp.measure.planning import Plan
from bbp.prune.samples import Samples
from bbp.prune.terms import Request


def zipf(vocabulary, count=6000):
    return np.random.default_rng(0).zipf(1.1, count) % vocabulary


def windows_of(source, vocabulary, tokenizer=None, **settings):
    return windows_of_text(
        source, tokenizer, vocabulary, None, Evaluation(("any",), length=24, **settings), is_task=False
    )[0]


def expected(ids):
    return [ids[start : start + 25].tolist() for start in window_starts(len(ids), (11, 23, 37), 6, 24)]


def write_records(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def olmo(name, ids):
    mapped = np.memmap(name, np.uint32, "w+", shape=ids.shape)
    mapped[:] = ids
    mapped.flush()


def llm_c(name, ids):
    header = np.zeros(256, np.int32)
    header[:3] = 20240520, 1, len(ids)
    Path(name).write_bytes(header.tobytes() + ids.astype(np.uint16).tobytes())


def shards(name, ids):
    Path(name).mkdir()
    for number, part in enumerate(np.array_split(ids, 100)):  # so that windows cross from file to file
        np.save(f"{name}/{number:03}.npy", part)
    Path(name, "meta.pkl").write_bytes(b"\x80\x04")


def padded(name, ids):
    rows = np.split(ids, 100)
    write_records(name, ({"input_ids": [*x.tolist(), 0, 0], "attention_mask": [1] * len(x) + [0, 0]} for x in rows))


def tokenized_dataset(name, ids):
    import datasets

    datasets.Dataset.from_dict({"input_ids": np.split(ids, 10), "labels": np.split(-ids, 10)}).save_to_disk(name)


WRITERS = {
    "uint16.bin": lambda name, ids: ids.astype(np.uint16).tofile(name),
    "uint32.bin": lambda name, ids: ids.astype(np.uint32).tofile(name),
    "int64.bin": lambda name, ids: ids.tofile(name),
    "llm-c.bin": llm_c,
    "olmo.npy": olmo,
    "val.npy": lambda name, ids: np.save(name, ids.astype(np.uint16)),
    "rows.npy": lambda name, ids: np.save(name, ids.reshape(-1, 100).astype(">i4")),
    "shards": shards,
    "val.jsonl": lambda name, ids: write_records(
        name, ({"id": "x", "input_ids": x.tolist()} for x in np.split(ids, 8))
    ),
    "padded.jsonl": padded,
    "val.parquet": lambda name, ids: parquet.write_table(pyarrow.table({"input_ids": np.split(ids, 10)}), name),
    "dataset": tokenized_dataset,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_form_gives_the_same_windows(name):
    ids = zipf(50_304)
    WRITERS[name](name, ids)
    assert windows_of(name, 50_304).tokens.tolist() == expected(ids)


@pytest.mark.parametrize(
    ("vocabulary", "dtype"),
    [(4, "u2"), (4, "u4"), (256, "u2"), (256, "u4"), (65_536, "u2"), (65_536, "u4"), (100_278, "u4"), (262_144, "u4")],
)
@pytest.mark.parametrize("count", [6000, 6001])
def test_width_is_worked_out_with_or_without_the_vocabulary(vocabulary, dtype, count):
    ids = zipf(vocabulary, count)
    ids.astype(dtype).tofile("val.bin")
    assert windows_of("val.bin", vocabulary).tokens.tolist() == expected(ids)
    assert windows_of("val.bin", None).tokens.tolist() == expected(ids)


@pytest.mark.parametrize(("ids", "vocabulary"), [(np.arange(6000) % 2, 256), (zipf(50_304), 128_256)])
def test_doubt_asks_for_the_flag_which_settles_it(ids, vocabulary):
    ids.astype(np.uint16).tofile("val.bin")
    with pytest.raises(BbpError, match="--token-dtype uint16"):
        windows_of("val.bin", vocabulary)
    assert windows_of("val.bin", vocabulary, token_dtype="uint16").tokens.tolist() == expected(ids)


def test_flag_against_certain_evidence_is_refused():
    zipf(256).astype(np.uint32).tofile("val.bin")
    np.save("val.npy", zipf(256).astype(np.uint32))
    for name in ("val.bin", "val.npy"):
        with pytest.raises(BbpError, match=r"uint32.* --token-dtype says uint16"):
            windows_of(name, 256, token_dtype="uint16")


@pytest.mark.parametrize("name", WRITERS)
def test_id_outside_the_vocabulary_is_refused_even_outside_the_windows(name):
    ids = zipf(1000)
    ids[-1] = 1000
    WRITERS[name](name, ids)
    with pytest.raises(BbpError, match="token id 1,000, which is outside the model's vocabulary of 1,000"):
        windows_of(name, 1000)


def test_wide_ids_of_another_tokenizer_are_not_taken_for_narrow_ones():
    zipf(128_256).astype(np.uint32).tofile("val.bin")
    with pytest.raises(BbpError, match="outside the model's vocabulary"):
        windows_of("val.bin", 65_536)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.npy", lambda name: np.save(name, np.ones(99)), "float64 values"),
        ("a.npy", lambda name: np.save(name, np.array([[1], [2, 3]], object)), "not a plain array"),
        ("a.npy", lambda name: np.save(name, zipf(99).reshape(60, 100).T), "column by column"),
        ("a.npy", lambda name: np.save(name, -100 * zipf(2)), "id -100, which is no token"),
        ("a.bin", lambda name: Path(name).write_bytes(zipf(999).astype("u4").tobytes()[:-2]), "no whole number"),
        ("a.bin", lambda name: Path(name).write_bytes(b"PK\x03\x04\0\0"), "zip archive"),
        ("a.jsonl", lambda name: write_records(name, [{"input_ids": [1]}, {"input_ids": [1.5]}]), "line 2"),
    ],
)
def test_what_is_not_token_ids_is_refused(name, write, cause):
    write(name)
    with pytest.raises(BbpError, match=cause):
        windows_of(name, 1000)


def test_text_stays_text_whatever_its_name_or_other_fields():
    Path("notes.bin").write_text("plain words\n")
    write_records("both.jsonl", [{"input_ids": [1, 2], "text": "words"}])
    assert read_text("notes.bin", limit=1000).content == "plain words\n"
    assert read_text("both.jsonl", limit=1000).content == "words"
    assert read_text("both.jsonl", fields=["input_ids"], limit=1000)[:].tolist() == [1, 2]


@pytest.mark.parametrize("count", [12_000, 90_000], ids=["read through", "sought"])
def test_long_records_of_ids_are_sampled_evenly(count):
    write_records("val.jsonl", ({"input_ids": x.tolist()} for x in np.split(np.arange(count), count // 50)))
    ids = read_text("val.jsonl", limit=8000)[:]
    assert 6000 < len(ids) <= 8000
    assert 0 < np.diff(ids).min() <= np.diff([*ids, count]).max() < count / 4


def test_huge_file_is_neither_loaded_nor_scanned_but_its_windows_are_checked(monkeypatch):
    monkeypatch.setattr(contents, "CHECKED_WHOLE", 4096)
    monkeypatch.setattr(contents, "CHUNK", 1024)
    ids = zipf(1000, 2_000_000)
    np.save("val.npy", ids)
    tracemalloc.start()
    windows = windows_of("val.npy", 1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert windows.tokens.tolist() == expected(ids)
    assert peak < ids.nbytes / 20
    ids[windows.starts[1]] = 5000
    np.save("val.npy", ids)
    with pytest.raises(BbpError, match="token id 5,000"):
        windows_of("val.npy", 1000)


def test_tokens_give_the_windows_of_their_text_with_bos_in_eval_and_in_memory(bbp):
    tokenizer = tokenizer_with("<s> $A")
    tokenizer.save_pretrained(save(tiny_model(blocks=3), "model", tokenizer=False))
    np.array(tokenizer(write_text().read_text(), add_special_tokens=False)["input_ids"], np.uint16).tofile("ids.bin")
    bbp("eval", "model", "--text", "text.txt", "--text", "ids.bin", *SMALL)
    in_memory = [windows_of(name, 261, tokenizer, windows_per_seed=2).sha256 for name in ("text.txt", "ids.bin")]
    assert query("SELECT bos, context_sha256 FROM contexts") == [(256, in_memory[0])] * 2
    assert in_memory[0] == in_memory[1]


def test_eval_needs_no_tokenizer_and_a_rerun_no_torch(bbp):
    save(tiny_model(blocks=3), "model", tokenizer=False)
    command = ["eval", "model", "--text", "val.bin", *SMALL]
    zipf(300).astype(np.uint16).tofile("val.bin")
    assert "outside the model's vocabulary of 261" in refusal(bbp(*command, fails=True))
    assert stored_files() == []
    zipf(261).astype(np.uint16).tofile("val.bin")
    first = bbp(*command)
    assert query("SELECT bos FROM contexts") == [(None,)]
    tokenizer_with("<s> $A").save_pretrained("model")  # as a trainer does when it ends
    rerun = in_new_process(WITHOUT_TORCH, *command)
    assert (rerun.returncode, rerun.stdout) == (0, first.stdout), rerun.stderr
    zipf(260).astype(np.uint16).tofile("val.bin")
    assert "another text" in bbp(*command, fails=True).stderr


def test_halves_for_pruning_do_not_share_a_token():
    save(tiny_model(blocks=3), "model", tokenizer=False)
    ids = zipf(261)
    np.save("val.npy", ids)
    evaluation = Evaluation((str(Path("model").absolute()),), (source_at("val.npy", domain="val"),), length=24)
    samples = Samples(Plan(Path("bbp.db"), evaluation, Resources()), Request(drop=1))
    cut = {name: windows.tokens.tolist() for name, (windows, x) in samples.cuts.items() if x.role != "long"}
    first, second = map(np.concatenate, halves(ids))
    assert cut == {"val-selection": expected(first), "val-report": expected(second)}
    fitted = samples.fitting_texts()[0]
    assert fitted.size > 1000 and set(fitted.ravel()) <= set(ids[:3000])
    assert samples.cutter.optional_tokenizer is None
