"""Measuring saved checkpoints from Python."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bbp.core.errors import BbpError
from bbp.core.settings import Resources
from bbp.core.sizes import parse_duration, parse_size
from bbp.measure.request import carry_out, evaluations_of

if TYPE_CHECKING:
    from bbp.measure.dry_run import Forecast

__all__ = ["evaluate"]

PathLike = str | os.PathLike[str]


def evaluate(
    sources: PathLike | Sequence[PathLike] = (),
    *,
    db: PathLike = "bbp.db",
    texts: Mapping[str, PathLike] | None = None,
    study: PathLike | None = None,
    trajectory: str | None = None,
    run: str | int | None = None,
    match: str | None = None,
    exclude: str | Sequence[str] | None = None,
    count: int | None = None,
    order: str | None = None,
    base: PathLike | None = None,
    config: PathLike | None = None,
    tokenizer: PathLike | None = None,
    dtype: str | None = None,
    windows_per_seed: int | None = None,
    length: int | None = None,
    text_seeds: Sequence[int] | None = None,
    text_field: str | Sequence[str] | None = None,
    token_dtype: str | None = None,
    max_text: str | float | None = None,
    per_token: bool | None = None,
    interventions: str | Sequence[str] | None = None,
    ends: bool | None = None,
    device: str = "auto",
    max_memory: str | float | None = None,
    batch_size: int | None = None,
    delete_downloads: bool = False,
    trust_remote_code: bool = False,
    shard: str | None = None,
    watch: bool = False,
    idle: str | float | None = None,
    dry_run: bool = False,
) -> list[dict[str, Any]] | None:
    """Measure whatever `db` lacks, as `bbp eval` does with the options of the same names.

    `texts` maps each domain to its text. A setting left at None is the stored run's, or else the command's default.
    A dry run returns a dict for each run. Raises `BbpError` for bad input, and at the end if a checkpoint failed.
    """
    if hasattr(sources, "named_modules"):
        raise BbpError("evaluate takes saved checkpoints. For a model in memory, use bbp.profile or bbp.Monitor.")
    if texts is not None and not isinstance(texts, Mapping):
        raise BbpError("texts maps each domain to its text, as in {'val': 'val.jsonl'}.")
    settings = {
        "texts": tuple(f"{domain}={os.fspath(text)}" for domain, text in texts.items()) if texts else None,
        "trajectory": trajectory,
        "run": None if run is None else str(run),
        "match": match,
        "exclude": _several(exclude),
        "count": count,
        "order": order,
        "base": _path(base),
        "config": _path(config),
        "tokenizer": _path(tokenizer),
        "dtype": dtype,
        "windows_per_seed": windows_per_seed,
        "length": length,
        "text_seeds": _several(text_seeds),
        "text_field": _several(text_field),
        "token_dtype": token_dtype,
        "max_text": None if max_text is None else parse_size(max_text),
        "per_token": per_token,
        "interventions": _several(interventions),
        "ends": ends,
    }
    given = {name: value for name, value in settings.items() if value is not None}
    evaluations = evaluations_of(tuple(map(os.fspath, _several(sources) or ())), _path(study), given)
    budget = None if max_memory is None else parse_size(max_memory)
    resources = Resources(device, budget, batch_size, trust_remote_code, delete_downloads)
    seconds = None if idle is None else parse_duration(idle)
    forecasts: list[Forecast] = []
    carry_out(
        Path(db),
        evaluations,
        resources,
        shard=shard,
        is_db_named=Path(db) != Path("bbp.db"),
        watch=watch,
        idle=seconds,
        on_forecast=forecasts.extend if dry_run else None,
    )
    return [dict(vars(forecast)) for forecast in forecasts] if dry_run else None


def _several(values: Any) -> tuple[Any, ...] | None:
    if values is None:
        return None
    return (values,) if isinstance(values, str | int | os.PathLike) else tuple(values)


def _path(path: PathLike | None) -> str | None:
    return None if path is None else os.fspath(path)
