import re
from pathlib import Path

import pytest
from mock_hub import mock_hub
from sweeps import measured, refusal, stored_files
from tiny import query, save_run, write_text

from bbp.errors import BbpError
from bbp.inputs.checkpoints.sources import find_checkpoints
from bbp.inputs.data.sources import source_at
from bbp.inputs.study import read_study, shipped_studies
from bbp.measure.measuring import Measurer

CORPORA = {"general": "wikitext-2", "code": "humaneval", "math": "gsm8k"}
ONE = '[[trajectory]]\nname = "t"\nsources = ["lab/model"]\n'
RUNS = """
windows_per_seed = 2
length = 24
texts = { prose = "text.txt" }

[[trajectory]]
name = "seeds"
runs = { a = ["a"], b = ["b"] }

[[trajectory]]
name = "other"
sources = ["c"]
"""


def study(content, name="study.toml"):
    Path(name).write_text(content)
    return read_study(name)


def texts(evaluation):
    return tuple(f"{x.domain}={x.address}" for x in evaluation.texts)


def revisions(evaluation):
    return [source.partition("@")[2] for source in evaluation.sources]


@pytest.fixture
def runs():
    write_text()
    Path("study.toml").write_text(RUNS)
    for seed, folder in enumerate("abc"):
        save_run(folder, (1, 2), seed=seed, blocks=3)


def test_paper_is_the_five_released_trajectories(shared):
    table = re.findall(
        r"^\| `(\S+)` \| ([0-9]+) \| (\w+) \| (.*?) \| (.*) \|$", (shared / "studies.md").read_text(), re.M
    )
    assert len(table) == 5
    for evaluation, (repository, blocks, dtype, domains, names) in zip(read_study("paper"), table, strict=True):
        assert evaluation.sources == tuple(f"{repository}@{name}" for name in re.findall("`(.*?)`", names))
        assert (evaluation.blocks, evaluation.dtype) == (int(blocks), dtype)
        assert texts(evaluation) == tuple(f"{domain}={CORPORA[domain]}" for domain in domains.split(", "))
        assert read_study(evaluation.trajectory) == [evaluation]


@pytest.mark.parametrize(
    ("name", "seeds", "text", "perturbations"),
    [
        ("pythia-160m-hella", "146789", "hella=hellaswag", ("matched", "directions")),
        ("pythia-160m-wikitext", "23568", "general=wikitext-2", ()),
    ],
)
def test_replicate_studies_have_the_papers_seeds(name, seeds, text, perturbations):
    for seed, run in zip(seeds, read_study(name), strict=True):
        assert run.sources == tuple(f"EleutherAI/pythia-160m-seed{seed}@step{n}000" for n in (14, 72, 143))
        assert (run.run, texts(run), run.dtype, run.perturbations) == (seed, (text,), "float16", perturbations)
        assert run.per_token


def test_controlled_and_laptop_studies_take_their_revisions_from_the_papers():
    (controlled,), (whole,) = read_study("olmo2-7b-controlled"), read_study("olmo2-7b")
    assert controlled.sources == whole.sources[::4]
    assert (controlled.dtype, controlled.perturbations) == ("float16", ("matched", "directions"))
    (laptop,), (large,) = read_study("pythia-160m"), read_study("pythia-1.4b")
    assert revisions(laptop) == revisions(large)
    assert (laptop.dtype, len(laptop.texts)) == ("float32", 3)


@pytest.mark.parametrize("name", shipped_studies())
def test_shipped_study_follows_the_protocol_and_its_steps_rise(name):
    for evaluation in read_study(name):
        assert (evaluation.text_seeds, evaluation.windows_per_seed) == ((11, 23, 37), 6)
        assert evaluation.length == 256 or name == "demo"
        steps = [source.step for source in find_checkpoints(evaluation.sources)]
        assert steps == sorted(set(steps))


def test_dry_run_of_the_paper_counts_1290_without_network_and_creates_nothing(bbp, monkeypatch, tmp_path):
    with mock_hub(monkeypatch, tmp_path) as hub:
        output = bbp("eval", "--study", "paper", "--dry-run").stdout
        assert all(bbp("eval", "--study", name, "--dry-run").stdout for name in shipped_studies())
    assert "1,290 measurements: 0 done, 1,290 to do." in output
    assert all(word in output for word in ("Download:", "Disk:", "Memory:"))
    assert hub.requests == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ONE + "lenght = 3", "unknown key `lenght`. Did you mean `length`?"),
        (ONE + 'length = "3"', "`length` takes a whole number"),
        (ONE + "length = true", "`length` takes a whole number"),
        (ONE + "length = 1", "`length` must be from 2"),
        (ONE + 'dtype = "int8"', "`dtype` must be one of"),
        (ONE + "revisions = [1]", "`revisions` takes a string"),
        (ONE + "revisions = []", "`revisions` must not be empty"),
        (ONE + 'texts = ["a"]', "`texts` takes a table"),
        (ONE + 'texts = { "a/b" = "c" }', "'a/b'"),
        (ONE + 'texts = { a = "absent.txt" }', "absent.txt"),
        (ONE + 'max_text = "lots"', "`max_text` is wrong"),
        (ONE + 'interventions = ["all"]', "`interventions` is wrong"),
        (ONE + 'perturbations = ["noise"]', "`perturbations` must be one of"),
        (ONE + "parameters = -1", "`parameters` must be at least 1"),
        (ONE + 'runs = { a = ["b"] }', "`sources` or `runs` must be given, and not both"),
        ('[[trajectory]]\nname = "t"\nruns = { "" = ["b"] }', "`runs` is wrong"),
        (ONE + '[[trajectory]]\nsources = ["a"]', "[[trajectory]] 2: `name` is missing"),
        ('trajectory = "t"', "`trajectory` takes a table"),
        ('include = ["paper"]\ndtype = "float32"', "`dtype` does not reach included studies"),
        ('include = ["study.toml"]', "circle"),
        ("name = ", "not valid TOML"),
        ("", "nothing to do"),
    ],
)
def test_mistake_in_a_study_is_named(content, message):
    with pytest.raises(BbpError, match=re.escape(message)) as caught:
        study(content)
    assert "study.toml" in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--study", "papr"], "one of demo, "),
        (["--study", "paper", "lab/model"], "not both"),
        (["--study", "paper", "--text", "gsm8k"], "(code, general, math)"),
        ([], "Give a SOURCE"),
    ],
)
def test_misuse_of_a_study_gets_one_line(bbp, arguments, message):
    assert message in refusal(bbp("eval", *arguments, "--dry-run", fails=True))
    assert stored_files() == []


def test_study_saved_on_windows_reads_the_same():
    Path("windows.toml").write_bytes(ONE.replace("\n", "\r\n").encode("utf-16"))
    assert read_study("windows.toml") == study(ONE)


def test_paths_are_relative_to_the_study_file(tmp_path):
    Path("project/out").mkdir(parents=True)
    Path("project/notes").touch()
    study(ONE.replace("lab/model", "out") + 'texts = { a = "notes", b = "code" }', "project/inner.toml")
    (evaluation,) = study('include = ["project/inner.toml"]')
    assert evaluation.sources == (str(tmp_path / "project/out"),)
    assert texts(evaluation) == (f"a={tmp_path / 'project/notes'}", "b=code")


def test_command_line_overrides_the_table_which_overrides_the_top():
    table = ONE + 'length = 9\ncount = 3\ntexts = { a = "absent.txt", b = "code" }'
    Path("study.toml").write_text('length = 8\ndtype = "float16"\ncount = 2\n' + table)
    (changed,) = read_study("study.toml", count=4, texts=[source_at("math", domain="a")])
    assert (changed.dtype, changed.length, changed.count, texts(changed)) == ("float16", 9, 4, ("a=math", "b=code"))


def test_dry_run_counts_what_is_done(bbp, runs):
    bbp("eval", "--study", "study.toml", "--match", "*-1")
    assert "6 measurements: 3 done, 3 to do" in bbp("eval", "--study", "study.toml", "--dry-run").stdout
    assert "--length 24" in bbp("eval", "--study", "study.toml", "--dry-run", "--length", 12, fails=True).stderr


def test_failures_name_their_run_and_the_other_runs_go_on(bbp, runs):
    for checkpoint in ("a/checkpoint-1", "a/checkpoint-2", "b/checkpoint-2"):
        Path(checkpoint, "model.safetensors").unlink()
    listed = bbp("eval", "--study", "study.toml", fails=True).stderr.partition("Error: 2 failures")[2]
    assert "seeds, run a: " in listed
    assert "seeds, run b: checkpoint-2 failed" in listed
    assert measured() == ["checkpoint-1", "checkpoint-2", "checkpoint-1"]


def test_fault_that_all_checkpoints_would_share_stops_its_trajectory_only(bbp, runs, monkeypatch):
    fill = Measurer.fill

    def fail_run_a(self, task, bar):
        if task.checkpoint.run == "a":
            raise BbpError("A check failed.")
        fill(self, task, bar)

    monkeypatch.setattr(Measurer, "fill", fail_run_a)
    bbp("eval", "--study", "study.toml", fails=True)
    assert query("SELECT DISTINCT trajectory FROM profiles") == [("other",)]
    assert "2 done, 3 missing, 1 failed" in bbp("status").stdout


def test_study_runs_its_perturbations_and_a_rerun_changes_nothing(bbp, runs):
    Path("study.toml").write_text(RUNS + 'perturbations = ["matched"]')
    bbp("eval", "--study", "study.toml")
    assert query("SELECT DISTINCT trajectory FROM responses WHERE intervention = 'matched'") == [("other",)]
    before = Path("bbp.db").read_bytes()
    bbp("eval", "--study", "study.toml")
    assert Path("bbp.db").read_bytes() == before
