"""Are the blocks that matter most, and least, the same at both ends of training?"""

from collections.abc import Iterator

from bbp.core.estimates import Estimate
from bbp.core.profiles import ProfileSeries
from bbp.stats.options import Options
from bbp.stats.ordering import overlap, why_unranked
from bbp.stats.resampling import Halves, row


def retention(series: ProfileSeries, options: Options) -> Iterator[Estimate]:
    k, halves, flat = options.k(len(series.blocks)), Halves(series, options), why_unranked(series, (0, -1))
    why = series.why_undefined(flat)
    for side, sign in (("high", 1), ("low", -1)):
        first, last = sign * series.profiles[[0, -1]]
        yield row(f"{side}_retention", series.if_several(overlap(first, last, k)), why)
        (first_a, first_b), (last_a, last_b) = ([sign * half.means for half in halves.at(end)] for end in (0, -1))
        within = (overlap(first_a, first_b, k) + overlap(last_a, last_b, k)) / 2
        across = (overlap(first_a, last_b, k) + overlap(first_b, last_a, k)) / 2
        yield halves.row(f"{side}_overlap_within", within, flat)
        yield halves.row(f"{side}_overlap_across", series.if_several(across), why)
    yield row("chance", k / len(series.blocks))
