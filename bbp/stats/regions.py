"""Does the change sit in the shallow, middle or deep blocks?"""

from collections.abc import Iterator

import numpy as np

from bbp.core.estimates import Estimate
from bbp.core.profiles import ProfileSeries
from bbp.stats.options import Options
from bbp.stats.ordering import UNCHANGED, share_held
from bbp.stats.resampling import row

REGIONS = ("shallow", "middle", "deep")


def regions(series: ProfileSeries, _options: Options) -> Iterator[Estimate]:
    count = len(series.blocks)
    region = np.searchsorted([-(-count // 3), -(-2 * count // 3)], np.arange(count), side="right")
    for suffix, first in (("", 0), ("_without_first", 1)):
        why = series.why_undefined("no block after the first changed" if first else UNCHANGED)
        for index, name in enumerate(REGIONS):
            yield row(f"{name}_share{suffix}", share_held(region[first:] == index, series.delta[first:]), why)
