"""Invented measurements with known effects, for the analyses."""

import numpy as np

from bbp.core.interventions import Condition
from bbp.core.profiles import CheckpointStep, MetricSums, Pair, ProfileSeries

EARLY, FINAL = CheckpointStep("step1", 0, 1), CheckpointStep("step2", 0, 2)
SCALES = (0.25, 0.5, 0.75, 1.0)
CONTROLS = [("natural", 1), ("permuted", 137), *(("random", seed) for seed in range(3101, 3105))]


def one(rows, name, **labels):
    """Return the only result row with this name and these values in its other columns."""
    [match] = [row for row in rows if row.name == name and labels.items() <= vars(row).items()]
    return match


def series_of(counts, positions=256, *, run="0", domain="text"):
    """From totals [checkpoint, block, window]."""
    counts = np.asarray(counts, float)
    windows = MetricSums(counts, np.full(counts.shape, float(positions)))
    checkpoints = tuple(CheckpointStep(f"step{step}", 0, step) for step in range(len(counts)))
    pooled = MetricSums(counts.sum(-1), windows.positions.sum(-1))
    return ProfileSeries(
        run, domain, "disagreement", checkpoints, tuple(range(1, counts.shape[1] + 1)), pooled, windows
    )


def drifting_counts(seed, checkpoints=4, blocks=14, windows=18):
    generator = np.random.default_rng(seed)
    shares = generator.uniform(0.2, 0.5, blocks) + generator.normal(0, 0.02, (checkpoints, blocks)).cumsum(0)
    return generator.binomial(256, shares[..., None], (checkpoints, blocks, windows))


def _pair(run, values, blocks):
    values = {key: {name: x.astype(np.float32) for name, x in own.items()} for key, own in values.items()}
    windows = next(iter(next(iter(values.values())).values())).shape[1]
    return Pair(str(run), EARLY, FINAL, blocks, np.arange(windows) % 6, values)


def matched_pair(run, *, effect=0.0, larger=0.0, blocks=6, shape=(2, 12, 40)):
    """JS is a quadratic in log size, plus `effect` at the final checkpoint, whose log sizes are `larger`."""
    generator, final, values = np.random.default_rng(run), np.arange(2)[:, None, None], {}
    for block in range(1, blocks - 1):
        for scale in SCALES:
            size = np.log(scale) + generator.normal(-1, 0.4, shape) + larger * final
            growth = generator.normal(0.3 + 0.1 * final, 0.2, shape)
            js = 0.3 + 0.04 * size + 0.002 * size**2 + 0.01 * block + effect * final + 0.02 * (growth - 0.1 * final)
            own = {"js": js + generator.normal(0.01 * run, 0.005, shape), "r_exec": np.exp(size)}
            own |= {f"r_after_{x}": np.exp(size) * (1 + (x - block) * (1 + final)) for x in range(block + 1, blocks)}
            own |= {
                "r_final": np.exp(size + growth),
                "excluded": np.broadcast_to(generator.random(shape[1:]) < 0.05, shape),
            }
            values[Condition("matched", block, scale)] = own
    return _pair(run, values, blocks)


def directions_pair(run, *, damping=0.0, before_norm=None, identity=0.5, blocks=8, shape=(2, 12, 40)):
    """The natural direction is amplified `damping` more, and lies nearer the readout, which also amplifies."""
    generator, values = np.random.default_rng(run), {}
    for block in (1, (blocks - 2) // 2, blocks - 2):
        size, generic = generator.normal(-1, 0.4, shape), generator.normal(0.2, 0.1, shape)
        for kind, setting in CONTROLS:
            natural = kind == "natural"
            cosine = generator.uniform(0, 0.2, shape) + 0.1 * natural
            growth = generic + 0.1 * size + 2 * cosine + generator.normal(0, 0.05, shape)
            values[Condition(kind, block, setting)] = {
                "excluded": np.zeros(shape),
                "r_exec": np.exp(size),
                "r_final": np.exp(size + growth + damping * natural),
                f"r_after_{blocks - 1}": np.exp(
                    size + growth + (damping if before_norm is None else before_norm) * natural
                ),
                "readout_cosine": cosine,
                "js": np.exp(2 * size + generic + identity * natural + generator.normal(-3, 0.2, shape)),
            }
    return _pair(run, values, blocks)


def bypass_pair(run, *, log_odds=0.5, blocks=6, shape=(2, 6, 60)):
    generator, final = np.random.default_rng(run), np.arange(2)[:, None, None]
    margin, values = generator.exponential(1 + final, shape), {}
    for block in range(1, blocks - 1):
        odds = np.exp(log_odds * final - np.log(margin + 1e-3) / 2 - 0.2 * block + 0.1 * run)
        own = {name: generator.random(shape) for name in ("kl", "js", "nll_change", "margin_loss")}
        values[Condition("bypass", block)] = {
            **own,
            "intact_margin": margin,
            "disagreement": generator.random(shape) < odds / (1 + odds),
        }
    return _pair(run, values, blocks)
