"""Whether the same blocks change on every text."""

from collections.abc import Iterator

from bbp.report.declaration import Analysis, Input, Label, Plot, Unit
from bbp.report.evidence import Evidence
from bbp.report.labels import RHO, SHARE
from bbp.report.phrases import (
    defined,
    mean_amount,
)
from bbp.stats.transfer import transfer


def answer(evidence: Evidence) -> Iterator[str]:
    rhos, shares = (defined(evidence.find("transfer", name)) for name in ("change_rho", "leave_one_out_share"))
    if not rhos or not shares:
        return
    yield f"The blocks' changes on two texts correlate at {mean_amount(rhos, RHO)} on average."
    yield (
        f"Top blocks picked on the other texts hold {mean_amount(shares, SHARE)} of a text's change;"
        f" an even share would be {mean_amount(evidence.find('transfer', 'chance'), SHARE)}."
    )


ANALYSIS = Analysis(
    name="transfer",
    question="Do the same blocks change on every text?",
    version=1,
    takes=Input.DOMAINS,
    compute=transfer,
    labels={
        "transfer_share": Label("Share held by the top blocks of another text", Unit.SHARE),
        "change_rho": Label("Rank correlation of the changes", Unit.CORRELATION),
        "leave_one_out_share": Label("Share held by the top blocks of all other texts", Unit.SHARE),
        "chance": Label("An even share", Unit.SHARE),
    },
    answer=answer,
    figures=(
        Plot(
            "transfer",
            "The change on one text against another",
            "In the first map, the blocks that change most are picked on one text, and each cell gives their share of"
            " the change on another. The second correlates two texts' changes, block by block.",
            by=("run",),
            panels=2,
        ),
    ),
    method="Texts are compared on the steps that all of them have. These values have no intervals.",
    summarised=("leave_one_out_share",),
)
