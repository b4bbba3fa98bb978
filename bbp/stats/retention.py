"""Are the blocks that matter most, and least, the same at both ends of training?"""

from collections.abc import Iterator

from bbp.core.estimates import Estimate
from bbp.core.profiles import ProfileSeries
from bbp.stats.options import Options
from bbp.stats.ordering import CONSTANT, overlap
from bbp.stats.resampling import Halves, row


def retention(field: ProfileSeries, options: Options) -> Iterator[Estimate]:
    k, why, halves = options.k(len(field.blocks)), field.why_undefined(CONSTANT), Halves(field, options)
    for side, sign in (("high", 1), ("low", -1)):
        first, last = sign * field.profiles[[0, -1]]
        yield row(f"{side}_retention", overlap(first, last, k) + field.defined_if_several, why)
        (first_a, first_b), (last_a, last_b) = ([sign * half.means for half in halves.at(end)] for end in (0, -1))
        within = (overlap(first_a, first_b, k) + overlap(last_a, last_b, k)) / 2
        across = (overlap(first_a, last_b, k) + overlap(first_b, last_a, k)) / 2
        yield halves.row(f"{side}_overlap_within", within, CONSTANT)
        yield halves.row(f"{side}_overlap_across", across + field.defined_if_several, why)
    yield row("chance", k / len(field.blocks))
