"""Measuring saved checkpoints from Python."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.core.settings import Evaluation, Resources
from bbp.core.sizes import parse_size
from bbp.inputs.launchers import Shard
from bbp.jobs.evaluate import run_evaluations

__all__ = ["evaluate"]


def evaluate(
    sources: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    db: str | os.PathLike[str] = "bbp.db",
    texts: Mapping[str, str | os.PathLike[str]] | None = None,
    trajectory: str | None = None,
    run: str | int = "0",
    tokenizer: str | None = None,
    dtype: str = "float32",
    device: str = "auto",
    windows_per_seed: int = 6,
    length: int = 256,
    per_token: bool = False,
    max_memory: str | int | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Measure whatever `db` lacks, as `bbp eval` does. `texts` maps each domain to its text.

    Raises `BbpError` for bad input, and after the others are measured if a checkpoint failed.
    """
    if texts is not None and not isinstance(texts, Mapping):
        raise BbpError("texts maps each domain to its text, as in {'val': 'val.jsonl'}.")
    evaluation = Evaluation(
        (os.fspath(sources),) if isinstance(sources, str | os.PathLike) else tuple(os.fspath(x) for x in sources),
        tuple(f"{domain}={os.fspath(text)}" for domain, text in (texts or {}).items()),
        trajectory=trajectory,
        run=str(run),
        tokenizer=tokenizer,
        dtype=dtype,
        windows_per_seed=windows_per_seed,
        length=length,
        per_token=per_token,
        explicit=frozenset({"texts", "dtype", "windows_per_seed", "length"}),
    )
    budget = None if max_memory is None else parse_size(max_memory)
    resources = Resources(device, budget, trust_remote_code=trust_remote_code)
    run_evaluations(Path(db), [evaluation], resources, Shard()).require_success()
