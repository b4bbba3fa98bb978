"""Is the model healthy? The signs of trouble and their thresholds are bbp's own."""

from collections.abc import Iterator
from dataclasses import replace
from math import log

import numpy as np

from bbp.analyses.declaration import Analysis, Input, Label, Plot, Unit
from bbp.analyses.evidence import Evidence, column
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.figures.style import COLOURS
from bbp.analyses.phrases import (
    QUANTITIES,
    Quantity,
    among,
    amount,
    capitalized,
    checkpoint_labels,
    defined,
    estimates,
    listed,
    sign,
    varying,
)
from bbp.analyses.questions import idle
from bbp.core.estimates import Estimate, Options, Rows, select
from bbp.core.groups import grouped
from bbp.core.metrics import COLLAPSED_FROM, NEAR_CHANCE
from bbp.core.profiles import IntactProfiles, ProfileSeries, Unsupported
from bbp.stats.ranks import divide
from bbp.stats.resampling import WindowBootstrap, make_row

LOSS_RISE = 0.1  # of the best loss. Pythia's small models lose a few per cent late in training.
BLOW_UP = 1000  # healthy training grows the residual up to about a hundred times
NOT_MEASURED = "it was not measured"
LOSS, TIMES = replace(QUANTITIES["intact_nll"], decimals=2), Quantity("growth")


def health(intact: IntactProfiles, options: Options) -> Iterator[Estimate]:
    """Give the intact model's loss, any collapse, the size of the residual and the idle blocks, as far as stored."""
    if loss := intact.by_metric.get("intact_nll"):
        yield from _loss(loss, intact.vocabulary, options)
    shares = intact.by_metric.get("top_token_share")
    known = dict(zip(shares.checkpoints, shares.profiles[:, 0], strict=True)) if shares else {}
    for checkpoint in intact.by_metric["disagreement"].checkpoints:
        share = known.get(checkpoint)
        yield make_row("top_token_share", share, NOT_MEASURED, checkpoint=checkpoint.name)
        yield make_row("collapsed", share and share >= COLLAPSED_FROM, NOT_MEASURED, checkpoint=checkpoint.name)
    yield from (make_row("not_finite", 1, checkpoint=name) for name in intact.not_finite)
    if sizes := intact.by_metric.get("residual_rms"):
        yield from _residual(sizes)
    if updates := intact.by_metric.get("r_nat"):
        yield from (row for row in idle.idle(updates, options) if row.name in ("idle_blocks", "idle_since"))


def _loss(loss: ProfileSeries, vocabulary: int | None, options: Options) -> Iterator[Estimate]:
    levels, names = loss.profiles[:, 0], [checkpoint.name for checkpoint in loss.checkpoints]
    for name, level in zip(names, levels, strict=True):
        yield make_row("loss", level, checkpoint=name, metric=loss.metric)
        if vocabulary:
            yield make_row("at_chance", level >= NEAR_CHANCE * log(vocabulary), checkpoint=name)
    if vocabulary:
        yield make_row("guessing_loss", log(vocabulary), metric=loss.metric)
    if (best := int(levels.argmin())) < len(names) - 1:
        draws = WindowBootstrap(loss, options)
        rise = draws.sums(loss, -1).minus(draws.sums(loss, best))[:, 0]
        yield draws.row("loss_rise", rise, is_mean=True, checkpoint=names[-1], versus=names[best], metric=loss.metric)


def _residual(sizes: ProfileSeries) -> Iterator[Estimate]:
    largest, names = sizes.profiles.max(1), [checkpoint.name for checkpoint in sizes.checkpoints]
    ends = {"checkpoint": names[-1], "part": f"blocks {sizes.blocks[0]} to {sizes.blocks[-1]}"}
    yield make_row("largest_residual", largest[-1], **ends)
    yield make_row("depth_growth", divide(*sizes.profiles[-1, [-1, 0]]), "the residual is zero", **ends)
    if len(names) > 1:
        growth = divide(largest[-1], largest[0])
        yield make_row("training_growth", growth, "the residual was zero", checkpoint=names[-1], versus=names[0])
    for (index, place), size in np.ndenumerate(sizes.profiles):
        yield make_row("residual_rms", size, "it overflows", checkpoint=names[index], block=sizes.blocks[place])


def _last(rows: Rows, name: str) -> list[Estimate]:
    """Give the named statistic at the last checkpoint of each run and text."""
    return list({(row.run, row.domain): row for row in select(rows, name)}.values())


def collapsed(evidence: Evidence) -> list[Estimate]:
    """Give a row for each run and text whose last checkpoint has collapsed."""
    return [row for row in _last(evidence.rows("health"), "collapsed") if row.estimate]


def answer(evidence: Evidence) -> Iterator[str]:
    rows = evidence.rows("health")
    if not (places := _last(rows, "collapsed")) or not evidence.series:
        return
    troubles = grouped(
        (trouble, place)
        for place in places
        for trouble in _troubles([x for x in rows if (x.run, x.domain) == (place.run, place.domain)])
    )
    said = [f"{capitalized(trouble)}{_where(found, places)}." for trouble, found in list(troubles.items())[:6]]
    untrained = [row for row in _last(rows, "at_chance") if row.estimate]
    upto = f" up to {listed(row.checkpoint for row in places)}" if evidence.spans_training else ""
    if said:
        lead = "No." if collapsed(evidence) or select(rows, "not_finite") else "Perhaps not."
    elif untrained:
        lead = f"It is too early to say: it predicts hardly better than chance{among(len(untrained), places)}."
    elif select(rows, "loss"):
        lead = f"{'bbp sees' if defined(places) else 'The loss shows'} no sign of trouble{upto}."
    else:
        lead = "bbp cannot say, because its loss and its predictions on a text were not measured."
    yield " ".join([lead, *said, *_course(rows, places)])
    if earlier := [x.checkpoint for x in select(rows, "collapsed") if x.estimate and not collapsed(evidence)]:
        yield f"It predicted one token nearly everywhere at {listed(earlier)}, as is common in the first steps."


def _where(found: Rows, places: Rows) -> str:
    if len(found) == len(places):
        return among(len(found), places)
    runs, texts = "run" in varying(places), "text" in varying(places)
    return listed((f" in run {x.run}" * runs + f" on {x.domain}" * texts for x in found), 3).replace("  ", " ")


def _troubles(rows: Rows) -> Iterator[str]:
    """Name what is wrong with one run on one text."""
    history, losses = select(rows, "collapsed"), estimates(select(rows, "loss"))
    if broken := select(rows, "not_finite"):
        yield f"its logits are not finite at {listed(row.checkpoint for row in broken)}, which could not be measured"
    if history[-1].estimate:
        since = history[max((index + 1 for index, row in enumerate(history) if not row.estimate), default=0)]
        when = f"{'at' if since is history[-1] else 'since'} {since.checkpoint}"
        yield f"its predictions have collapsed: {when}, it predicts one token nearly everywhere"
    if any(losses[-1] > 2 * guessing for guessing in estimates(select(rows, "guessing_loss"))):
        yield "it predicts far worse than guessing"
    for rise in select(rows, "loss_rise"):
        if sign(rise) != 0 and (rise.estimate or 0) > LOSS_RISE * min(losses):
            yield f"its loss has risen by {amount([rise], LOSS)} since {rise.versus}"
    if any(growth > BLOW_UP for growth in estimates(select(rows, "training_growth"))):
        sizes = defined(select(rows, "residual_rms"))
        limit = BLOW_UP * max(estimates(select(sizes, "residual_rms", checkpoint=sizes[0].checkpoint)))
        yield f"its residual stream had blown up by {next(x.checkpoint for x in sizes if (x.estimate or 0) > limit)}"
    since_when = grouped((row.checkpoint, row.block) for row in select(rows, "idle_since"))
    for checkpoint, blocks in since_when.items():
        which = f"block {blocks[0]} has" if len(blocks) == 1 else f"blocks {listed(blocks, 8)} have"
        yield f"{which} been idle, adding almost nothing to the residual stream, since {checkpoint}"


def _course(rows: Rows, places: Rows) -> Iterator[str]:
    """Describe the loss and the residual, whatever they are."""
    first, last = _last(rows[::-1], "loss"), _last(rows, "loss")
    depend = f", depending on the {' and '.join(varying(last))}" if varying(last) else ""
    if guessing := select(rows, "guessing_loss"):
        depend += f", where guessing gives {amount(guessing, LOSS)}"
    if len(select(rows, "loss")) > len(last):
        yield f"The loss began at {amount(first, LOSS)} and ended at {amount(last, LOSS)}{depend}."
    elif last:
        yield f"The loss is {amount(last, LOSS)}{depend}."
    if depth := defined(select(rows, "depth_growth")):
        size, times = amount(select(rows, "largest_residual"), TIMES), amount(depth, TIMES)
        yield f"The residual stream reaches an RMS of {size}, and grows by a factor of {times} over {depth[0].part}."
        if growth := defined(select(rows, "training_growth")):
            yield f"Since {listed(x.versus for x in growth)}, it has grown by a factor of {amount(growth, TIMES)}."
    elif last:
        yield "The size of the residual stream and any collapse were not measured. A new database would have them."
    if defined(select(rows, "idle_blocks")) and not select(rows, "idle_since") and not any(estimates(places)):
        yield "None of those blocks is idle." if depth else "No measured block is idle."


def draw_residual(data: FigureData, page: Page) -> None:
    """Draw the size of the residual against depth, with a line for each checkpoint."""
    if not data.find("residual_rms"):
        raise Unsupported("the size of the residual was not measured")
    lines = list(grouped((row.checkpoint, row) for row in data.require("residual_rms")).values())
    panel = page.panel(data, (lines[0][0].checkpoint or "") if len(lines) == 1 else "")
    checkpoints = data.checkpoints([rows[0] for rows in lines])
    colours = panel.colour_key(*checkpoint_labels(checkpoints)) if len(lines) > 1 else COLOURS
    for rows, colour in zip(lines, colours, strict=False):
        panel.axes.plot(column(rows, "block"), column(rows), color=colour, marker="o", markersize=2)
    panel.whole_numbers("Block", [row.block or 0 for row in lines[0]])
    panel.measure("y", QUANTITIES["residual_rms"])
    if np.nanmax(every := column(data.find("residual_rms"))) > 20 * np.nanmin(every):
        panel.logarithmic()


ANALYSIS = Analysis(
    name="health",
    question="Is the model healthy?",
    version=2,
    takes=Input.INTACT,
    compute=health,
    labels={
        "loss": Label("Loss", Unit.METRIC, is_detail=True),
        "at_chance": Label("No better than chance, or hardly", Unit.VERDICT, is_detail=lambda row: not row.estimate),
        "guessing_loss": Label("Loss of guessing", Unit.METRIC),
        "not_finite": Label("Logits that are not finite", Unit.VERDICT),
        "loss_rise": Label("Loss above its lowest", Unit.CHANGE),
        "top_token_share": Label("Share of the commonest prediction", Unit.SHARE, is_detail=True),
        "collapsed": Label("Collapsed", Unit.VERDICT, is_detail=lambda row: row.estimate == 0),
        "largest_residual": Label("Largest RMS of the residual"),
        "depth_growth": Label("Growth of the residual with depth"),
        "training_growth": Label("Growth of the residual through training"),
        "residual_rms": Label("RMS of the residual", is_detail=True),
        **idle.ANALYSIS.labels,
    },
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
