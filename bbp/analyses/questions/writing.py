"""Which blocks does a model need in order to start and to end a reply? The statistics are bbp's own."""

from collections.abc import Iterator

from bbp.analyses.declaration import Analysis, Input, Label, Plot, Unit
from bbp.analyses.evidence import Evidence
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.inputs import Group, TrajectoryReader
from bbp.analyses.phrases import QUANTITIES, listed, sign, written
from bbp.core.estimates import LEFT_OUT, Estimate, Options, Rows, select
from bbp.core.groups import grouped
from bbp.core.profiles import Unsupported
from bbp.stats.resampling import WindowBootstrap, make_row
from bbp.store import catalog
from bbp.store.profiles import StoredProfiles

PLACES = {"first_kl": "starting", "last_kl": "ending"}
LINES = {"reply_kl": "whole reply", "first_kl": "first token", "last_kl": "last token"}
MOST_BLOCKS = 3  # that are named for each place
MOST_DOMAINS = 4


def read(reader: TrajectoryReader, _metric: str, _options: Options) -> Iterator[Group]:
    of_answers = [stored for stored in reader.profiles if "last_kl" in stored.by_metric]
    if reader.profiles and not of_answers:
        raise Unsupported("it needs bbp eval --generate or --answers-only")
    contexts = catalog.contexts(reader.db, reader.trajectory)
    for stored in of_answers:
        context = contexts.get(stored.domain)
        ended = context.origin.options.get("ended") if context else None
        share = ended / len(context.windows) if context and ended is not None else None
        yield Group([stored, share], {"run": stored.run, "domain": stored.domain}, stored.left_out["last_kl"])


def writing(stored: StoredProfiles, stopped: float | None, options: Options) -> Iterator[Estimate]:
    """Compare the KL at the replies' first and last tokens with that over all of them, at the last checkpoint.

    `stopped` is the share of the replies that have an end token, if the model wrote them.
    """
    last = stored.by_metric["last_kl"].checkpoints[-1]
    series = {name: stored.by_metric[name].at([last.order]) for name in ("kl", *PLACES)}
    blocks = series["kl"].blocks
    draws = WindowBootstrap(series["last_kl"], options)
    means = {name: draws.sums(x, 0).means for name, x in series.items()}
    labels = {"metric": "kl", "checkpoint": last.name}
    yield from draws.block_rows("reply_kl", blocks, means["kl"], is_mean=True, **labels)
    if stopped is not None:
        yield make_row("stops", stopped, **labels)
        yield make_row("enough_stop", stopped >= 0.5, **labels)
    for name, place in PLACES.items():
        rows = draws.block_rows(name, blocks, means[name], is_mean=True, **labels)
        excess = draws.block_rows(f"{name}_excess", blocks, means[name] - means["kl"], is_mean=True, **labels)
        yield from (*rows, *excess)
        if place == "ending" and stopped is not None and stopped < 0.5:
            break  # the last token is then mostly just where a reply was cut off
        clear = sorted((x for x in excess if sign(x) == 1), key=lambda x: -(x.estimate or 0))
        yield from (make_row(f"{place}_leans_on", 1, block=x.block, **labels) for x in clear[:MOST_BLOCKS])


def answer(evidence: Evidence) -> str:
    places = grouped(((x.run, x.domain), x) for x in evidence.rows("writing") if x.name != LEFT_OUT)
    has_runs = len({run for run, _ in places}) > 1
    paragraphs = [
        " ".join(_of_one_domain(f"{domain} in run {run}" if has_runs else str(domain), rows))
        for (run, domain), rows in list(places.items())[:MOST_DOMAINS]
    ]
    return "\n".join(paragraphs + [f"bbp stats writing gives {len(places)} in all."] * (len(places) > MOST_DOMAINS))


def _of_one_domain(name: str, rows: Rows) -> Iterator[str]:
    def kl(statistic: str, block: int | None) -> str:
        return written(select(rows, statistic, block=block)[0].estimate or 0, QUANTITIES["kl"])

    most = max(select(rows, "reply_kl"), key=lambda row: row.estimate or 0).block
    yield f"On {name}, block {most} matters most over a whole reply, with a KL of {kl('reply_kl', most)}."
    for metric, place in PLACES.items():
        if blocks := [row.block for row in select(rows, f"{place}_leans_on")]:
            yield (
                f"{place.title()} a reply leans on {listed(f'block {x}' for x in blocks)}. Without block {blocks[0]},"
                f" the KL is {kl(metric, blocks[0])} at the {LINES[metric]}, against {kl('reply_kl', blocks[0])} over"
                " the whole reply."
            )
        elif place == "ending" and select(rows, "enough_stop", estimate=0):
            yield (
                f"Only {select(rows, 'stops')[0].estimate:.0%} of the replies stop, which is too few to show what"
                " ending needs. Ask shorter questions, or raise --new-tokens."
            )
        else:
            yield f"No block matters clearly more for {place} a reply than for the rest of it."


def draw_writing(data: FigureData, page: Page) -> None:
    """Draw each block's KL over a whole reply, at its first token and at its last."""
    panel = page.panel(data)
    for series, (name, label) in enumerate(LINES.items()):
        rows = data.require(name)
        blocks = [row.block or 0 for row in rows]
        panel.points(blocks, rows, label, series, join=True)
    panel.whole_numbers(data.intervention.axis_label, blocks)
    panel.measure("y", QUANTITIES["kl"])


ANALYSIS = Analysis(
    name="writing",
    question="Which blocks does it need in order to write?",
    version=1,
    takes=Input.OWN_METRICS,
    read=read,
    compute=writing,
    labels={
        "reply_kl": Label("KL over the whole reply", Unit.METRIC),
        "stops": Label("Replies that stop with an end token", Unit.SHARE),
        "enough_stop": Label("At least half of them stop", Unit.VERDICT),
        "first_kl": Label("KL at the first token", Unit.METRIC),
        "last_kl": Label("KL at the last token", Unit.METRIC),
        "first_kl_excess": Label("KL at the first token, less that over the reply", Unit.CHANGE, is_detail=True),
        "last_kl_excess": Label("KL at the last token, less that over the reply", Unit.CHANGE, is_detail=True),
        "starting_leans_on": Label("Starting a reply leans on the block", Unit.VERDICT),
        "ending_leans_on": Label("Ending a reply leans on the block", Unit.VERDICT),
    },
    answer=answer,
    figures=(
        Plot(
            "writing",
            draw_writing,
            "KL at the start and the end of a reply",
            "The lines show how far the prediction moves without a block, at the last checkpoint. Where the first or"
            " the last token's line lies far above the whole reply's, starting or ending a reply leans on that block.",
            has_typical=False,
        ),
    ),
    method="A mean over a reply hides its first and last tokens, which decide what it is about and whether it stops."
    " Starting or ending “leans on” the three blocks whose KL there exceeds their mean KL by most, if the interval of"
    " that excess lies above zero. Intervals come from drawing the replies again with replacement.",
    main_place=2,
    needs_two_checkpoints=False,
)
