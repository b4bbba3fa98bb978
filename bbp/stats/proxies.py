"""How well do the cheap proxies of the intact pass rank the measured response?"""

from collections.abc import Iterator, Mapping

from bbp.core.estimates import Estimate
from bbp.core.profiles import ProfileSeries, Unsupported
from bbp.stats.options import Options
from bbp.stats.ordering import spearman, why_unranked
from bbp.stats.resampling import row


def proxies(measured: tuple[ProfileSeries, Mapping[str, ProfileSeries]], _options: Options) -> Iterator[Estimate]:
    """The response, and each proxy by name."""
    response, by_name = measured
    usable = {name: proxy for name, proxy in by_name.items() if proxy.checkpoints == response.checkpoints}
    if not usable:
        raise Unsupported("no proxies are stored")
    for name, proxy in usable.items():
        rho = spearman(response.profiles, proxy.profiles)
        yield row("proxy_rho", rho.mean(), why_unranked(response, range(len(rho))), part=name)
        for index, checkpoint in enumerate(response.checkpoints):
            yield row(
                "checkpoint_proxy_rho",
                rho[index],
                why_unranked(response, [index]),
                part=name,
                checkpoint=checkpoint.name,
            )
