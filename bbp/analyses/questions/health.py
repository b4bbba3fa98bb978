"""Is the model healthy, and has it been so throughout training? `analyses/troubles.py` has the signs of trouble."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import log

import numpy as np

from bbp.analyses.declaration import Analysis, Input, Label, Plot, Unit
from bbp.analyses.evidence import Evidence
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.lines import checkpoint_lines
from bbp.analyses.figures.page import Page
from bbp.analyses.figures.timeline import TIMELINE
from bbp.analyses.inputs import Group, TrajectoryReader
from bbp.analyses.phrases import QUANTITIES, Quantity, among, capitalized, defined, estimates, listed, named_blocks
from bbp.analyses.questions import idle
from bbp.analyses.tables.formats import Table, from_columns
from bbp.analyses.troubles import BLOW_UP, LAST_LEAP, LEAP, LOSS_RISE, TROUBLES, leaps, loss_rises, stretches
from bbp.core.estimates import Estimate, Options, Rows, select
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS
from bbp.core.metrics import COLLAPSED_FROM, NEAR_CHANCE
from bbp.core.profiles import ProfileSeries, Unsupported
from bbp.stats.ranks import divide
from bbp.stats.resampling import make_row
from bbp.store import catalog
from bbp.store.profiles import StoredProfiles, from_environment, not_finite

NOT_MEASURED = "it was not measured"
REPETITIVE = "the text is mostly one repeated token"
LOSS = replace(QUANTITIES["intact_nll"], decimals=2)
SIZE = Quantity("size")


def read(reader: TrajectoryReader, _metric: str, _options: Options) -> Iterator[Group]:
    """Read the texts if there is one, and otherwise the tasks."""
    vocabulary = from_environment(reader.db, reader.trajectory, "vocabulary")
    repetitive = [name for name, x in catalog.contexts(reader.db, reader.trajectory).items() if x.windows.is_repetitive]
    for stored in [x for x in reader.intact if "accuracy" not in x.by_metric] or reader.intact:
        broken = [x for x in not_finite(reader.db, reader.trajectory, stored.run) if x not in reader.excluded]
        data = [stored, reader.trajectory.blocks, vocabulary, stored.domain in repetitive, broken]
        yield Group(data, {"run": stored.run, "domain": stored.domain})


def health(
    stored: StoredProfiles,
    n_blocks: int,
    vocabulary: int | None,
    is_repetitive: bool,
    broken: Sequence[str],
    options: Options,
) -> Iterator[Estimate]:
    """Give the intact model's loss, any collapse, the size of the residual and the idle blocks, as far as stored.

    `broken` names the checkpoints that have no profile, because their values were not finite.
    """
    if loss := None if "accuracy" in stored.by_metric else stored.by_metric.get("intact_nll"):
        yield from _loss(loss, vocabulary)
        yield from loss_rises(loss, options)
    yield from _collapse(stored, is_repetitive)
    yield from (make_row("not_finite", 1, checkpoint=name) for name in broken)
    sizes, updates = (stored.with_ends(name, n_blocks) for name in ("residual_rms", "r_nat"))
    leaping = []
    if sizes:
        yield from _residual(sizes)
    if sizes and updates and (sizes.checkpoints, sizes.blocks) == (updates.checkpoints, updates.blocks):
        yield from (leaping := list(leaps(sizes, updates)))
    if updates:
        rows = list(idle.idle(updates, options))
        yield from select(rows, "idle_blocks")
        yield from () if leaping else select(rows, "passing_idle")
        # After a leap, a block that adds anything at all only seems idle beside the huge residual.
        first = min((row.block or 0 for row in select(leaping, "residual_leap")), default=n_blocks)
        seeming = [x for x, size in zip(updates.blocks, updates.profiles[-1], strict=True) if x >= first and size]
        yield from (row for row in select(rows, "idle_since") if row.block not in seeming)


def _loss(loss: ProfileSeries, vocabulary: int | None) -> Iterator[Estimate]:
    levels = loss.profiles[:, 0]
    for checkpoint, level in zip(loss.checkpoints, levels, strict=True):
        yield make_row("loss", level, checkpoint=checkpoint.name, metric=loss.metric)
        if vocabulary:
            yield make_row("at_chance", level >= NEAR_CHANCE * log(vocabulary), checkpoint=checkpoint.name)
    if vocabulary:
        yield make_row("guessing_loss", log(vocabulary), metric=loss.metric)
    if vocabulary and levels[-1] > 2 * log(vocabulary):
        yield make_row("worse_than_guessing", 1, checkpoint=loss.checkpoints[-1].name)


def _collapse(stored: StoredProfiles, is_repetitive: bool) -> Iterator[Estimate]:
    checkpoints = stored.by_metric["disagreement"].checkpoints
    shares, losses = (stored.levels(name, checkpoints) for name in ("top_token_share", "intact_nll"))
    flags = np.where(np.isnan(shares) | is_repetitive, np.nan, shares >= COLLAPSED_FROM)
    for checkpoint, share, flag in zip(checkpoints, shares, flags, strict=True):
        yield make_row("top_token_share", share, NOT_MEASURED, checkpoint=checkpoint.name)
        yield make_row("collapsed", flag, REPETITIVE if is_repetitive else NOT_MEASURED, checkpoint=checkpoint.name)
    lowest = np.minimum.accumulate(np.append(np.inf, losses))  # before each checkpoint
    for stretch in stretches(flags == 1):
        # A healthy model may first learn the commonest token, but its loss falls with that.
        onsets = [x for x in stretch if losses[x] > lowest[x] * (1 + LOSS_RISE * (x > stretch.start))]
        start = checkpoints[(onsets or stretch)[0]]
        if stretch.stop == len(checkpoints):
            yield make_row("collapsed_since", start.step, checkpoint=start.name)
        elif onsets:
            yield make_row("passing_collapse", start.step, checkpoint=start.name)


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


def judge(evidence: Evidence) -> str | None:
    rows = evidence.rows("health")
    names = {row.name for row in rows}
    if not evidence.series:
        return None
    if worst := next((x.verdict for name, x in TROUBLES.items() if name in names), None):
        return worst
    if any(estimates(_last(rows, "at_chance"))):
        return "too_early"
    return "no_sign_of_trouble" if "loss" in names else "not_measured"


def answer(evidence: Evidence) -> str:
    rows = evidence.rows("health")
    places = _last(rows, "collapsed")
    untrained = [row for row in _last(rows, "at_chance") if row.estimate]
    upto = " through training" if evidence.spans_training else ""
    verdicts = {
        "no": "No.",
        "perhaps_not": "Probably not." if select(rows, "residual_leap") else "Perhaps not.",
        "recovered": "It seems so now, but it had trouble on the way.",
        "too_early": f"It is too early to say: it predicts hardly better than chance{among(len(untrained), places)}.",
        "no_sign_of_trouble": f"{'bbp sees' if defined(places) else 'The loss shows'} no sign of trouble{upto}.",
        "not_measured": "bbp cannot say, because its loss and its predictions on a text were not measured.",
    }
    said = [verdicts[evidence.verdict], *list(_troubles(evidence, places))[:6]]
    if repetitive := listed(row.domain for row in places if row.note == REPETITIVE):
        said.append(f"A collapse would not show on {repetitive}, since {REPETITIVE}.")
    if select(rows, "loss") and not select(rows, "largest_residual"):
        said.append("The size of the residual stream and any collapse are unknown. A new bbp eval measures them.")
    return " ".join(said)


def _troubles(evidence: Evidence, places: Rows) -> Iterator[str]:
    """Put each sign of trouble into one sentence, for all the runs that have it at the same blocks."""
    orders = {x.name: x.order for series in evidence.series for x in series.checkpoints}
    leaping = {row.run for row in evidence.find("health", "residual_leap")}  # which says more than a blow-up does
    for name, trouble in TROUBLES.items():
        rows = [row for row in evidence.find("health", name) if name != "blown_up" or row.run not in leaping]
        by_run = grouped((row.run, row) for row in rows).values()
        for blocks, found in grouped(
            (named_blocks((x.block for x in own), 8), y) for own in by_run for y in own
        ).items():
            names = sorted(dict.fromkeys(x.checkpoint or "" for x in found), key=lambda x: orders.get(x, (0, 0)))
            when = listed(names) if trouble.preposition == "at" else " or ".join(names[:3])
            when = "" if names == [evidence.trajectory] else f" {trouble.preposition} {when}"
            sized = evidence.find("health", "loss_rise") if name == "loss_has_risen_since" else found
            own = {(row.run, row.domain) for row in found}
            sizes = estimates([row for row in sized if (row.run, row.domain) in own])
            size = "up to " * (len(sizes) > 1) + SIZE.number(max(sizes))
            have = "have" if blocks.startswith("blocks") else "has"
            words = trouble.words.format(blocks=blocks, have=have, size=size, when=when)
            yield capitalized(f"{_where(found, places)}{words}.")


def _where(found: Rows, places: Rows) -> str:
    """Begin a sentence with the runs that these rows are of, and with their texts unless those are all."""
    runs, domains = (sorted({getattr(row, name) for row in found}) for name in ("run", "domain"))
    every_run = list({row.run: replace(row, domain=None) for row in places}.values())
    some = f" in {'run' if len(runs) == 1 else 'runs'} {listed(runs, 6)}"
    where = among(len(runs), every_run) if len(runs) == len(every_run) else some
    where += f" on {listed(domains)}" if len(domains) < len({row.domain for row in places}) else ""
    return where and f"{where[1:]}, "


def table(evidence: Evidence) -> Table | None:
    """Give the loss and the largest residual of each run on each text."""
    rows = evidence.rows("health")
    if not (last := _last(rows, "loss")):
        return None

    def cells(named: Rows, quantity: Quantity) -> list[str]:
        known = {(row.run, row.domain): quantity.number(row.estimate or 0) for row in defined(named)}
        return [known.get((row.run, row.domain), "") for row in last]

    columns = {"run": [x.run or "" for x in last], "text": [x.domain or "" for x in last]}
    if evidence.spans_training:
        columns["first loss"] = cells(_last(rows[::-1], "loss"), LOSS)
    columns["last loss" if evidence.spans_training else "loss"] = cells(last, LOSS)
    columns["largest residual"] = cells(select(rows, "largest_residual"), SIZE)
    guessing = "".join(f", and guessing gives {LOSS.number(x)}" for x in estimates(select(rows, "guessing_loss")[:1]))
    residual = "The residual's size is its RMS" + " at the last checkpoint" * evidence.spans_training
    if evidence.spans_training:
        guessing += f". The first is at {listed(x.checkpoint for x in _last(rows[::-1], 'loss'))}"
    return replace(from_columns(columns, "", [f"The loss is in nats{guessing}. {residual}."]), left=2)


def draw_residual(data: FigureData, page: Page) -> None:
    """Draw the size of the residual against depth, with a line for each checkpoint."""
    if not data.find("residual_rms"):
        raise Unsupported("the size of the residual was not measured")
    panel = checkpoint_lines(replace(data, intervention=BYPASS), page, data.require("residual_rms"), scale="size")
    panel.measure("y", QUANTITIES["residual_rms"])
    panel.allow_logarithmic()


ANALYSIS = Analysis(
    name="health",
    question="Is the model healthy?",
    version=5,
    takes=Input.INTACT,
    read=read,
    compute=health,
    labels={
        "loss": Label("Loss", Unit.METRIC, is_detail=True),
        "at_chance": Label("No better than chance, or hardly", Unit.VERDICT, is_detail=lambda row: not row.estimate),
        "guessing_loss": Label("Loss of guessing", Unit.METRIC),
        "not_finite": Label("It overflows or gives NaN", Unit.VERDICT),
        "loss_rise": Label("Loss above its lowest", Unit.CHANGE),
        "loss_has_risen_since": Label("The loss has clearly risen since step"),
        "loss_spike": Label("A spike in the loss", Unit.CHANGE),
        "stage_loss_rise": Label("A rise in the loss with the stage", Unit.CHANGE),
        "worse_than_guessing": Label("Far worse than guessing", Unit.VERDICT),
        "top_token_share": Label("Share of the commonest prediction", Unit.SHARE, is_detail=True),
        "collapsed": Label("Collapsed", Unit.VERDICT, is_detail=lambda row: row.estimate == 0),
        "collapsed_since": Label("Collapsed since step"),
        "passing_collapse": Label("Collapsed for a time from step"),
        "residual_leap": Label("The factor by which the residual leaps"),
        "passing_leap": Label("The factor by which the residual leapt for a time"),
        "largest_residual": Label("Largest RMS of the residual"),
        "depth_growth": Label("Growth of the residual with depth"),
        "training_growth": Label("Growth of the residual through training"),
        "blown_up": Label("The residual has blown up", Unit.VERDICT),
        "residual_rms": Label("RMS of the residual", is_detail=True),
        **idle.ANALYSIS.labels,
    },
    judge=judge,
    answer=answer,
    table=table,
    figures=(
        Plot(
            "residual",
            draw_residual,
            "The size of the residual stream",
            "Each line is one checkpoint, and gives the root mean square (RMS) of the residual stream after each block."
            " Steady growth with depth and with training is normal. A leap by powers of ten is not.",
        ),
        TIMELINE,
    ),
    method="All of this is measured on the intact model, at every checkpoint and every block. A checkpoint has"
    f" collapsed if one token makes up {COLLAPSED_FROM:.0%} of a window's top predictions, on average. That is no"
    " trouble if it passes while the loss still falls, as it often does in the first steps. The other signs"
    f" of trouble are a loss that is clearly more than {LOSS_RISE:.0%} above its lowest so far, a residual that one"
    f" block makes {LEAP} times as large ({LAST_LEAP} for the first and last), a residual that has grown {BLOW_UP:,}"
    " times since the first checkpoint, and an idle block. A model can be sick in other ways, and fine-tuning can"
    " rightly raise the loss on unrelated text.",
    main_place=1,
    needs_two_checkpoints=False,
)
