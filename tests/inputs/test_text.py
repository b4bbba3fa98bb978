import codecs
import gzip
import hashlib
import io
import json
import logging
import re
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
from mock_hub import Handler, serving
from sweeps import read_text

from bbp.core.declaring import naming_arguments
from bbp.errors import BbpError
from bbp.inputs.data import corpora, demo_text, forms
from bbp.inputs.data import reading as text_module
from bbp.inputs.data import records as records_module

PROSE = "Größe, naïve\n\n日本語 and 🙂\nthe end\n"
RECORDS = ["first é\nline", "second \u2028 🙂", "third"]
FORMS = {
    "utf-8": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip-utf-16-crlf": lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-16")),
}


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("BBP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    caplog.set_level(logging.INFO, "bbp")


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read(source, *, limit=8_000_000, **options):
    return read_text(str(source), limit=limit, **options).content


def read_file(content, name="text.txt", **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read(name, **options)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_text(form, monkeypatch):
    records = jsonl({"id": "x", "text": text} for text in RECORDS)
    for content, name, expected in [(PROSE, "text.txt", PROSE), (records, "text.jsonl", "\n\n".join(RECORDS))]:
        assert read_file(FORMS[form](content), name) == expected
        monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=io.BytesIO(FORMS[form](content))))
        assert read("-") == expected


def test_folder_is_its_visible_files_in_order_of_name():
    for name, content in {"b.txt": "B", "a/z.jsonl": '{"text": "Z"}', ".git/x": "hidden", ".note": "hidden"}.items():
        Path("folder", name).parent.mkdir(parents=True, exist_ok=True)
        Path("folder", name).write_text(content)
    assert read("folder") == "Z\n\nB"


@pytest.mark.parametrize(
    ("record", "fields", "expected"),
    [
        ({"url": "u", "content": "C"}, [], "C"),
        ({"story": "S", "score": 1}, [], "S"),
        ({"answer": "A", "question": "Q"}, [], "Q\nA"),
        ({"task_id": "t", "prompt": "P", "canonical_solution": "S"}, [], "PS"),
        ({"text": "T", "title": "H"}, ["title"], "H"),
        ({"text": "T", "title": "H"}, ["title", "text"], "H\nT"),
    ],
)
def test_text_field_is_found_or_named(record, fields, expected):
    assert read_file("\n" + jsonl([record, record]) + "\n", "a.jsonl", fields=fields) == f"{expected}\n\n{expected}"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "déjà vu".encode("latin-1"), "not UTF-8.*iconv"),
        ("a.txt", "some text".encode("utf-16-le"), "UTF-16 without a BOM"),
        ("a.txt", "some text".encode("utf-32"), "UTF-32"),
        ("a.dat", bytes(range(256)), "binary file"),
        ("a.parquet", b"PAR1....", "cut short or damaged"),
        ("a.parquet.gz", gzip.compress(b"PAR1....", mtime=0), "Parquet file.*uncompressed"),
        ("a.gz", gzip.compress(bytes(range(32, 127)) * 9, mtime=0)[:40], "cut short"),
        ("a.txt", " \n", "holds no text"),
        ("a.json", '[{"text": "a"}, 7]', "record 2: not a JSON object"),
        ("a.json", '[{"text": "a"}, {"text": ', "record 2: the JSON is broken or cut short"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "goes on after its array ends"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2: not a JSON object"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": null}', "line 3: the text is missing"),
        ("a.jsonl", '{"id": "a", "text": null}\n{"id": "b", "text": "c"}', "field text .* null in the first record"),
        ("a.jsonl", '{"id": "a"}\n{"id": "b", "text": "c"}', "line 2: .* fields differ"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: the text .* broken"),
        ("a.jsonl", '{"left": "a", "right": "b"}', "--text-field.*left, right"),
        ("a.jsonl", '{"id": "a", "tags": []}', "--text-field"),
        ("a.jsonl", '{"id": "a", "messages": []}', "holds no text"),
    ],
)
def test_unreadable_text_is_refused_with_its_cause(name, content, cause):
    with pytest.raises(BbpError, match=cause) as caught:
        read_file(content, name)
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)


def test_long_first_line_is_read_whole():
    long = "a" * 2 * forms.OPENING
    assert read_file(jsonl([{"text": long}, {"text": "b"}])) == f"{long}\n\nb"
    assert read_file(f"{{{long}\nb") == f"{{{long}\nb"


def test_json_files_of_a_folder_must_have_the_fields_of_the_first():
    Path("folder").mkdir()
    Path("folder/0.jsonl").touch()
    Path("folder/a.jsonl").write_text('{"content": "A"}')
    Path("folder/b.json").write_text('[{"text": "not this", "content": "B"}]')
    assert read("folder") == "\n\nA\n\nB"
    Path("folder/meta.json").write_text('{"name": "no text"}')
    with pytest.raises(BbpError, match=r"meta\.json, line 1"):
        read("folder")


def test_python_callers_are_told_of_arguments_and_not_of_flags():
    with naming_arguments(), pytest.raises(BbpError, match="with text_field="):
        read_file('{"left": "a", "right": "b"}')


@pytest.mark.parametrize(
    ("name", "content", "limit"),
    [
        ("a.jsonl", jsonl([{"text": "a"}, {"text": "b" * 3000}]), 8000),
        ("first.txt", jsonl([{"text": "b" * 3000}]), 8000),
        ("sought.jsonl", jsonl([{"text": "a"}, {"text": "b" * 30_000}]), 1000),
        ("a.json", json.dumps([{"text": "a"}, {"text": "b" * 3000}]), 8000),
        ("a.csv", "id,text\n1," + "b" * 3000, 8000),
        ("lines.csv", 'id,text\n1,"' + "b\n" * 3000 + '"', 8000),
    ],
    ids=lambda value: str(value)[:12],
)
def test_record_over_the_size_limit_is_refused_with_the_limit(name, content, limit, monkeypatch):
    monkeypatch.setattr(records_module, "LONGEST_RECORD", 2000)
    monkeypatch.setattr(forms, "OPENING", 1000)
    with pytest.raises(BbpError, match="over the limit of 2,000 characters"):
        read_file(content, name, limit=limit)


def test_record_at_the_size_limit_is_read(monkeypatch):
    line = json.dumps({"text": "b" * 3000})
    monkeypatch.setattr(records_module, "LONGEST_RECORD", len(line))
    assert read_file(f"{line}\n{line}\n", "a.jsonl") == "b" * 3000 + "\n\n" + "b" * 3000


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_is_read_a_record_at_a_time(indent):
    texts = [*RECORDS, "], {" * 400_000, *numbered(3000)]  # the fourth is longer than one read
    assert read_file(json.dumps([{"text": text} for text in texts], indent=indent), "a.json") == "\n\n".join(texts)


def test_absent_text_field_lists_those_there_are():
    with pytest.raises(BbpError, match=r"no text field 'body'\. It has: text"):
        read_file('{"text": "a"}', "a.jsonl", fields=["body"])


def numbered(count):
    return [f"<{number:06}> é🙂 filler" for number in range(count)]


@pytest.mark.parametrize("count", [2_000, 30_000], ids=["read through", "sought"])
@pytest.mark.parametrize("form", ["utf-8", "utf-16-be", "gzip"])
@pytest.mark.parametrize("kind", ["txt", "jsonl"])
def test_long_text_is_sampled_evenly_with_a_notice(count, form, kind, caplog):
    lines = numbered(count)
    content = "\n".join(lines) if kind == "txt" else jsonl({"text": line} for line in lines)
    sample = read_file(FORMS[form](content), f"long.{kind}", limit=8000)
    assert 6000 < len(sample) <= 8000
    assert "{" not in sample
    places = [int(number) / count for number in re.findall(r"<([0-9]{6})>", sample)]
    assert places == sorted(set(places))
    assert max(after - before for before, after in pairwise([0, *places, 1])) < 0.2
    assert "spread evenly" in caplog.text


def test_sample_of_a_text_read_through_is_the_same_in_every_form():
    content = "\n".join(numbered(1500))
    assert len({read_file(form(content), limit=8000) for form in FORMS.values()}) == 1


def test_text_at_the_limit_is_kept_whole():
    assert read_file("x" * 8000, limit=8000) == "x" * 8000


def test_huge_file_is_not_read_through():
    content = bytearray(b"word " * 200_000)
    content[-20_000] = 0xFF  # would be refused, were it read
    assert len(read_file(bytes(content), limit=8000)) > 6000


def test_long_record_is_not_sampled_twice():
    sample = read_file(jsonl({"text": letter * 100_000} for letter in "abc"), "books.jsonl", limit=8000)
    assert [piece[0] for piece in sample.split("\n\n")] == ["a", "b", "c"]


def test_empty_last_record_adds_no_piece_to_a_sample():
    assert read_file(jsonl([{"text": "a" * 200_000}, {"text": ""}]), "books.jsonl", limit=8000) == "a" * 1000


def test_hella_derived_text_is_built_from_the_users_file(caplog, monkeypatch):
    records = [
        {"ctx": " A cook stirs. ", "endings": ["no", " She tastes it. "], "label": 1, "text": "not this"},
        {"ctx": "A dog runs", "endings": ["home.", "no"], "label": "0"},
    ]
    expected = "A cook stirs. She tastes it.\n\nA dog runs home."
    assert read_file(jsonl(records), "mine.jsonl") == expected
    assert "does not match the paper's" in caplog.text
    monkeypatch.setattr(text_module, "HELLA_SHA256", hashlib.sha256(expected.encode()).hexdigest())
    read("mine.jsonl")
    assert "matches the paper's" in caplog.text
    with pytest.raises(BbpError, match=r"does not download HellaSwag.*--text hella=FILE"):
        read("hellaswag")


@pytest.fixture
def server(monkeypatch):
    state = SimpleNamespace(content=b"pinned text", requests=[])

    class CorpusHandler(Handler):
        def do_GET(self):
            state.requests.append(self.path)
            self.reply(200, state.content)

    pinned = corpora.Corpus("valid.txt", "owner/repository/commit/valid.txt", hashlib.sha256(state.content).hexdigest())
    monkeypatch.setitem(corpora.CORPORA, "wikitext-2", pinned)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(CorpusHandler) as address:
        monkeypatch.setattr(corpora, "HOST", address)
        yield state


def test_corpus_is_fetched_once_and_checked_every_time(server):
    assert read("wikitext-2") == read("general") == "pinned text"
    assert server.requests == ["/owner/repository/commit/valid.txt"]
    Path("cache/corpora/valid.txt").write_text("edited")
    with pytest.raises(BbpError, match="sha256 differs"):
        read("wikitext-2")


def test_corpus_with_the_wrong_checksum_is_not_kept(server):
    server.content = b"a login page"
    with pytest.raises(BbpError, match="wrong sha256"):
        read("wikitext-2")
    assert not Path("cache/corpora/valid.txt").exists()


def test_offline_message_says_where_to_put_the_corpus(server, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(BbpError, match=r"Download http.*/commit/valid\.txt") as caught:
        read("wikitext-2")
    place = Path(re.search(r"put it at (.*)\.$", str(caught.value))[1])
    place.parent.mkdir(parents=True)
    place.write_bytes(server.content)
    assert read("wikitext-2") == "pinned text"
    assert server.requests == []


def test_folder_with_a_corpus_name_does_not_replace_the_corpus(server):
    Path("wikitext-2").mkdir()
    Path("wikitext-2/train.txt").write_text("another split")
    assert read("wikitext-2") == "pinned text"
    assert read("./wikitext-2") == "another split"


def test_named_corpora_give_the_studies_text(shared):
    Path("cache").mkdir()
    Path("cache/corpora").symlink_to(folder := shared / "corpora")
    problems = map(json.loads, (folder / "gsm8k-test.jsonl").read_bytes().splitlines())
    programs = map(json.loads, gzip.decompress((folder / "HumanEval.jsonl.gz").read_bytes()).splitlines())
    assert read("wikitext-2").encode() == (folder / "wikitext-2-valid.txt").read_bytes()
    assert read("gsm8k") == "\n\n".join(x["question"] + "\n" + x["answer"] for x in problems)
    assert read("humaneval") == "\n\n".join(x["prompt"] + x["canonical_solution"] for x in programs)
    pins = (shared / "studies.md").read_text().replace("`, `", "/")
    assert all(f"`{x.path}` | `{x.sha256}`" in pins for x in corpora.CORPORA.values() if x.path)


@pytest.mark.parametrize("name", demo_text.NAMES)
def test_demo_text_is_held_out_from_the_demos_training(name):
    assert read(name)[1000:2000] not in demo_text.training_part(name)
