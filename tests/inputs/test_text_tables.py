"""Parquet, Arrow, zstd, CSV and TSV, written by the libraries that people write them with."""

import csv
import io
import json
import logging
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas
import pyarrow
import pytest
from pyarrow import feather, parquet
from sweeps import read_text

from bbp.errors import BbpError

DOCUMENTS = [f' Train {i} left; at {i % 24}:15,\tand the sign\nsaid "é🙂 {i % 7}".' for i in range(700)]
TEXT = "\n\n".join(DOCUMENTS)
TABLE = pyarrow.table({"id": [f"d{i}" for i in range(700)], "text": DOCUMENTS, "scores": [[1.5]] * 700})
FRAME = TABLE.to_pandas()[["id", "text"]]
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS).encode()


def read(source, *, limit=8_000_000, **options):
    return read_text(str(source), limit=limit, **options).content


def read_file(content, name="val.csv", **options):
    Path(name).write_text(content)
    return read(name, **options)


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def dataset():
    import datasets

    datasets.disable_progress_bars()
    return datasets.Dataset(TABLE)


def saved_and_mapped(name):
    import datasets

    dataset().save_to_disk(name, num_shards=3)
    datasets.load_from_disk(name).map(lambda row: {"text": "not this"})
    assert list(Path(name).glob("cache-*.arrow"))


def spark_folder(name):
    Path(name).mkdir()
    for number, part in enumerate([TABLE[:300], TABLE[300:]]):
        parquet.write_table(part, f"{name}/part-{number}.parquet")
    Path(name, "_SUCCESS").touch()
    Path(name, "README.md").write_text("not this")


def typed(kind):
    return pyarrow.table({"text": pyarrow.array(DOCUMENTS, kind)})


WRITERS = {
    "val.parquet": lambda name: parquet.write_table(TABLE, name, row_group_size=300),
    "pandas.parquet": lambda name: FRAME.to_parquet(name, compression="zstd"),
    "categories.parquet": lambda name: FRAME.astype("category").to_parquet(name),
    "no-suffix": lambda name: parquet.write_table(typed(pyarrow.large_string()), name),
    "spark": spark_folder,
    "val.feather": lambda name: feather.write_feather(TABLE, name, chunksize=300),
    "views.arrow": lambda name: feather.write_feather(typed(pyarrow.string_view()), name, compression="uncompressed"),
    "saved": saved_and_mapped,
    "val.jsonl.zst": lambda name: Path(name).write_bytes(zstd(JSONL)),
    "frames.jsonl.zst": lambda name: Path(name).write_bytes(zstd(JSONL[:999]) + zstd(JSONL[999:])),
    "val.txt.zst": lambda name: Path(name).write_bytes(zstd(TEXT.encode())),
    "val.csv": lambda name: FRAME.to_csv(name),
    "val.csv.gz": lambda name: FRAME.to_csv(name, index=False),
    "val.tsv": lambda name: FRAME.to_csv(name, sep="\t", index=False),
    "quoted.csv": lambda name: FRAME.to_csv(name, index=False, quoting=csv.QUOTE_ALL),
    "one-column.csv": lambda name: FRAME[["text"]].to_csv(name, index=False),
    "german-excel.CSV": lambda name: FRAME.to_csv(name, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
    "excel-unicode.txt": lambda name: FRAME.to_csv(name, sep="\t", encoding="utf-16", index=False),
    "datasets.csv": lambda name: dataset().remove_columns("scores").to_csv(name),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_form_gives_the_text_and_the_sample_of_the_jsonl(name):
    WRITERS[name](name)
    Path("val.jsonl").write_bytes(JSONL)
    assert read(name) == TEXT
    assert read(name, limit=8000) == read("val.jsonl", limit=8000)


@pytest.mark.parametrize("content", [zstd(JSONL), FRAME.to_csv().encode()], ids=["zstd", "csv"])
def test_standard_input_is_known_by_its_content(content, monkeypatch):
    monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=io.BytesIO(content)))
    assert read("-") == TEXT


@pytest.mark.parametrize("name", ["val.parquet", "val.feather", "val.jsonl.zst"])
def test_without_pyarrow_the_message_says_how_to_get_it(name, monkeypatch):
    WRITERS[name](name)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(BbpError, match=rf"{name} .*pip install pyarrow"):
        read(name)


@pytest.mark.parametrize("name", ["val.parquet", "val.feather", "val.jsonl.zst", "saved"])
def test_file_that_is_cut_short_is_refused(name):
    WRITERS[name](name)
    path = min(Path(name).glob("data-*")) if Path(name).is_dir() else Path(name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(BbpError, match="cut short"):
        read(name)


def test_one_of_several_splits_must_be_named():
    import datasets

    datasets.DatasetDict(train=dataset().select([0]), test=dataset()).save_to_disk("both")
    datasets.DatasetDict(test=dataset()).save_to_disk("one")
    with pytest.raises(BbpError, match=r"splits train, test\. Name one, as in --text .*both/test"):
        read("both")
    assert read("both/test") == read("one") == TEXT


def test_null_rows_are_left_out_with_a_warning(caplog):
    parquet.write_table(pyarrow.table({"id": ["a", "b", "c"], "text": [None, "B", "C"]}), "val.parquet")
    with caplog.at_level(logging.WARNING, "bbp"):
        assert read("val.parquet") == "B\n\nC"
    assert "text is null: 1 of 3" in caplog.text


def test_columns_are_chosen_as_fields_are():
    frame = pandas.DataFrame({"title": ["H"], "story": ["S"], "year": [1999]})
    frame.to_parquet("val.parquet")
    frame.to_csv("val.csv")
    for name in ("val.parquet", "val.csv"):
        assert read(name, fields=["story", "title"]) == "S\nH"
        with pytest.raises(BbpError, match=r"--text-field.*title, story"):
            read(name)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "Export of 2024,\n\nID,Text\n1,a\n,\n\n2,b\n", "a\n\nb"),
        ("a.csv", "sep=;\nid;text\n1;a, b\n", "a, b"),
        ("a.csv", 'id, text\n1, "a, b"\n', "a, b"),
        ("a.csv", "id,text\n1,a\nid,text\n2,b", "a\n\nb"),
        ("a.csv", "id,text,note\n1,a\n2,,x\n3,c,x,,\n", "a\n\n\n\nc"),
        ("a.csv", "sentence,label\nfine,1\ntext,NA\n", "fine\n\ntext"),
        ("a.csv", "My export\nsentence,label\nfine,1\n", "fine"),
        ("a.csv", "question,answer\nQ,4\n", "Q\n4"),
        ("a.csv", 'text\nWell, yes; no\n\n""\n"two\nlines"\n', "Well, yes; no\n\n\n\ntwo\nlines"),
        ("a.csv", "id,text\n1," + "long " * 40_000, "long " * 40_000),
        ("a.tsv", 'text\tlabel\n"Stop," he said\t1\n"open\t0\n', '"Stop," he said\n\n"open'),
        ("a.md", "| text | x |\n| a | b |", "| text | x |\n| a | b |"),
        ("a.txt", "\ttext\n0\ta", "a"),
        ("a.txt", "title, text, and more\nof it", "title, text, and more\nof it"),
    ],
    ids=lambda value: value[:20],
)
def test_tables_as_people_type_them(name, content, expected):
    assert read_file(content, name) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,text\n1,a\n2,well, yes\n", "line 3: 3 cells, but the header has 2"),
        ('id,text\n1,"a\nb"\n2,"open\n3,c\n', "line 4: the quotes"),
        ('id,text\n1,"open\n2,"c"\n', "line 2: the quotes"),
        ("id,text\n1,a\nbroken over lines\n", "line 3: the row ends after 1 of 2 cells"),
        ("1,The first train left.\n2,text\n", "no header line"),
        ("The first train left at noon.\nSo did we\n", "no header line"),
        ("text,Text\na,b\n", "two columns called text"),
        ("x,y\n1,2\n", "Cannot tell which field"),
        ("label\n1\n0\n", "Cannot tell which field"),
        ("id,text\n", "holds no text"),
    ],
)
def test_doubtful_table_is_refused_with_its_cause(content, cause):
    with pytest.raises(BbpError, match=cause):
        read_file(content)


def test_table_of_figures_among_source_files_is_still_plain_text(caplog):
    Path("src").mkdir()
    Path("src/a.py").write_text("pass")
    Path("src/b.csv").write_text("x,y\n1,2\n")
    with caplog.at_level(logging.WARNING, "bbp"):
        assert read("src") == "pass\n\nx,y\n1,2\n"
    assert "b.csv has no evident text column" in caplog.text
