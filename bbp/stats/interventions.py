"""Other interventions beside the bypass of the whole block, at one checkpoint."""

from collections.abc import Iterator, Mapping

from bbp.core.estimates import Estimate
from bbp.core.interventions import BYPASS
from bbp.core.profiles import Floats, ProfileSeries, Unsupported
from bbp.stats.options import Options
from bbp.stats.ordering import CONSTANT, spearman
from bbp.stats.resampling import WindowBootstrap

# One run on one domain, by the intervention's name. The bypass comes first.
ByIntervention = Mapping[str, ProfileSeries]


def interventions(measured: ByIntervention, options: Options) -> Iterator[Estimate]:
    """Each at the last checkpoint that has it, beside the bypass at the last checkpoint that has any."""
    draws, bypass = WindowBootstrap(measured[str(BYPASS)], options), measured[str(BYPASS)]
    latest = max(x.checkpoints[-1].order for name, x in measured.items() if name != str(BYPASS))
    for name, series in measured.items():
        own = series.at([latest]) if series is bypass else series
        checkpoint = own.checkpoints[-1]
        means, labels = draws.sums(own, -1).means, {"part": name, "checkpoint": checkpoint.name}
        yield draws.row("mean_response", means.mean(1), **labels)
        if series is not bypass:
            whole = draws.sums(bypass, bypass.checkpoints.index(checkpoint)).means[: len(means)]
            whole = whole[:, [bypass.blocks.index(block) for block in own.blocks]]
            yield draws.row("rho_to_bypass", spearman(means, whole), CONSTANT, **labels)
        yield from draws.block_rows("response", own.blocks, means, **labels)


def sublayers(measured: ByIntervention, options: Options) -> Iterator[Estimate]:
    """At the last checkpoint that has them all. The difference is paired: both see the same windows."""
    common = set.intersection(*({x.order for x in series.checkpoints} for series in measured.values()))
    if not common:
        raise Unsupported("attention and MLP were measured at different checkpoints")
    measured = {name: series.at([max(common)]) for name, series in measured.items()}
    if "attention" in measured and "mlp" in measured:
        attention, mlp = measured["attention"], measured["mlp"]
        draws = WindowBootstrap(min(attention, mlp, key=lambda series: series.windows is not None), options)
        gap: Floats = draws.sums(mlp, 0).minus(draws.sums(attention, 0))
        checkpoint = mlp.checkpoints[0].name
        yield draws.row("mean_mlp_minus_attention", gap.mean(1), checkpoint=checkpoint)
        yield from draws.block_rows("mlp_minus_attention", mlp.blocks, gap, checkpoint=checkpoint)
    yield from interventions(measured, options)
