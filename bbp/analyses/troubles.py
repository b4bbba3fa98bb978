"""The signs of trouble in a training run, and how each is found. They and their thresholds are bbp's own."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import ArrayLike

from bbp.analyses.phrases import sign
from bbp.core.estimates import Estimate, Options
from bbp.core.profiles import ProfileSeries
from bbp.stats.ranks import divide
from bbp.stats.resampling import WindowBootstrap, make_row

LOSS_RISE = 0.1  # of the lowest loss, and at least this many nats. Pythia's small models lose a few per cent late on.
BLOW_UP = 1000  # healthy training grows the residual up to about a hundred times
LEAP = 6  # from one block to the next. Pythia, GPT-2 and SmolLM2 stay below 2,
LAST_LEAP = 24  # but reach 4.3 at the last block
DROWNING = 0.75  # the r_nat of a block whose update is most of the residual at most positions


@dataclass(frozen=True)
class Trouble:
    """A sign of trouble, whose result rows exist only where it is seen."""

    label: str  # in a figure or a table
    words: str  # a clause, in which {blocks}, {have}, {size} and {when} are filled in
    verdict: str | None  # on the model's health, if nothing worse is seen
    preposition: str = "since"


# By the name of their rows, from the worst to the mildest.
TROUBLES = {
    "not_finite": Trouble(
        "overflow or NaN", "the model overflows or gives NaN{when}, so bbp could not measure it", "no", "at"
    ),
    "collapsed_since": Trouble("collapse", "the predictions have collapsed to one token{when}", "no"),
    "residual_leap": Trouble(
        "residual leaps", "the residual stream leaps {size}-fold at {blocks}{when}", "perhaps_not"
    ),
    "blown_up": Trouble(
        "residual blows up",
        f"the residual stream has blown up{{when}}, to over {BLOW_UP:,} times its first size",
        "perhaps_not",
    ),
    "worse_than_guessing": Trouble(
        "far worse than guessing", "the model does far worse than guessing{when}", "perhaps_not", "at"
    ),
    "loss_has_risen_since": Trouble("loss begins to rise", "the loss has risen by {size} nats{when}", "perhaps_not"),
    "idle_since": Trouble(
        "block goes idle",
        "{blocks} {have} been idle{when}, adding almost nothing to the residual stream",
        "perhaps_not",
    ),
    "passing_collapse": Trouble("passing collapse", "the predictions collapsed{when} and recovered", "recovered", "at"),
    "passing_leap": Trouble(
        "passing leap", "the residual stream leapt at {blocks}{when} and recovered", "recovered", "at"
    ),
    "passing_idle": Trouble("passing idleness", "{blocks} stopped working{when} and recovered", "recovered", "at"),
    "loss_spike": Trouble("loss spike", "the loss spiked by {size} nats{when} and came down again", "recovered", "at"),
    "stage_loss_rise": Trouble(
        "loss rises with the stage",
        "the loss rose by {size} nats{when}, but the stage changes there, so that is probably a change of data",
        None,
        "at",
    ),
}


def stretches(flags: ArrayLike) -> Iterator[range]:
    """Give the places of each unbroken stretch of true flags."""
    for flag, group in groupby(enumerate(np.asarray(flags, bool)), key=lambda pair: pair[1]):
        places = [place for place, _ in group]
        if flag:
            yield range(places[0], places[-1] + 1)


def loss_rises(loss: ProfileSeries, options: Options) -> Iterator[Estimate]:
    """Find where the loss is clearly above its lowest so far: for a time, at a change of stage, or to the end.

    After a rise at a change of stage, the lowest is counted anew, from where the loss first stops rising.
    """
    draws = WindowBootstrap(loss, options)
    levels = loss.profiles[:, 0]
    names = [checkpoint.name for checkpoint in loss.checkpoints]

    def rise(name: str, start: int, end: int) -> Estimate:
        values = draws.sums(loss, end).minus(draws.sums(loss, start))[:, 0]
        return draws.row(name, values, is_mean=True, checkpoint=names[end], versus=names[start], metric=loss.metric)

    def is_clear(start: int, end: int) -> bool:
        return levels[end] - levels[start] > LOSS_RISE * max(levels[start], 1) and sign(rise("", start, end)) != 0

    best = 0
    above: list[int] = []
    allowed = 0.0  # how far one more step may rise, for the new data's sake
    for index, step in enumerate(np.diff(levels), 1):
        is_new_stage = loss.checkpoints[index].stage != loss.checkpoints[index - 1].stage
        if is_new_stage and not above and is_clear(index - 1, index):
            yield rise("stage_loss_rise", index - 1, index)
            allowed = 2 * step
        if 0 < step <= allowed:
            best = index
            continue
        allowed = 0
        if is_clear(best, index):
            above.append(index)
            continue
        if above:
            yield rise("loss_spike", best, max(above, key=levels.__getitem__))
        above = []
        best = index if levels[index] < levels[best] else best
    if best < len(names) - 1:
        yield rise("loss_rise", best, -1)
    if above and is_clear(-1, peak := max(above, key=levels.__getitem__)):
        yield rise("loss_spike", best, peak)
    if above:
        yield make_row("loss_has_risen_since", loss.checkpoints[best].step, checkpoint=names[best])


def leaps(sizes: ProfileSeries, updates: ProfileSeries) -> Iterator[Estimate]:
    """Find the blocks after which the residual is many times as large as before them, and from when to when.

    A leap is dated from where it was half as high as its threshold. The updates show whether it is at most positions,
    since a healthy model can have huge values at a few.
    """
    rms = sizes.profiles
    ratios = divide(rms, np.roll(rms, 1, axis=1))  # [checkpoint, block]
    # The first block dwarfs the embedding even in health. It leaps if it grows while the others' updates vanish.
    others = updates.profiles[:, 1:].max(1, initial=0)
    vanishing = divide(np.maximum.accumulate(others), others)
    ratios[:, 0] = np.minimum(divide(rms[:, 0], np.minimum.accumulate(rms[:, 0])), vanishing)
    ratios[updates.profiles < DROWNING] = np.nan
    for block, history in zip(sizes.blocks, ratios.T, strict=True):
        threshold = LAST_LEAP if sizes.blocks[0] == 0 and block in (0, sizes.blocks[-1]) else LEAP
        for stretch in stretches(history >= threshold / 2):
            if (height := history[stretch].max()) >= threshold:
                name = "residual_leap" if stretch.stop == len(history) else "passing_leap"
                yield make_row(name, height, block=block, checkpoint=sizes.checkpoints[stretch.start].name)
