"""Is the model healthy? The signs of trouble and their thresholds are bbp's own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import log

import numpy as np

from bbp.analyses.declaration import Analysis, Input, Label, Plot, Unit
from bbp.analyses.evidence import Evidence
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.lines import checkpoint_lines
from bbp.analyses.figures.page import Page
from bbp.analyses.inputs import Group, TrajectoryReader
from bbp.analyses.phrases import (
    QUANTITIES,
    Quantity,
    among,
    amount,
    capitalized,
    defined,
    estimates,
    listed,
    named_blocks,
    sign,
    varying,
)
from bbp.analyses.questions import idle
from bbp.core.estimates import Estimate, Options, Rows, select
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS
from bbp.core.metrics import COLLAPSED_FROM, NEAR_CHANCE
from bbp.core.profiles import ProfileSeries, Unsupported
from bbp.stats.ranks import divide
from bbp.stats.resampling import WindowBootstrap, make_row
from bbp.store.profiles import not_finite, read_most_blocks, vocabulary_of
from bbp.store.reorder import order_faults

LOSS_RISE = 0.1  # of the best loss. Pythia's small models lose a few per cent late in training.
BLOW_UP = 1000  # healthy training grows the residual up to about a hundred times
NOT_MEASURED = "it was not measured"
LOSS = replace(QUANTITIES["intact_nll"], decimals=2)
TIMES = Quantity("growth")


def read(reader: TrajectoryReader, _metric: str, _options: Options) -> Iterator[Group]:
    """Read the bypass of as many blocks as there are, on the texts if there is one, and otherwise on the tasks."""
    bypass = next((x for x in reader.interventions if x.name == BYPASS.name), BYPASS)
    profiles = reader.unscreened
    if profiles and bypass != reader.intervention:
        profiles = read_most_blocks(reader.db, reader.trajectory, bypass, without=reader.excluded)
    disordered = order_faults(reader.db, reader.trajectory)
    vocabulary = vocabulary_of(reader.db, reader.trajectory)
    whole = [x for x in profiles if x.by_metric and x.run not in disordered]
    texts = [x for x in whole if "accuracy" not in x.by_metric]
    for stored in texts or whole:
        by_metric = {name: x for name, x in stored.by_metric.items() if texts or name != "intact_nll"}
        broken = [x for x in not_finite(reader.db, reader.trajectory, stored.run) if x not in reader.excluded]
        yield Group([by_metric, vocabulary, broken], {"run": stored.run, "domain": stored.domain})


def health(
    by_metric: Mapping[str, ProfileSeries], vocabulary: int | None, broken: Sequence[str], options: Options
) -> Iterator[Estimate]:
    """Give the intact model's loss, any collapse, the size of the residual and the idle blocks, as far as stored.

    `broken` names the checkpoints that have no profile, because their logits were not finite.
    """
    if loss := by_metric.get("intact_nll"):
        yield from _loss(loss, vocabulary, options)
    shares = by_metric.get("top_token_share")
    known = dict(zip(shares.checkpoints, shares.profiles[:, 0], strict=True)) if shares else {}
    since = None
    for checkpoint in by_metric["disagreement"].checkpoints:
        share = known.get(checkpoint)
        has_collapsed = share and share >= COLLAPSED_FROM
        since = (since or checkpoint) if has_collapsed else None
        yield make_row("top_token_share", share, NOT_MEASURED, checkpoint=checkpoint.name)
        yield make_row("collapsed", has_collapsed, NOT_MEASURED, checkpoint=checkpoint.name)
    if since:
        yield make_row("collapsed_since", since.step, checkpoint=since.name)
    yield from (make_row("not_finite", 1, checkpoint=name) for name in broken)
    if sizes := by_metric.get("residual_rms"):
        yield from _residual(sizes)
    if updates := by_metric.get("r_nat"):
        yield from (row for row in idle.idle(updates, options) if row.name in ("idle_blocks", "idle_since"))


def _loss(loss: ProfileSeries, vocabulary: int | None, options: Options) -> Iterator[Estimate]:
    levels = loss.profiles[:, 0]
    names = [checkpoint.name for checkpoint in loss.checkpoints]
    for name, level in zip(names, levels, strict=True):
        yield make_row("loss", level, checkpoint=name, metric=loss.metric)
        if vocabulary:
            yield make_row("at_chance", level >= NEAR_CHANCE * log(vocabulary), checkpoint=name)
    if vocabulary:
        yield make_row("guessing_loss", log(vocabulary), metric=loss.metric)
    if vocabulary and levels[-1] > 2 * log(vocabulary):
        yield make_row("worse_than_guessing", 1, checkpoint=names[-1])
    if (best := int(levels.argmin())) < len(names) - 1:
        draws = WindowBootstrap(loss, options)
        rise = draws.sums(loss, -1).minus(draws.sums(loss, best))[:, 0]
        row = draws.row("loss_rise", rise, is_mean=True, checkpoint=names[-1], versus=names[best], metric=loss.metric)
        yield row
        if sign(row) != 0 and rise[0] > LOSS_RISE * levels[best]:
            yield make_row("loss_has_risen_since", loss.checkpoints[best].step, checkpoint=names[best])


def _residual(sizes: ProfileSeries) -> Iterator[Estimate]:
    largest = sizes.profiles.max(1)
    names = [checkpoint.name for checkpoint in sizes.checkpoints]
    ends = {"checkpoint": names[-1], "part": f"blocks {sizes.blocks[0]} to {sizes.blocks[-1]}"}
    yield make_row("largest_residual", largest[-1], **ends)
    yield make_row("depth_growth", divide(*sizes.profiles[-1, [-1, 0]]), "the residual is zero", **ends)
    if len(names) > 1:
        growth = divide(largest[-1], largest[0])
        yield make_row("training_growth", growth, "the residual was zero", checkpoint=names[-1], versus=names[0])
        if BLOW_UP < growth < np.inf:
            yield make_row("blown_up", 1, checkpoint=names[np.argmax(largest > BLOW_UP * largest[0])])
    for (index, place), size in np.ndenumerate(sizes.profiles):
        yield make_row("residual_rms", size, "it overflows", checkpoint=names[index], block=sizes.blocks[place])


def _last(rows: Rows, name: str) -> list[Estimate]:
    """Give the named statistic at the last checkpoint of each run and text."""
    return list({(row.run, row.domain): row for row in select(rows, name)}.values())


# The rows that exist only where they are a sign of trouble, and how to say so.
TROUBLES = {
    "not_finite": "its logits are not finite at {checkpoints}, which could not be measured",
    "collapsed_since": "its predictions have collapsed: {since} {checkpoints}, it predicts one token nearly everywhere",
    "worse_than_guessing": "it predicts far worse than guessing",
    "loss_has_risen_since": "its loss has risen by {rise} since {checkpoints}",
    "blown_up": "its residual stream had blown up by {checkpoints}",
}


def judge(evidence: Evidence) -> str | None:
    rows = evidence.rows("health")
    names = {row.name for row in rows}
    if not evidence.series:
        return None
    if names & {"not_finite", "collapsed_since"}:
        return "no"
    if names & {*TROUBLES, "idle_since"}:
        return "perhaps_not"
    if any(estimates(_last(rows, "at_chance"))):
        return "too_early"
    return "no_sign_of_trouble" if "loss" in names else "not_measured"


def answer(evidence: Evidence) -> str:
    rows = evidence.rows("health")
    places = _last(rows, "collapsed")
    by_place = grouped(((row.run, row.domain), row) for row in rows)
    since = "since" if evidence.spans_training else "at"
    troubles = grouped((text, x) for x in places for text in _troubles(by_place[x.run, x.domain], since))
    said = [f"{capitalized(trouble)}{_where(found, places)}." for trouble, found in list(troubles.items())[:6]]
    untrained = [row for row in _last(rows, "at_chance") if row.estimate]
    upto = f" up to {listed(row.checkpoint for row in places)}" if evidence.spans_training else ""
    verdicts = {
        "no": "No.",
        "perhaps_not": "Perhaps not.",
        "too_early": f"It is too early to say: it predicts hardly better than chance{among(len(untrained), places)}.",
        "no_sign_of_trouble": f"{'bbp sees' if defined(places) else 'The loss shows'} no sign of trouble{upto}.",
        "not_measured": "bbp cannot say, because its loss and its predictions on a text were not measured.",
    }
    return " ".join([verdicts[evidence.verdict], *said, *_course(rows)])


def _where(found: Rows, places: Rows) -> str:
    if len(found) == len(places):
        return among(len(found), places)
    return f" in {listed((f'run {x.run} on {x.domain}' for x in found), 3)}"


def _troubles(rows: Rows, since: str) -> Iterator[str]:
    """Put the signs of trouble in one run on one text into words."""
    for name, words in TROUBLES.items():
        if found := select(rows, name):
            rise = amount(select(rows, "loss_rise"), LOSS)
            yield words.format(checkpoints=listed(row.checkpoint for row in found), since=since, rise=rise)
    for checkpoint, blocks in grouped((row.checkpoint, row.block) for row in select(rows, "idle_since")).items():
        which = f"{named_blocks(blocks, 8)} {'has' if len(blocks) == 1 else 'have'}"
        yield f"{which} been idle, adding almost nothing to the residual stream, since {checkpoint}"


def _course(rows: Rows) -> Iterator[str]:
    """Describe the loss and the residual, whatever they are."""
    first = _last(rows[::-1], "loss")
    last = _last(rows, "loss")
    depend = f", depending on the {' and '.join(varying(last))}" if varying(last) else ""
    if guessing := select(rows, "guessing_loss"):
        depend += f", where guessing gives {amount(guessing, LOSS)}"
    if len(select(rows, "loss")) > len(last):
        yield f"The loss began at {amount(first, LOSS)} and ended at {amount(last, LOSS)}{depend}."
    elif last:
        yield f"The loss is {amount(last, LOSS)}{depend}."
    if depth := defined(select(rows, "depth_growth")):
        size = amount(select(rows, "largest_residual"), TIMES)
        times = amount(depth, TIMES)
        yield f"The residual stream reaches an RMS of {size}, and grows by a factor of {times} over {depth[0].part}."
    elif last:
        yield "The size of the residual stream and any collapse were not measured. A new database would have them."
    if defined(select(rows, "idle_blocks")) and not select(rows, "idle_since") and not select(rows, "collapsed_since"):
        yield "None of those blocks is idle." if depth else "No measured block is idle."


def draw_residual(data: FigureData, page: Page) -> None:
    """Draw the size of the residual against depth, with a line for each checkpoint."""
    if not data.find("residual_rms"):
        raise Unsupported("the size of the residual was not measured")
    panel = checkpoint_lines(replace(data, intervention=BYPASS), page, data.require("residual_rms"))
    panel.measure("y", QUANTITIES["residual_rms"])
    panel.logarithmic()


ANALYSIS = Analysis(
    name="health",
    question="Is the model healthy?",
    version=3,
    takes=Input.INTACT,
    read=read,
    compute=health,
    labels={
        "loss": Label("Loss", Unit.METRIC, is_detail=True),
        "at_chance": Label("No better than chance, or hardly", Unit.VERDICT, is_detail=lambda row: not row.estimate),
        "guessing_loss": Label("Loss of guessing", Unit.METRIC),
        "not_finite": Label("Logits that are not finite", Unit.VERDICT),
        "loss_rise": Label("Loss above its lowest", Unit.CHANGE),
        "loss_has_risen_since": Label("The loss has clearly risen since step"),
        "worse_than_guessing": Label("Far worse than guessing", Unit.VERDICT),
        "top_token_share": Label("Share of the commonest prediction", Unit.SHARE, is_detail=True),
        "collapsed": Label("Collapsed", Unit.VERDICT, is_detail=lambda row: row.estimate == 0),
        "collapsed_since": Label("Collapsed since step"),
        "largest_residual": Label("Largest RMS of the residual"),
        "depth_growth": Label("Growth of the residual with depth"),
        "training_growth": Label("Growth of the residual through training"),
        "blown_up": Label("The residual has blown up", Unit.VERDICT),
        "residual_rms": Label("RMS of the residual", is_detail=True),
        **idle.ANALYSIS.labels,
    },
    judge=judge,
    answer=answer,
    figures=(
        Plot(
            "residual",
            draw_residual,
            "The size of the residual stream",
            "Each line is one checkpoint, and gives the root mean square (RMS) of the residual stream after each block."
            " Steady growth with depth and with training is normal. A leap by powers of ten is not.",
        ),
    ),
    method="All of this is measured on the intact model, and on the first and last blocks too where they are stored. A"
    f" checkpoint has collapsed if one token makes up {COLLAPSED_FROM:.0%} of a window's top predictions, on average."
    f" The other signs of trouble are a loss that is clearly more than {LOSS_RISE:.0%} above its lowest, a residual"
    f" that has grown {BLOW_UP:,} times since the first checkpoint, and an idle block. A model can be sick in other"
    " ways, and fine-tuning can rightly raise the loss on unrelated text.",
    main_place=1,
    needs_two_checkpoints=False,
)
