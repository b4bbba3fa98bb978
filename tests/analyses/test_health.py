"""Whether a model is healthy, on real small training runs, and what the other answers say of a sick one."""

import html
import json
import random
import re
from pathlib import Path

import numpy as np
import own_models
import plain
import pytest
import torch
from databases import restore
from scipy.stats import spearmanr
from sweeps import TEXT
from tiny import query, save, save_run, tiny_model, tokenizer_with, write_text
from torch import nn

import bbp as package
from bbp.analyse import analyse


class PostNorm(own_models.Block):
    def forward(self, x):
        x = self.norm1(x + self.attn(x))
        return self.norm2(x + self.mlp(x))


class PostNormGPT(own_models.GPT):
    block = PostNorm


def language(size=6000):
    """Tokens that mostly follow from the one before. Token 0 is the commonest."""
    generator, tokens = random.Random(0), [1]
    for _ in range(size):
        draw = generator.random()
        tokens.append(0 if draw < 0.15 else generator.randrange(50) if draw < 0.3 else (7 * tokens[-1] + 3) % 50)
    return torch.tensor(tokens)


def train(model, rates, run="0"):
    """Train at these learning rates, one for each step, with a record every 30 steps."""
    tokens, optimizer = language(), torch.optim.Adam(model.parameters())
    monitor = package.Monitor(tokens, db="bbp.db", trajectory="model", run=run, length=24, windows_per_seed=4)
    profile = monitor.record(model, 0)
    for step, rate in enumerate(rates, 1):
        optimizer.param_groups[0]["lr"] = rate
        windows = tokens.unfold(0, 25, 1)[torch.randint(len(tokens) - 25, (8,))]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten()).backward()
        optimizer.step()
        profile = monitor.record(model, step) if step % 30 == 0 else profile
    return profile.scalars()


def said(bbp, *options):
    """The answers of bbp stats, by question."""
    text = " ".join(bbp("stats", *options).stdout.split())
    return dict(re.findall(r" - (.*?\?) (.*?)(?= - | Note: | bbp stats )", text))


def verdicts():
    return dict(query("SELECT name, part FROM results WHERE analysis = 'verdicts' AND name LIKE '%verdict'"))


def checkpoints_of(name):
    return [x for (x,) in query("SELECT checkpoint FROM results WHERE analysis = 'health' AND name = ?", name)]


def test_healthy_run_raises_no_alarm_and_its_order_is_followed_from_a_trained_checkpoint(bbp):
    scalars = train(own_models.GPT(blocks=8), [0.005] * 120)
    answers = said(bbp)
    assert next(iter(answers)) == "Is the model healthy?"
    assert answers["Is the model healthy?"].startswith("bbp sees no sign of trouble through training.")
    assert verdicts()["health_verdict"] == "no_sign_of_trouble"
    assert scalars["bbp/collapsed"] == 0
    assert [x["estimate"] for x in analyse("health") if x["name"] == "collapsed"] == [0] * 5
    assert "Left out: step0, which predicts no better than chance" in " ".join(bbp("stats").stdout.split())
    order = answers["Does the order of the blocks last through training?"]
    start, rho = re.search(r"rankings at (\w+) and at the last checkpoint correlate at (\S+)", order).groups()
    sql = "SELECT disagreement FROM profiles WHERE checkpoint IN (?, 'step120') ORDER BY step, block"
    profiles = np.reshape(query(sql, start), (2, -1))
    assert start != "step0"
    assert float(rho.replace("\N{MINUS SIGN}", "-")) == pytest.approx(spearmanr(*profiles).statistic, abs=0.005)
    said_of_all = " ".join(bbp("stats", "--untrained").stdout.split())
    assert "Changes are counted from step0, where the model predicts hardly" in said_of_all
    assert "the order at step0 is not established" in said_of_all


def test_far_too_high_a_learning_rate_shows_in_the_loss_and_the_residual(bbp):
    scalars = train(own_models.GPT(), [0.005] * 60 + [3.0] * 30)
    health = said(bbp)["Is the model healthy?"]
    assert "loss has risen by" in health and "since step60" in health and "blown up since step90" in health
    assert checkpoints_of("loss_has_risen_since") == ["step60"]
    assert checkpoints_of("blown_up") == checkpoints_of("worse_than_guessing") == ["step90"]
    assert scalars["bbp/residual_rms/block_03"] > 1000


def test_post_norm_without_warm_up_collapses_and_the_other_answers_do_not_apply(bbp):
    scalars = train(PostNormGPT(blocks=12), [0.05] * 60)
    [health] = said(bbp).values()
    assert health.startswith("No. The predictions have collapsed to one token since step30.")
    assert "do not apply to a collapsed model" in bbp("stats").stdout
    assert checkpoints_of("collapsed_since") == ["step30"]
    assert (verdicts()["health_verdict"], verdicts()["bootstrap_verdict"]) == ("no", "collapsed")
    assert scalars["bbp/collapsed"] == 1
    assert [x["estimate"] for x in analyse("health") if x["name"] == "collapsed"][1:] == [1, 1]
    assert "step60 has collapsed" in bbp("diff", "step0", "step60").stdout
    bbp("report")
    page = html.unescape(Path("report.html").read_text())
    assert (
        "The predictions have collapsed" in page
        and "Not answered: the model has collapsed" in page
        and "still adds to the residual" not in page
    )

    train(own_models.GPT(blocks=12), [0.005] * 30, run="1")
    answers = said(bbp)
    assert "In run 0, the predictions have collapsed" in answers["Is the model healthy?"]
    assert verdicts()["bootstrap_verdict"] != "collapsed"
    assert "so they leave out run 0." in " ".join(bbp("stats").stdout.split())


@pytest.mark.parametrize("has_bos", [False, True])
def test_stored_sizes_and_shares_agree_with_a_plain_pass(bbp, has_bos):
    write_text()
    model = plain.load(save(tiny_model(), "model"))
    if has_bos:
        tokenizer_with("<s> $A").save_pretrained("model")
    bbp("eval", "model", *TEXT, "--ends")
    passes = [plain.forward(model, [256] * has_bos + x[:-1].tolist()) for x in plain.stored_windows()]
    sizes = np.mean([[plain.rms(h_plus)[1:].mean() for _, h_plus in states] for _, states, _ in passes], axis=0)
    share = np.mean([np.bincount(logits[has_bos:].argmax(1)).max() / 24 for logits, _, _ in passes])
    stored = query("SELECT residual_rms, top_token_share FROM responses ORDER BY block")
    np.testing.assert_allclose(stored, [(size, share) for size in sizes], rtol=1e-5)
    health = said(bbp)["Is the model healthy?"]
    assert health.startswith("It is too early to say")
    assert f" {sizes.max():.3g} The loss is in nats" in health
    updates = np.mean(
        [[(plain.rms(y - x) / plain.rms(y))[has_bos:].mean() for x, y in states] for _, states, _ in passes], 0
    )
    ends = "first_block_r_nat, last_block_r_nat, first_block_residual_rms, last_block_residual_rms"
    stored = query(f"SELECT {ends} FROM measurements WHERE block = 2")
    np.testing.assert_allclose(np.mean(stored, 0), [*updates[[0, -1]], *sizes[[0, -1]]], rtol=1e-5)


def test_measured_ends_are_pointed_out_and_an_idle_last_block_is_found(bbp):
    write_text()
    model = tiny_model()
    for layer in (model.model.layers[4].mlp.down_proj, model.model.layers[4].self_attn.o_proj):
        nn.init.zeros_(layer.weight)
    bbp("eval", save(model, "model"), *TEXT, "--ends", "--intervention", "attention", "--intervention", "mlp")
    answers = said(bbp)
    assert answers["Is the model healthy?"].startswith("Perhaps not. Block 4 has been idle")
    assert verdicts()["health_verdict"] == "perhaps_not"
    assert "--ends adds them" in answers["Which blocks matter most?"]
    assert "--ends" not in said(bbp, "--ends")["Which blocks matter most?"]
    for analysis in ("bootstrap", "sublayers"):
        rows = json.loads(bbp("stats", analysis, "--ends", "--json").stdout)
        assert {x["block"] for x in rows if x["name"] == "response"} == {0, 1, 2, 3, 4}
        assert rows == analyse(analysis, ends=True)


def test_untrained_checkpoints_have_no_order_and_a_broken_one_is_not_called_healthy(bbp):
    write_text()
    bbp("eval", save_run("out", (1, 2), blocks=8), *TEXT)
    assert said(bbp)["Does the order of the blocks last through training?"].startswith("The data cannot say")
    assert "Run bbp eval --ends" in bbp("stats", "--ends", fails=True).stderr
    model = tiny_model(blocks=8)
    nn.init.constant_(model.model.norm.weight, torch.nan)
    bbp("eval", save(model, "out/checkpoint-3").parent, fails=True)
    assert said(bbp)["Is the model healthy?"].startswith("No. The model overflows or gives NaN at checkpoint-3")


def test_old_database_says_what_was_not_measured(bbp):
    restore(2)
    assert "any collapse are unknown" in " ".join(bbp("stats").stdout.split())
    assert {x["estimate"] for x in analyse("health") if x["name"] == "collapsed"} == {None}


def test_diff_finds_the_changed_block_by_its_update(bbp):
    write_text()
    model = plain.load(save_run("out", [1], blocks=7) / "checkpoint-1")
    with torch.no_grad():
        model.model.layers[3].mlp.down_proj.weight *= 2
    save(model, "out/checkpoint-2")
    bbp("eval", "out", *TEXT)
    text = " ".join(bbp("diff", "1", "2", "--metric", "kl").stdout.split())
    assert "also moves when other blocks change" in text and "(its update) differs most at block 3." in text
    sizes = np.reshape(query("SELECT r_nat FROM profiles ORDER BY step, block"), (2, -1))
    rows = json.loads(bbp("diff", "1", "2", "--json").stdout)
    assert [x["estimate"] for x in rows if x["name"] == "update_size_difference"] == pytest.approx(sizes[1] - sizes[0])


def test_table_gives_the_stored_intervals_and_a_label(bbp):
    write_text()
    bbp("eval", save_run("out", [1, 2]), *TEXT)
    latex = bbp("table", "--intervals", "--metric", "kl", "--format", "latex").stdout
    row = next(x for x in analyse("bootstrap", metric="kl") if x["name"] == "response")
    assert f"1 & {row['estimate']:.3f} [{row['low']:.3f}, {row['high']:.3f}] &" in latex
    assert (
        r"\label{tab:out-run-0-text-kl-bypass}" in latex and r"\caption{out, run 0, text: KL divergence (nats)" in latex
    )


@pytest.mark.download
@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_models_raise_no_alarm(bbp, name):
    text = Path(__file__).parents[2] / "docs/method.md"
    bbp("eval", name, "--text", text, "--length", 48, "--windows-per-seed", 1)
    assert said(bbp)["Is the model healthy?"].startswith("bbp sees no sign of trouble.")
