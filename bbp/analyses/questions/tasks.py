"""Which blocks does a task need, and are they the ones that a text needs? The statistics are bbp's own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bbp.analyses.declaration import Analysis, Input, Label, Plot, Unit
from bbp.analyses.evidence import Evidence, agreement
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.lines import checkpoint_lines
from bbp.analyses.figures.page import Page
from bbp.analyses.figures.style import GREY
from bbp.analyses.inputs import Group, TrajectoryReader
from bbp.analyses.phrases import (
    QUANTITIES,
    RHO,
    amount,
    counted,
    defined,
    listed,
    named_blocks,
    sign,
    written,
)
from bbp.analyses.questions.persistence import SETTLED, find_order
from bbp.analyses.questions.regions import CLEAR
from bbp.core.estimates import LEFT_OUT, Estimate, Options, Rows, select
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS
from bbp.core.profiles import ProfileSeries, Unsupported
from bbp.core.windows import Items
from bbp.stats.ranks import CONSTANT, divide, spearman
from bbp.stats.resampling import WindowBootstrap, make_row
from bbp.store import catalog
from bbp.store.profiles import StoredProfiles

ACCURACY, LOSS = (replace(QUANTITIES[name], decimals=1) for name in ("accuracy", "accuracy_loss"))
MOST_TASKS = 4  # that the answer names
MOST_BLOCKS = 3  # that it names for each


def read(reader: TrajectoryReader, _metric: str, _options: Options) -> Iterator[Group]:
    """Give each run's profiles on each task, the accuracy of guessing, and the run's KL profiles on the texts."""
    tasks = [stored for stored in reader.profiles if "accuracy" in stored.by_metric]
    if reader.profiles and not tasks:
        raise Unsupported("it needs bbp eval --task")
    contexts = catalog.contexts(reader.db, reader.trajectory)
    for task in tasks:
        texts = [x for x in reader.series("kl") if x.run == task.run and x.domain not in {x.domain for x in tasks}]
        items = contexts[task.domain].windows if task.domain in contexts else None
        chance = items.chance if isinstance(items, Items) else None
        yield Group([task, chance, texts], {"run": task.run, "domain": task.domain}, task.left_out["accuracy"])


def tasks(
    task: StoredProfiles, chance: float | None, texts: Sequence[ProfileSeries], options: Options
) -> Iterator[Estimate]:
    """Give the accuracy with and without each block at each checkpoint, paired on the same items."""
    accuracy = task.by_metric["accuracy"]
    intact_accuracy = task.intact_accuracy
    draws = WindowBootstrap(accuracy, options)
    yield make_row("chance", chance, "the choices of an imported task are unknown", metric="accuracy")
    since = None
    for index, checkpoint in enumerate(accuracy.checkpoints):
        intact = draws.sums(intact_accuracy, index)
        changed = draws.sums(accuracy, index)
        labels = {"metric": "accuracy", "checkpoint": checkpoint.name}
        level = _with_wilson_interval(draws.row("intact_accuracy", intact.means[:, 0], is_mean=True, **labels))
        losses = draws.block_rows("accuracy_loss", accuracy.blocks, intact.minus(changed), is_mean=True, **labels)
        since = (since or checkpoint) if (level.low or 0) > (chance or 0) else None
        yield level
        yield from draws.block_rows("accuracy", accuracy.blocks, changed.means, is_mean=True, **labels)
        yield from losses
    yield make_row("beats_guessing", since is not None, **labels)
    if since and since != accuracy.checkpoints[0]:
        yield make_row("beats_guessing_since", since.step, metric="accuracy", checkpoint=since.name)
    yield from (make_row("clear_loss", 1, block=row.block, **labels) for row in losses if sign(row) == 1)
    for text in texts:
        if (kl := task.by_metric.get("kl")) and kl.checkpoints[-1] in text.checkpoints:
            yield from _against_text(kl, draws, text.at([kl.checkpoints[-1].order]), options)


def _with_wilson_interval(row: Estimate) -> Estimate:
    """Replace the interval of a share of items, because a resampled one has no width at 0% and 100%."""
    if not (count := row.resampled_count):
        return row
    share = row.estimate or 0
    extra = 1.96**2 / count
    middle = share + extra / 2
    reach = (extra * share * (1 - share) + extra**2 / 4) ** 0.5
    low, high = np.clip(np.array([middle - reach, middle + reach]) / (1 + extra), 0, 1).tolist()
    return replace(row, low=low if share else 0.0, high=high, method=f"95% Wilson interval, {count} items")


def _against_text(
    kl: ProfileSeries, draws: WindowBootstrap, text: ProfileSeries, options: Options
) -> Iterator[Estimate]:
    """Compare the last KL profiles by their order, and by each block's share of their sum."""
    of_text = WindowBootstrap(text, options)
    on_task = draws.sums(kl, -1).means
    on_text = of_text.sums(text, 0).means
    draws = of_text if of_text.draws.are_few or text.no_windows else draws  # the poorer decides on the interval
    on_task, on_text = (x[: min(len(on_task), len(on_text))] for x in (on_task, on_text))
    shares = [divide(x, x.sum(1, keepdims=True)) for x in (on_task, on_text)]
    labels = {"versus": text.domain, "checkpoint": text.checkpoints[0].name}
    yield draws.row("rho_to_text", spearman(on_task, on_text), CONSTANT, is_mean=False, **labels)
    rows = draws.block_rows(
        "extra_share", kl.blocks, shares[0] - shares[1], "no block has an effect", is_mean=False, **labels
    )
    yield from rows
    for row in rows:
        if (row.estimate or 0) > CLEAR * ((row.high or 0) - (row.low or 0)) / 2 > 0:
            yield make_row("leans_more", 1, block=row.block, **labels)


def find_settling(evidence: Evidence) -> Iterator[Estimate]:
    of_tasks = replace(evidence, series=[x for x in evidence.series if x.domain in evidence.tasks])
    return (replace(row, name="task_settled_from") for row in select(find_order(of_tasks), "settled_from"))


def judge(evidence: Evidence) -> str:
    return agreement(evidence.find("tasks", "beats_guessing"))


def answer(evidence: Evidence) -> str:
    places = grouped(((x.run, x.domain), x) for x in evidence.rows("tasks") if x.name != LEFT_OUT)
    has_runs = len({run for run, _ in places}) > 1
    paragraphs = [
        " ".join(_of_one_task(f"{domain} in run {run}" if has_runs else str(domain), rows, evidence))
        for (run, domain), rows in list(places.items())[:MOST_TASKS]
    ]
    if len(places) > MOST_TASKS:
        paragraphs.append(f"bbp stats tasks gives {len(places) - MOST_TASKS} more.")
    return "\n".join(paragraphs)


def _of_one_task(name: str, rows: Rows, evidence: Evidence) -> Iterator[str]:
    *earlier, last = select(rows, "intact_accuracy")
    [chance] = select(rows, "chance")
    when = f" at {last.checkpoint}" if earlier else ""
    items = counted(last.resampled_count, "item") if last.resampled_count else "the items"
    level = f"of {items}, it gets {amount(last, ACCURACY)} right"
    level += f", and guessing gets {written(chance.estimate, ACCURACY)}" if chance.estimate else ""
    if select(rows, "beats_guessing", estimate=0):
        yield f"On {name}{when}, the model is not clearly better than guessing: {level}."
        yield "So its losses cannot show which blocks the ability needs."
        return
    yield f"On {name}{when}, the model {'beats guessing' if chance.estimate else 'has some ability'}: {level}."
    losses = sorted(select(rows, "accuracy_loss", checkpoint=last.checkpoint), key=lambda x: -(x.estimate or 0))
    at = "without" if evidence.intervention.name == BYPASS.name else f"under “{evidence.intervention}” at"
    if clear := [x for x in losses if select(rows, "clear_loss", block=x.block)][:MOST_BLOCKS]:
        yield f"It loses most {at} {listed(f'block {x.block}, {amount(x, LOSS)}' for x in clear)}."
    else:
        largest = f"block {losses[0].block}'s, {amount(losses[0], LOSS)}"
        yield f"No block's loss stands clear of noise: the largest is {largest}."
    for rho in defined(select(rows, "rho_to_text")[:MOST_TASKS]):
        size = amount(rho, RHO)
        if more := [row.block for row in select(rows, "leans_more", versus=rho.versus)]:
            yield (
                f"The task leans clearly more on {named_blocks(more)} than the text {rho.versus} does, and their"
                f" rankings correlate at {size}."
            )
        else:
            yield f"Its ranking correlates with that on the text {rho.versus} at {size}."
    for row in select(rows, "beats_guessing_since"):
        yield f"It has been clearly above chance since {row.checkpoint}."
    if settled := evidence.found("task_settled_from", run=last.run, domain=last.domain):
        yield f"{SETTLED.format(settled[0].checkpoint)}."


def draw_accuracy(data: FigureData, page: Page) -> None:
    """Draw the accuracy against the block that is skipped, with a line for each checkpoint."""
    intact = data.require("intact_accuracy")
    panel = checkpoint_lines(data, page, data.find("accuracy"), most_bands=2)
    for level, line in zip(intact, list(panel.axes.lines), strict=True):
        panel.axes.axhline(level.estimate or 0, color=line.get_color(), linestyle=":", linewidth=0.9)
    panel.axes.plot([], [], color=GREY, linestyle=":", label="intact")
    if (chance := data.one("chance")).estimate:
        panel.level(chance, "guessing")
    panel.measure("y", ACCURACY)


def _is_detail(row: Estimate) -> bool:
    return sign(row) != 1


ANALYSIS = Analysis(
    name="tasks",
    question="Which blocks does each task need?",
    version=3,
    takes=Input.OWN_METRICS,
    read=read,
    compute=tasks,
    labels={
        "chance": Label("Accuracy of guessing", Unit.METRIC),
        "intact_accuracy": Label("Intact accuracy", Unit.METRIC),
        "accuracy": Label("Accuracy", Unit.METRIC, is_detail=True),
        "accuracy_loss": Label("Loss of accuracy", Unit.CHANGE, is_detail=_is_detail),
        "rho_to_text": Label("Rank correlation of the KL profiles", Unit.CORRELATION),
        "extra_share": Label("Share of the summed KL, less that on the text", Unit.SHARE, is_detail=True),
        "beats_guessing": Label("Clearly better than guessing", Unit.VERDICT),
        "beats_guessing_since": Label("Clearly better than guessing since step"),
        "clear_loss": Label("The loss stands clear of noise", Unit.VERDICT, is_detail=True),
        "leans_more": Label("The task leans clearly more on the block than the text", Unit.VERDICT),
        "task_settled_from": Label("The task's order has settled from step"),
    },
    find=find_settling,
    judge=judge,
    answer=answer,
    figures=(
        Plot(
            "accuracy",
            draw_accuracy,
            "Accuracy on a task, by block and checkpoint",
            "Each solid line is one checkpoint, and the dotted line of its colour is its intact accuracy. The further"
            " a point lies below that, the more the task needs the block.",
            has_typical=False,
        ),
    ),
    method="Intervals come from drawing the items again with replacement, except that the intact accuracy has Wilson's."
    " Those of a loss are paired, so they are"
    " narrower than the figure's band, and none is corrected for the number of blocks. The table lists the losses whose"
    " interval lies above zero. A task is compared with a text by KL divergence, which is less noisy than accuracy. It"
    " “leans clearly more” on a block if that block's share of the summed divergence is higher by 3.4 standard errors.",
    main_place=2,
    needs_two_checkpoints=False,
    covers_tasks=True,
)
