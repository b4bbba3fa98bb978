import hashlib
import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, hf_hub_download, scan_cache_dir
from mock_hub import mock_hub, set_offline
from sweeps import TEXT, WITHOUT_TORCH, in_new_process, measured, refusal, rows, stored_files, wait_for_threads
from tiny import query, save, tiny_model, write_text

from bbp.core.settings import Evaluation, Resources
from bbp.errors import BbpError
from bbp.inputs.checkpoints import fetching
from bbp.inputs.checkpoints.hub import checksum, list_revision
from bbp.inputs.checkpoints.sources import find_checkpoints
from bbp.measure.measuring import Measurer
from bbp.measure.planning import Plan

CLIENT = tuple(map(int, huggingface_hub.__version__.split(".")[:2]))
REPOSITORY = "lab/model"
STUDY = """
[[trajectory]]
name = "model"
sources = ["lab/model"]
revisions = ["step1", "step2", "step3", "step4", "step5"]
texts = { text = "text.txt" }
windows_per_seed = 2
length = 24
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed in (1, 2, 3):
        save(tiny_model(seed=seed, blocks=3), folder / f"step{seed}")
        (folder / f"step{seed}" / "optimizer.pt").write_bytes(b"not wanted")
        torch.save(tiny_model(seed=seed, blocks=3).state_dict(), folder / f"step{seed}" / "pytorch_model.bin")
    shutil.copytree(folder / "step2", folder / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path):
    write_text(words=400)
    with mock_hub(monkeypatch, tmp_path) as hub:
        yield hub


@pytest.fixture
def commits(hub, models):
    return [hub.publish(REPOSITORY, f"step{n}", models / f"step{n}") for n in (1, 2, 3)]


def weights_on_disk():
    return [x for x in Path("hf").rglob("*") if x.name in ("model.safetensors", "pytorch_model.bin")]


def test_five_revision_study_survives_a_bad_hub_and_then_runs_offline(bbp, hub, models, monkeypatch):
    Path("study.toml").write_text(STUDY)
    first = hub.publish(REPOSITORY, "step1", models / "step1")
    pickled = hub.publish(REPOSITORY, "step2", models / "pickled")
    hub.publish(REPOSITORY, "step3")
    duplicate = hub.publish(REPOSITORY, "step4", models / "step3")
    last = hub.publish(REPOSITORY, "step5", models / "step3")
    hub.drops[last] = 0 if CLIENT < (1, 2) else 2  # an old client does not retry a download that breaks off
    hub.lists_branches = False

    result = bbp("eval", "--study", "study.toml", fails=True)

    assert "step3 failed: lab/model@step3 has no config.json" in result.stderr
    assert "step4 and step5 have IDENTICAL WEIGHTS" in result.stderr
    assert "IDENTICAL WEIGHTS" in bbp("status").stderr
    assert hub.drops[last] == 0
    assert hub.weight_downloads() == [
        (first, "model.safetensors"),
        (last, "model.safetensors"),
        (pickled, "pytorch_model.bin"),
    ]  # the duplicate's bytes were already in the cache
    pinned = query("SELECT hub_commit FROM checkpoints ORDER BY step")
    assert pinned == [(first,), (pickled,), (None,), (duplicate,), (last,)]
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings
    bbp("eval", models / "step1", models / "step2", "--trajectory", "model", *TEXT, "--db", "local.db")
    assert rows()[:12] == rows("local.db")

    set_offline(monkeypatch, True)
    hub.requests.clear()
    for db in ("bbp.db", "offline.db"):
        offline = bbp("eval", "--study", "study.toml", "--db", db, fails=True)
        assert offline.stdout == result.stdout
        assert "step3 failed" in offline.stderr
    assert rows("offline.db") == rows()
    assert hub.requests == []

    set_offline(monkeypatch, False)
    hub.publish(REPOSITORY, "step3", models / "step1")
    bbp("eval", "--study", "study.toml")
    assert measured() == ["step1", "step2", "step3", "step4", "step5"]
    assert query("SELECT * FROM failures") == []


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("lab/absent", "lab/absent is not on this disk, and the hub did not deliver it"),
        ("mistyped-folder", "mistyped-folder is not on this disk"),
        ("lab/model@step9", "Check the name, any revision"),
        ("lab/two--dashes", "lab/two--dashes is not on this disk"),
    ],
)
def test_unknown_model_gets_one_line_and_stores_nothing(bbp, commits, source, cause):
    assert cause in refusal(bbp("eval", source, *TEXT, fails=True))
    assert stored_files() == []


def test_offline_and_uncached_says_so(bbp, hub, commits, monkeypatch):
    set_offline(monkeypatch, True)
    assert "(offline)" in refusal(bbp("eval", "lab/model@step1", *TEXT, fails=True))
    assert hub.requests == []


def test_gated_revision_fails_alone_and_the_token_is_never_shown_or_stored(bbp, hub, commits, monkeypatch, caplog):
    token = "hf_inventedForThisTest"
    monkeypatch.setenv("HF_TOKEN", token)
    hub.gated.add(commits[0])
    result = bbp("eval", REPOSITORY, "--count", 2, *TEXT, fails=True)
    assert "is gated. Accept its terms" in result.stderr
    assert measured() == ["step3"]
    assert f"Bearer {token}" in hub.authorizations
    assert token not in result.output + bbp("status").output + caplog.text
    assert not [x for x in Path().rglob("*") if x.is_file() and token.encode() in x.read_bytes()]


def test_connection_that_never_recovers_fails_that_checkpoint_only(bbp, hub, commits):
    hub.drops[commits[0]] = 1000
    result = bbp("eval", REPOSITORY, "--count", 2, *TEXT, fails=True)
    assert "step1 failed: model.safetensors of lab/model" in result.stderr
    assert measured() == ["step3"]


def test_branches_and_tags_are_listed_never_made_up(hub):
    for name in ("main", "stage2-step5", "stage1-step100", "stage1-step20", "stage1-step60"):
        hub.publish(REPOSITORY, name)
    hub.tags = {"stage1-step20", "stage2-step5"}
    assert planned(match="*") == ["stage1-step20", "stage1-step60", "stage1-step100", "stage2-step5"]
    assert planned(match="stage1-*", count=2) == ["stage1-step20", "stage1-step100"]
    assert planned() == ["model"]
    hub.lists_branches = False
    assert len(planned(match="*")) == 4  # remembered


def test_refused_branch_listing_says_to_name_the_revisions(hub, commits):
    hub.lists_branches = False
    with pytest.raises(BbpError, match="lab/model@REVISION"):
        find_checkpoints([REPOSITORY], with_branches=True)


def test_measured_revision_stays_at_its_commit_when_the_branch_moves(bbp, hub, commits, models):
    bbp("eval", "lab/model@step1", *TEXT)
    before = rows()
    hub.publish(REPOSITORY, "step1", models / "step2")
    bbp("eval", "lab/model@step1", *TEXT, "--per-token")
    assert rows() == before
    assert query("SELECT hub_commit FROM checkpoints") == [(commits[0],)]


def test_same_name_in_another_repository_never_passes_for_the_measured_one(bbp, hub, commits, models):
    bbp("eval", "lab/model@step1", *TEXT)
    hub.publish("rival/model", "step1", models / "step2")
    result = bbp("eval", "rival/model@step1", *TEXT, "--delete-downloads", fails=True)
    assert "weights of step1 changed" in result.stderr
    assert len(weights_on_disk()) == 1
    result = bbp("eval", "absent/model@step1", *TEXT, "--tokenizer", models / "step1", fails=True)
    assert "did not deliver it" in refusal(result)


def test_mistyped_revision_does_not_block_the_right_one(bbp, commits):
    bbp("eval", "lab/model@step1", "lab/model@step-2", *TEXT, fails=True)
    bbp("eval", "lab/model@step1", "lab/model@step2", *TEXT)
    assert query("SELECT name FROM checkpoints ORDER BY step") == [("step1",), ("step2",)]


def test_next_checkpoint_arrives_while_this_one_is_measured(bbp, hub, commits, monkeypatch):
    seen, save_batch = [], Measurer.save

    def slow_save(*arguments):
        wait_for_threads("bbp-fetch-ahead")
        seen.append([commit for commit, _ in hub.weight_downloads()])
        save_batch(*arguments)

    monkeypatch.setattr(Measurer, "save", slow_save)
    monkeypatch.setattr(fetching, "free_disk", lambda: 10**12)
    hub.tags = {"step1", "step3"}
    bbp("eval", REPOSITORY, "--match", "step*", *TEXT)
    assert query("SELECT hub_commit FROM checkpoints ORDER BY step") == [(commit,) for commit in commits]
    first, middle, last = commits
    assert seen == [[first, last], [first, last, middle], [first, last, middle]]


def test_disk_with_room_for_one_checkpoint_needs_delete_downloads(bbp, hub, commits, models, monkeypatch):
    size, held = (models / "step1" / "model.safetensors").stat().st_size, []

    def free_disk():
        held.append(len(weights_on_disk()))
        return int((1.5 - held[-1]) * size)

    monkeypatch.setattr(fetching, "free_disk", free_disk)
    bbp("eval", REPOSITORY, "--match", "step*", *TEXT, "--delete-downloads")
    assert len(measured()) == 3
    assert max(held) <= 1
    assert weights_on_disk() == []

    result = bbp("eval", REPOSITORY, "--count", 2, *TEXT, "--db", "kept.db", fails=True)
    assert "step3 failed: lab/model@step3 needs" in result.stderr
    assert "--delete-downloads" in result.stderr
    assert measured("kept.db") == ["step1"]


def test_delete_downloads_spares_what_bbp_did_not_download_and_resumes_offline(bbp, hub, commits, monkeypatch):
    theirs = Path(hf_hub_download(REPOSITORY, "model.safetensors", revision="step1"))
    command = ["eval", REPOSITORY, "--count", 2, *TEXT, "--delete-downloads"]
    bbp(*command)
    assert [x.absolute() for x in weights_on_disk()] == [theirs]
    assert theirs.stat().st_size > 0
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    rerun = in_new_process(WITHOUT_TORCH, *command)
    assert rerun.returncode == 0, rerun.stderr
    assert [commit for commit, _ in hub.weight_downloads()] == [commits[0], commits[2]]


def test_stopped_sweep_deletes_what_it_fetched_ahead(bbp, hub, commits, monkeypatch):
    def stop(*_):
        wait_for_threads("bbp-fetch-ahead")
        raise BbpError("A check failed.")

    monkeypatch.setattr(Measurer, "save", stop)
    monkeypatch.setattr(fetching, "free_disk", lambda: 10**12)
    bbp("eval", REPOSITORY, "--count", 2, *TEXT, "--delete-downloads", fails=True)
    assert len(hub.weight_downloads()) == 2
    assert weights_on_disk() == []


def test_revisions_that_share_a_shard_are_reported(bbp, hub):
    for step in (1, 2):
        save(tiny_model(seed=step, blocks=3), f"step{step}", max_shard_size="60KB")
    shard = json.loads(Path("step1/model.safetensors.index.json").read_text())["weight_map"]["lm_head.weight"]
    shutil.copy(Path("step2", shard), Path("step1", shard))
    for step in (1, 2):
        hub.publish(REPOSITORY, f"step{step}", f"step{step}")
    assert "step1 and step2 SHARE A WEIGHT SHARD" in bbp("eval", REPOSITORY, "--count", 2, *TEXT).stderr
    assert "SHARE A WEIGHT SHARD" in bbp("status").stderr


def test_dry_run_tells_the_download_and_fetches_no_weights(bbp, hub, commits, models):
    size = (models / "step1" / "model.safetensors").stat().st_size
    result = bbp("eval", REPOSITORY, "--match", "step*", *TEXT, "--dry-run")
    assert f"Download: up to {3 * size / 1000:.1f} kB" in result.stdout
    assert hub.weight_downloads() == []
    assert stored_files() == []


def test_tokenizer_may_be_a_hub_id(bbp, hub):
    save(tiny_model(blocks=3), "bare", tokenizer=False)
    save(tiny_model(blocks=3), "whole")
    hub.publish("lab/tokens", "main", "whole")
    bbp("eval", "bare", "--tokenizer", "lab/tokens", *TEXT)
    assert hub.weight_downloads() == []


def planned(*sources, **choice):
    return [x.name for x in Plan(Path("bbp.db"), Evaluation(sources or (REPOSITORY,), **choice), Resources()).sources]


# The patterns of public series, each in training order.
SERIES = {
    "Apertus": ["step50000-tokens210B", "step2627139-tokens15T", "longctx-step125"],
    "SmolLM3": ["stage1-step-40000", "stage2-step-3480000", "lc-4k-to-32k-step-4000", "lc-32k-to-64k-step-4000"],
    "Lucie": ["step0005000", "step0753851", "extension_step0000250"],
    "CrystalCoder": ["phase1_checkpoint_055500", "phase2_checkpoint_214387", "phase3_checkpoint_027728"],
    "OLMo-3": ["stage1-step1000", "stage2-step47684", "stage2-step47684-mix-round5-from-2T-ckpt"],
}


@pytest.mark.parametrize("series", SERIES)
def test_real_series_is_ordered_rightly_or_refused_until_its_order_is_given(hub, series):
    names = SERIES[series]
    for name in ("main", *sorted(names)):
        hub.publish(REPOSITORY, name)
    if series == "CrystalCoder":
        assert planned(match="*") == names
    else:
        with pytest.raises(BbpError, match="--order given"):
            planned(match="*")
    assert planned(*(f"{REPOSITORY}@{name}" for name in names), order="given") == names


def test_rate_limit_is_waited_out(bbp, hub, commits):
    limited = ["/refs", "/revision/"] if CLIENT < (1, 2) else ["/refs", "/revision/", "model.safetensors"]
    hub.limits = {word: 3 * [{"RateLimit": '"api";r=0;t=55'}] for word in limited}
    bbp("eval", REPOSITORY, "--count", 1, *TEXT)
    assert not any(hub.limits.values())
    assert CLIENT < (1, 2) or min(hub.pauses) >= 55
    assert measured() == ["step3"]


@pytest.mark.parametrize("arguments", [[REPOSITORY, "--count", 2], ["lab/model@step1"]])
def test_rate_limit_that_lasts_too_long_is_named(bbp, hub, commits, arguments):
    hub.limits["/api/"] = 20 * [{}]
    message = bbp("eval", *arguments, *TEXT, fails=True).stderr.splitlines()[-1]
    assert "HTTP 429" in message
    assert "Check the name" not in message


def test_listing_that_never_answers_times_out(hub, commits, monkeypatch):
    monkeypatch.setattr("bbp.inputs.checkpoints.hub.TIMEOUT_SECONDS", 0.02)
    hub.answering.clear()
    with pytest.raises(BbpError, match="ReadTimeout"):
        planned(match="*")


def test_checksum_is_known_offline_of_a_file_that_the_cache_shares_between_repositories(hub, commits, monkeypatch):
    hf_hub_download(REPOSITORY, "config.json", revision="step1")
    blob = Path(hf_hub_download(REPOSITORY, "model.safetensors", revision="step1")).resolve()
    blob.symlink_to(blob.rename(Path(64 * "0").absolute()))  # as the client's store names it by another hash
    set_offline(monkeypatch, True)
    listing = list_revision("lab/model@step1", None)
    assert checksum(listing, "model.safetensors") == hashlib.sha256(blob.read_bytes()).hexdigest()
