"""Which blocks tolerate fewer bits, and since when? The definitions are bbp's own."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bbp.analyses.declaration import Analysis, Input, Label, Plot, Unit
from bbp.analyses.evidence import Evidence, trends
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.lines import checkpoint_lines
from bbp.analyses.figures.page import Page
from bbp.analyses.inputs import Group, TrajectoryReader
from bbp.analyses.phrases import QUANTITIES, SHARE, amount, checkpoint_labels, listed, named_blocks, trend_in_words
from bbp.analyses.tables.formats import Table, from_columns
from bbp.analyses.tables.results import format_estimate
from bbp.analyses.troubles import stretches
from bbp.core.estimates import Estimate, Options, Rows, select
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS, QUANTIZE, QUANTIZE_ALL
from bbp.core.profiles import ProfileSeries, Unsupported
from bbp.stats.ranks import divide, share_of_top, top_k
from bbp.stats.resampling import WindowBootstrap, make_row
from bbp.store.profiles import from_environment, read_profiles

KL = QUANTITIES["kl"]
ADDS_UP = 1.25  # the factor within which the single costs' sum counts as the whole
STANDS_OUT = 1.5  # times an even share
USUAL_BITS = "4"
NO_COST = "rounding changes nothing"


def read(reader: TrajectoryReader, _metric: str, _options: Options) -> Iterator[Group]:
    """Give for each number of bits, run and domain the KL of rounding each block, and of rounding all."""
    chosen = [x for x in reader.interventions if x.name == QUANTIZE and reader.intervention in (BYPASS, x)]
    if not chosen:
        bits = reader.intervention.setting if reader.intervention.name == QUANTIZE else USUAL_BITS
        raise Unsupported(f"it needs bbp eval --intervention quantize:{bits}")
    path = from_environment(reader.db, reader.trajectory, "blocks", QUANTIZE)
    for each in chosen:
        both = (each, replace(each, name=QUANTIZE_ALL))
        stored = (y for x in both for y in read_profiles(reader.db, reader.trajectory, x, without=reader.excluded))
        screened = (x.without(reader.screened_out.get(x.run, {})) for x in stored if reader.covers(x.domain))
        for (run, domain), pair in grouped(((x.run, x.domain), x) for x in screened).items():
            series = [x.by_metric["kl"] for x in pair if "kl" in x.by_metric]
            common = set.intersection(*({at.order for at in x.checkpoints} for x in series)) if series[1:] else None
            labels: dict[str, str | None] = {"run": run, "domain": domain, "metric": "kl", "part": str(each.setting)}
            yield Group([*(x.at(common) for x in series), path] if common else [], labels, pair[0].left_out["kl"])


def quantize(single: ProfileSeries, whole: ProfileSeries, path: str | None, options: Options) -> Iterator[Estimate]:
    """Compare the blocks' costs with the whole's, and pick the blocks to spare. `path` names the list of blocks."""
    draws = WindowBootstrap(single, options)
    totals = [draws.sums(whole, index).means[:, 0] for index in range(len(whole.checkpoints))]
    for index, checkpoint in enumerate(single.checkpoints):
        costs = draws.sums(single, index).means
        yield draws.row("whole_kl", totals[index], is_mean=True, checkpoint=checkpoint.name)
        yield draws.row("summed_kl", costs.sum(1), is_mean=True, checkpoint=checkpoint.name)
        yield from draws.block_rows("block_kl", single.blocks, costs, is_mean=True, checkpoint=checkpoint.name)
    if len(totals) > 1:
        yield draws.row("whole_change", totals[-1] - totals[0], is_mean=True, versus=single.checkpoints[0].name)
    ratio = divide(costs.sum(1), totals[-1])
    yield draws.row("sum_over_whole", ratio, NO_COST, is_mean=False)
    yield make_row("adds_up", 1 / ADDS_UP <= ratio[0] <= ADDS_UP)
    count = options.k(len(single.blocks))
    share = share_of_top(costs[:1], costs, count)
    yield draws.row("spared_share", share, NO_COST, is_mean=False)
    yield make_row("even_share", count / len(single.blocks))
    yield make_row("stand_out", share[0] >= STANDS_OUT * count / len(single.blocks))
    is_top = top_k(single.profiles, count)
    for place in np.flatnonzero(is_top[-1] & (costs[0] > 0)):
        block = single.blocks[place]
        yield make_row("spare", costs[0, place] / costs[0].sum(), block=block, note=path and f"{path}.{block}")
        if len(totals) > 1:
            *_, latest = stretches(is_top[:, place])
            since = single.checkpoints[latest.start]
            yield make_row("spare_since", since.step, block=block, checkpoint=since.name)


def _places(evidence: Evidence) -> list[Rows]:
    """Give the rows of each number of bits, run and domain. The usual number of bits comes first, and tasks last."""
    places = grouped(((x.part, x.run, x.domain), x) for x in evidence.rows("quantize")).values()
    measured = (rows for rows in places if select(rows, "whole_kl"))
    return sorted(measured, key=lambda rows: (rows[0].part != USUAL_BITS, rows[0].domain in evidence.tasks))


def answer(evidence: Evidence) -> str:
    rows = _places(evidence)[0]
    last = {row.name: row for row in rows}
    whole = last["whole_kl"]
    spared = select(rows, "spare")
    blocks = named_blocks((row.block for row in spared), 99)
    where = f" on {whole.domain}" + f" in run {whole.run}" * (len({x.run for x in evidence.series}) > 1)
    where += f" at {whole.checkpoint}" * evidence.spans_training
    if not spared:
        return f"None, since rounding to {whole.part} bits changes nothing{where}."
    adding = "they add up" if last["adds_up"].estimate else "a block's own cost does not say what sparing it gains"
    said = [
        f"Rounding costs most at {blocks}." if last["stand_out"].estimate else "No few blocks stand out.",
        f"Rounding every block to {whole.part} bits costs a KL divergence of {amount(whole, KL)}{where}.",
        f"The costs of rounding each block alone sum to {amount(last['sum_over_whole'], SHARE)} of that, so {adding}.",
        f"{SHARE.number(last['spared_share'].estimate or 0)}% of their sum is from {blocks}, where an even share would",
        f"be {SHARE.number(last['even_share'].estimate or 0)}%.",
    ]
    if changes := select(rows, "whole_change"):
        trend = trend_in_words(changes, trends("", changes), KL)
        by_start = grouped((row.checkpoint, row.block) for row in select(rows, "spare_since"))
        since = listed(f"since {name} ({named_blocks(own)})" for name, own in by_start.items())
        said.append(f"From {changes[0].versus} to {whole.checkpoint}, the cost of rounding every block {trend}.")
        said.append(f"{'Those blocks have' if spared[1:] else 'That block has'} been among the costliest {since}.")
    said.append("This is plain rounding, and calibrated methods such as GPTQ lose less.")
    if path := (spared[0].note or "").rpartition(".")[0]:
        names = ", ".join(f'"{row.note}"' for row in spared)
        numbers = "|".join(str(row.block) for row in spared)
        # A multimodal wrapper puts a prefix before the path.
        said.append(f'\nThe modules to spare: [{names}]\nFor llm-compressor: ignore=["re:.*{path}.({numbers})[.].*"]')
    return " ".join(said).replace(" \n", "\n")


def table(evidence: Evidence) -> Table | None:
    if len(places := _places(evidence)) < 2:
        return None
    wholes = [select(rows, "whole_kl")[-1] for rows in places]
    columns = {
        "bits": [x.part or "" for x in wholes],
        "run": [x.run or "" for x in wholes],
        "text": [x.domain or "" for x in wholes],
        "costliest blocks": [", ".join(str(x.block) for x in select(rows, "spare")) for rows in places],
        "KL of rounding all": [format_estimate(x, Unit.METRIC) for x in wholes],
    }
    return replace(from_columns(columns, "At the last checkpoint:"), left=4)


def draw_quantize(data: FigureData, page: Page) -> None:
    """Draw each block's cost with a line for each checkpoint, and beside it the whole's through training."""
    bits = min((row.part for row in data.require("block_kl")), key=lambda part: part != USUAL_BITS)
    rows = data.find("block_kl", part=bits)
    panel = checkpoint_lines(replace(data, intervention=BYPASS), page, rows, scale=f"block {bits}", most_bands=2)
    panel.from_zero(replace(KL, name=f"KL at {bits} bits"))
    panel.allow_logarithmic(from_zero=True)
    if len(wholes := data.find("whole_kl", part=bits)) > 1:
        panel = page.panel(data, scale=f"whole {bits}")
        for index, (name, label) in enumerate({"whole_kl": "all rounded", "summed_kl": "sum of blocks"}.items()):
            panel.points(range(len(wholes)), data.find(name, part=bits), label, index, join=True)
        panel.categories("x", *checkpoint_labels(data.checkpoints(wholes)), ordered=True)
        panel.from_zero(replace(KL, name=f"KL at {bits} bits"))


def _label(text: str, unit: Unit = Unit.METRIC, *, is_detail: bool = False) -> Label:
    return Label(text, unit, is_detail, part="{} bits")


ANALYSIS = Analysis(
    name="quantize",
    question="Which blocks need more bits?",
    version=1,
    takes=Input.OWN_METRICS,
    read=read,
    options=("draws", "seed", "top"),
    compute=quantize,
    labels={
        "whole_kl": _label("All blocks rounded"),
        "summed_kl": _label("Sum over the blocks, each rounded alone", is_detail=True),
        "block_kl": _label("One block rounded", is_detail=True),
        "whole_change": _label("Change through training, all blocks rounded", Unit.CHANGE),
        "sum_over_whole": _label("The blocks' sum over the whole", Unit.PLAIN),
        "adds_up": _label("The single costs add up", Unit.VERDICT),
        "spared_share": _label("The costliest blocks' share of the sum", Unit.SHARE),
        "even_share": _label("Their even share", Unit.SHARE),
        "stand_out": _label("They stand out", Unit.VERDICT),
        "spare": _label("The share of a block to spare", Unit.SHARE),
        "spare_since": _label("Among the costliest since step", Unit.PLAIN),
    },
    answer=answer,
    table=table,
    figures=(
        Plot(
            "quantize",
            draw_quantize,
            "The cost of rounding to fewer bits",
            "Each line in the first panel is one checkpoint, and its highest blocks are the ones to spare. With several"
            " checkpoints, a second panel shows the cost of rounding every block, beside the sum of the single costs.",
            panels=2,
        ),
    ),
    method="A block's linear layers have their weights rounded to evenly spaced values, in groups of 32. The cost"
    " is the KL divergence from the intact model's predictions. The costliest blocks are the top fifth, or --top. They"
    f" stand out if they hold {STANDS_OUT:g} times an even share. The"
    f" costs “add up” if their sum is within a factor of {ADDS_UP:g} of the cost of rounding all the blocks at once.",
    main_place=9,
    covers_tasks=True,
    needs_two_checkpoints=False,
)
