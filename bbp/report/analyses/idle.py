"""Whether a block has stopped adding anything."""

from collections.abc import Iterator

from bbp.core.estimates import Estimate
from bbp.report.declaration import Analysis, Input, Label, Plot, Unit
from bbp.report.evidence import Evidence, Rows, select
from bbp.report.labels import Quantity, capitalized, listed
from bbp.report.phrases import (
    among,
    amount,
    defined,
    varying,
)
from bbp.stats.idle import IDLE_BELOW, idle

RELATIVE = Quantity("update size", "% of a busy block's", 100)


def answer(evidence: Evidence) -> Iterator[str]:
    if not (counts := defined(evidence.find("idle", "idle_blocks"))):
        return
    last = {(row.run, row.domain): row.checkpoint for row in counts}
    sizes = [
        x for x in defined(evidence.find("idle", "relative_update")) if last.get((x.run, x.domain)) == x.checkpoint
    ]
    smallest = min(sizes, key=lambda row: row.estimate or 0)
    since, has_runs = evidence.find("idle", "idle_since"), "run" in varying(counts)
    if since:
        yield f"Yes. {capitalized(listed(_idle_blocks(since, counts), 4))}."
    else:
        yield "No. Every block still adds to the residual stream at the last checkpoint."
    size = amount([smallest], RELATIVE)
    yield f"The smallest update is that of {_block(smallest, has_runs)}, at {size} of a busy block's."
    now = {(row.run, row.block) for row in since}
    if earlier := [x for x in evidence.find("idle", "idle_checkpoints") if (x.run, x.block) not in now]:
        yield f"Idle only at earlier checkpoints: {listed(_block(row, has_runs) for row in earlier)}."


def _block(row: Estimate, has_runs: bool) -> str:
    return f"block {row.block} of run {row.run}" if has_runs else f"block {row.block}"


def _idle_blocks(since: Rows, counts: Rows) -> Iterator[str]:
    """Where the texts differ on the checkpoint, the latest one holds for them all."""
    for run, block in dict.fromkeys((row.run, row.block) for row in since):
        own = select(since, "idle_since", run=run, block=block)
        latest, texts = max(own, key=lambda row: row.estimate or 0), select(counts, "idle_blocks", run=run)
        where = among(len(own), texts) if len(own) < len(texts) else ""
        yield f"{_block(latest, 'run' in varying(counts))} has been idle since {latest.checkpoint}{where}"


ANALYSIS = Analysis(
    name="idle",
    question="Is any block idle?",
    version=1,
    takes=Input.UPDATE_SIZES,
    compute=idle,
    labels={
        "idle_blocks": Label("Idle blocks"),
        "idle_since": Label("Idle since step"),
        "idle_checkpoints": Label("Checkpoints at which it is idle"),
        "relative_update": Label("Update size against the other blocks'", Unit.SHARE, is_detail=True),
    },
    answer=answer,
    figures=(
        Plot(
            "idle",
            "Each block's update against the other blocks'",
            "A block's update is what it adds to the residual stream. Its size is shown as a share of a busy block's"
            " at the same checkpoint, meaning the upper quartile of the other blocks' sizes. Each line is one block,"
            " and a block below the dashed line is idle.",
        ),
    ),
    method="A block's update is what it adds to the residual stream. The block is idle if the relative size of that"
    f" (r_nat) is below {IDLE_BELOW:.0%} of a busy block's, meaning the upper quartile of the other blocks' at the same"
    " checkpoint. This definition is bbp's own, not the paper's.",
    main_place=5,
    needs_two_checkpoints=False,
)
