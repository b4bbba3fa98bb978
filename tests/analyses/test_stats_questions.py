"""Idle blocks, sublayers and other interventions, on a model that was really evaluated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from drawings import faults, first_page
from tiny import SMALL, query, save, tiny_model, write_text

from bbp.analyses.report import Picture
from bbp.cli import main

OTHERS = ["--intervention", "attention", "--intervention", "mlp", "--intervention", "span:2"]


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    """Four untrained checkpoints, in the last two of which block 3 adds nothing. Also what eval printed."""
    folder = tmp_path_factory.mktemp("evaluation")
    for step in (10, 20, 30, 40):
        model = tiny_model(blocks=7, seed=step).requires_grad_(False)
        for parameter in model.base_model.layers[3].parameters() if step >= 30 else ():
            parameter.zero_()
        save(model, folder / f"run/checkpoint-{step}")
    arguments = [
        "eval",
        folder / "run",
        "--text",
        write_text(folder / "text.txt"),
        *SMALL,
        *OTHERS,
        "--db",
        folder / "bbp.db",
    ]
    result = CliRunner().invoke(main, list(map(str, arguments)), env={"BBP_CACHE": str(folder.parent / "cache")})
    assert result.exit_code == 0, result.output
    return folder, result.stdout


@pytest.fixture
def evaluated(evaluation):
    shutil.copy(evaluation[0] / "bbp.db", "bbp.db")


def stored(intervention, step=40):
    sql = "SELECT disagreement FROM responses WHERE intervention = ? AND step = ? ORDER BY block"
    return np.ravel(query(sql, intervention, step))


def test_a_zeroed_block_is_idle_since_then_and_untrained_ones_raise_no_alarm(bbp, evaluated):
    assert "Block 3 has been idle since checkpoint-30, adding almost nothing to the residual stream." in " ".join(
        bbp("stats").stdout.split()
    )
    assert query("SELECT block, estimate FROM results WHERE analysis = 'idle' AND name = 'idle_since'") == [(3, 30)]
    assert faults(first_page("idle")) == []
    assert "been idle" not in " ".join(bbp("stats", "--exclude", "checkpoint-[34]0").stdout.split())


def test_one_figure_shows_attention_and_mlp_beside_the_whole_block(bbp, evaluated):
    for name, interventions in (("sublayers", ["bypass", "attention", "mlp"]), ("interventions", ["bypass", "span"])):
        page = first_page(name)
        assert faults(page) == []
        for line, intervention in zip(page.figure.axes[0].lines, interventions, strict=False):
            np.testing.assert_allclose(line.get_ydata(), stored(intervention))
    [(gap,)] = query("SELECT estimate FROM results WHERE name = 'mean_mlp_minus_attention'")
    assert gap == pytest.approx((stored("mlp") - stored("attention")).mean())


def test_eval_prints_every_intervention_of_the_whole_stored_run(bbp, evaluation, evaluated):
    folder, printed = evaluation
    for table, name in zip(printed.split("\n\n"), ("bypass", "attention", "mlp", "span"), strict=True):
        title, _, *rows = table.splitlines()
        assert name in title.lower()
        assert [row.split()[-1] for row in rows[:4]] == [f"{x:.1%}" for x in stored(name)[:4]]
    [(name,)] = query("SELECT name FROM trajectories")
    last = ["eval", folder / "run/checkpoint-40", "--text", folder / "text.txt", *SMALL, "--trajectory", name]
    assert bbp(*last).stdout == printed


def test_a_repeated_intervention_does_them_all(bbp, evaluated):
    both = ["--intervention", "attention", "--intervention", "span:2"]
    rows = json.loads(bbp("stats", "regions", "--json", *both).stdout)
    assert {row["intervention"] for row in rows} == {"attention", "span:2"}
    assert bbp("figure", "field", *both).stdout.split() == ["figures/field-attention.png", "figures/field-span2.png"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bbp.analyses.report._picture", lambda *arguments: Picture("", 1, "", []))
        bbp("report", *both)
        assert all(f"({name})</h3>" in Path("report.html").read_text() for name in both[1::2])
        bbp("report")
        assert all(
            f"<section id={x}>" in Path("report.html").read_text() for x in ("idle", "sublayers", "interventions")
        )
