"""Every analysis. A new one is a file here that defines `ANALYSIS`, and its name in the list below.

Nothing here imports matplotlib or scipy, so that help stays quick.
"""

from importlib import import_module

from bbp.analyses.declaration import Analysis

_NAMES = (
    "persistence",
    "bootstrap",
    "concentration",
    "regions",
    "retention",
    "transfer",
    "proxies",
    "replicates",
    "strata",
    "matched",
    "propagation",
    "prediction",
    "directions",
    "tasks",
    "writing",
    "health",
    "idle",
    "why",
    "sublayers",
    "interventions",
    "quantize",
    "prune",
    "summary",
)
ANALYSES: dict[str, Analysis] = {name: import_module(f"{__name__}.{name}").ANALYSIS for name in _NAMES}
COMPUTED = {name: analysis for name, analysis in ANALYSES.items() if analysis.compute}  # by bbp stats
VERSIONS = {name: analysis.version for name, analysis in ANALYSES.items()}
IN_READING_ORDER = sorted(ANALYSES.values(), key=lambda analysis: analysis.main_place or len(_NAMES))
PLOTS = {plot.name: plot for analysis in IN_READING_ORDER for plot in analysis.figures}
# The analysis whose rows each figure shows.
PLOTTED = {plot.name: ANALYSES[plot.rows_of or x.name] for x in IN_READING_ORDER for plot in x.figures}
