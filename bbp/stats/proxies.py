"""How well do the cheap proxies of the intact pass rank the measured response?"""

from collections.abc import Iterator, Mapping

from bbp.core.estimates import Estimate
from bbp.core.profiles import ProfileSeries, Unsupported
from bbp.stats.options import Options
from bbp.stats.ordering import CONSTANT, spearman
from bbp.stats.resampling import row


def proxies(fields: tuple[ProfileSeries, Mapping[str, ProfileSeries]], _options: Options) -> Iterator[Estimate]:
    """The response, and each proxy by name."""
    response, by_name = fields
    usable = {name: proxy for name, proxy in by_name.items() if proxy.checkpoints == response.checkpoints}
    if not usable:
        raise Unsupported("no proxies are stored")
    for name, proxy in usable.items():
        rho = spearman(response.profiles, proxy.profiles)
        yield row("proxy_rho", rho.mean(), CONSTANT, part=name)
        for checkpoint, value in zip(response.checkpoints, rho, strict=True):
            yield row("checkpoint_proxy_rho", value, CONSTANT, part=name, checkpoint=checkpoint.name)
