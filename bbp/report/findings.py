"""What a trajectory's results say, in words. A direction is claimed only where its interval excludes zero."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from bbp.core.estimates import Estimate
from bbp.core.interventions import Intervention
from bbp.core.profiles import ProfileSeries
from bbp.report.figures.data import select
from bbp.report.labels import QUANTITIES, RHO, SHARE, Quantity, counted, listed, sentence
from bbp.report.phrases import Rows, among, amount, defined, sign, signs
from bbp.stats.regions import REGIONS

SETTLED = 0.7  # the order counts as settled while the interval of its correlation with the last one lies above this
FEW_WINDOWS = 10


@dataclass(frozen=True)
class Evidence:
    fields: Sequence[ProfileSeries]
    metric: str
    intervention: Intervention
    rows: Callable[[str], Rows]  # by analysis

    def find(self, analysis: str, name: str, **where: object) -> list[Estimate]:
        return select(self.rows(analysis), name, **where)

    def by_field(self, analysis: str, name: str) -> list[tuple[ProfileSeries, list[Estimate]]]:
        groups = defaultdict(list)
        for row in self.find(analysis, name):
            groups[row.run, row.domain].append(row)
        return [(field, groups[field.run, field.domain]) for field in self.fields]

    @property
    def quantity(self) -> Quantity:
        return QUANTITIES[self.metric]

    @property
    def changes(self) -> bool:
        return any(len(field.checkpoints) > 1 for field in self.fields)


def scope(evidence: Evidence) -> Iterator[str]:
    if not (fields := evidence.fields):
        return
    runs, domains, blocks = {x.run for x in fields}, {x.domain for x in fields}, fields[0].blocks
    longest = max((x.checkpoints for x in fields), key=len)
    up_to = "up to " * any(len(x.checkpoints) < len(longest) for x in fields)
    ends = " to ".join(dict.fromkeys((longest[0].name, longest[-1].name)))
    yield (
        f"{counted(len(runs), 'run')}, {counted(len(domains), 'domain')} and {up_to}"
        f"{counted(len(longest), 'checkpoint')} ({ends}). The response is {evidence.quantity.name}"
        f" ({evidence.quantity.unit}), for {evidence.intervention} at blocks {blocks[0]} to {blocks[-1]}."
    )
    if span := evidence.intervention.span:
        yield f"A block's number stands for the {span} blocks that start there."
    if len(fields) > 1:
        yield "A combination is one run on one domain, and a range is over their values."
    if not evidence.changes:
        yield "With one checkpoint, nothing can be said about training."


def extremes(evidence: Evidence) -> Iterator[str]:
    last = [rows[-len(field.blocks) :] for field, rows in evidence.by_field("bootstrap", "response") if rows]
    ranked = [rows for rows in last if len({row.estimate for row in rows}) > 1]
    if len(ranked) < len(last):
        yield f"No block differs from another at the last checkpoint{among(len(last) - len(ranked), last)}."
    if not ranked:
        return
    names = {rows[0].checkpoint for rows in ranked}
    when = f"At {names.pop()}" if len(names) == 1 else "At each run's last checkpoint"
    for lead, side in ((f"{when}, the highest response", 1), ("The lowest", -1)):
        winners, clear = [], []
        for rows in ranked:
            best = max(side * (row.estimate or 0) for row in rows)
            winners.append([row for row in rows if side * (row.estimate or 0) == best])
            if (first := winners[-1][0]).low is not None:
                clear.append(all(_lies_below(*(x, first)[::side]) for x in rows if x is not first))
        counts = Counter(row.block for tied in winners for row in tied).most_common()
        places = [f"{block}" + f" ({count} of {len(ranked)})" * (len(ranked) > 1) for block, count in counts]
        ties = ", with ties" * any(len(tied) > 1 for tied in winners)
        size = amount([tied[0] for tied in winners], evidence.quantity)
        yield f"{lead} is at block{'s' * (len(places) > 1)} {listed(places)}{ties}: {size}."
        if not clear:
            yield "Without intervals, these places may be chance." if side < 0 else ""
        elif not any(clear):
            yield "Its interval overlaps another block's, so that place is not certain."
        else:
            yield f"Its interval is clear of every other block's{among(sum(clear), ranked)}."


def _lies_below(lower: Estimate, upper: Estimate) -> bool:
    return lower.high is not None and upper.low is not None and lower.high < upper.low


def order(evidence: Evidence) -> Iterator[str]:
    if not evidence.changes:
        return
    ends = evidence.find("bootstrap", "endpoint_rho")
    if not defined(ends):
        yield f"The rank correlation of the first and last profiles is undefined, because {ends[0].note}."
        return
    yield f"The rank correlation of the first and last profiles is {amount(ends, RHO)}."
    yield f"It {signs(ends, 'is above zero', 'is below zero')}."
    if any(len(field.checkpoints) > 2 for field in evidence.fields):
        yield f"For neighbouring checkpoints it is {amount(evidence.find('bootstrap', 'adjacent_rho'), RHO)}."
    if noise := defined(evidence.find("persistence", "split_half_rho")):
        yield f"Two halves of the windows at one checkpoint give {amount(noise, RHO)}."
    yield from _settling(evidence)
    if (blocks := len(evidence.fields[0].blocks)) < 5:
        yield f"With only {counted(blocks, 'block')}, a rank correlation says little."


def _settling(evidence: Evidence) -> Iterator[str]:
    tested = [(field, rows) for field, rows in evidence.by_field("bootstrap", "rho_to_last") if rows and field.windows]
    starts = []
    for field, rows in tested:
        unsettled = [index for index, row in enumerate(rows) if row.low is None or row.low <= SETTLED]
        if (start := max(unsettled, default=-1) + 1) < len(rows):
            starts.append(field.checkpoints[start])
    rule = f"a correlation with the last profile whose whole interval is above {SETTLED:g}"
    if starts:
        counts = Counter(moment.name for moment in sorted(starts, key=lambda moment: moment.order))
        since = listed(name + f" ({count} of {len(tested)})" * (len(tested) > 1) for name, count in counts.items())
        yield f"The order persists from {since}: from there on, every checkpoint has {rule}."
        if len(starts) < len(tested):
            yield f"That is not shown for any checkpoint{among(len(tested) - len(starts), tested)}."
    elif tested:
        yield (
            "The order is not shown to persist: even for the last two checkpoints, the correlation's interval"
            f" does not lie above {SETTLED:g}."
        )


def change(evidence: Evidence) -> Iterator[str]:
    if not evidence.changes:
        return
    rows, unit, over = evidence.find("bootstrap", "endpoint_change"), "combination", "blocks"
    stretch = "From the first checkpoint to the last"
    across = [x for x in evidence.find("replicates", "endpoint_change", metric=evidence.metric) if x.run is None]
    if any("runs resampled" in (row.method or "") for row in across):
        rows, unit, over = across, "domain", "blocks and runs"
        stretch = f"At {listed(row.note for row in across if row.note)}"  # the steps that every run has
    size = amount(rows, evidence.quantity.difference())
    yield f"{stretch}, the mean over {over} changes by {size}."
    yield f"That {signs(rows, 'is a rise', 'is a fall', unit)}."


def location(evidence: Evidence) -> Iterator[str]:
    same = evidence.find("concentration", "concentration")
    if not defined(same):
        return
    changes = evidence.find("bootstrap", "change")
    tested = [x for x in map(sign, changes) if x is not None]
    if tested and not any(tested):
        yield "No block's interval for the change excludes zero, so no place can be named."
        return
    if tested:
        yield (
            f"{sum(map(abs, tested)):,} of {counted(len(tested), 'per-block interval')} exclude zero;"
            " about 1 in 20 would by chance."
        )
    shares = (f"{x} {amount(defined(evidence.find('regions', f'{x}_share')), SHARE)}" for x in REGIONS)
    yield f"The thirds' shares of the absolute change, without intervals, are {listed(shares)}."

    top, chance = evidence.find("concentration", "top_block_share"), evidence.find("concentration", "chance")[0]
    k, counts = len(top) // len(defined(same)), Counter(row.block for row in top).most_common()
    blocks = listed((block for block, _ in counts[:k]), 9)
    which = f"{'most often ' * (len(counts) > k)}block{'s' * (k > 1)} {blocks}"
    yield (
        f"The {'largest change' if k == 1 else f'{k} largest changes'} ({which})"
        f" hold{'s' * (k == 1)} {amount(same, SHARE)}, against {amount([chance], SHARE)} by"
        " chance; but picked on the same windows, that share exceeds chance even on pure noise."
    )
    if held_out := defined(evidence.find("concentration", "heldout_concentration")):
        above = sum(row.low is not None and row.low > (chance.estimate or 0) for row in held_out)
        verdict = f"above chance{among(above, held_out)}" if above else "not above chance, so no concentration is shown"
        yield f"On held-out windows it is {amount(held_out, SHARE)}, and its 5th percentile over splits is {verdict}."
        yield "The splits reuse the same windows, so that is a guide and not a test." * bool(above)
    else:
        yield "There is no held-out share, so no concentration is shown."


def certainty(evidence: Evidence) -> Iterator[str]:
    analyses = ("bootstrap", "replicates", "matched", "directions", "prune")
    methods = {row.method or "" for analysis in analyses for row in evidence.rows(analysis) if row.low is not None}
    if any("windows resampled" in method for method in methods):
        yield "Intervals for one run are 95% and resample windows, so they say nothing of other texts or seeds."
        fewest = min((x.windows.totals.shape[-1] for x in evidence.fields if x.windows), default=FEW_WINDOWS)
        if fewest < FEW_WINDOWS:
            yield f"With only {fewest} windows they are likely too narrow."
    if any("runs resampled" in method for method in methods):
        yield "Intervals for means over runs are 95% and resample runs."
    if any("too narrow" in method for method in methods):
        yield "With fewer than five runs those are too narrow."
    if reasons := [field.no_windows for field in evidence.fields if field.no_windows]:
        where = among(len(reasons), evidence.fields)
        yield f"Intervals for single blocks and runs are missing{where}, because {listed(reasons, 2)}."
    left_out = evidence.find("bootstrap", "left_out")
    if evidence.changes:
        left_out += evidence.find("replicates", "left_out", metric=evidence.metric)
    if reasons := [row.note or "" for row in left_out]:
        yield sentence(f"Left out: {listed(reasons, 3)}")
