"""A share of the checkpoints, for one of several processes that a launcher has started."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from bbp.core.errors import BbpError

Item = TypeVar("Item")


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1
    gpu: int | None = None  # this process's, among those that it sees

    def share(self, checkpoints: Sequence[Item], run_number: int) -> list[Item]:
        """Dealt in turn. The first turn depends on no other run, which may fail in one shard only."""
        turns = enumerate(checkpoints, run_number * len(checkpoints))
        return [checkpoint for turn, checkpoint in turns if turn % self.count == self.index]

    def database(self, path: Path) -> Path:
        return path.with_name(f"{path.stem}.shard-{self.index}-of-{self.count}{path.suffix}")


def parse_shard(text: str) -> Shard:
    if text == "auto":
        return _from_launcher()
    found = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not found or int(found[1]) >= int(found[2]):
        raise BbpError(f"--shard {text} is not I/N with I from 0 to N-1, or auto.")
    return Shard(int(found[1]), int(found[2]))


def _from_launcher() -> Shard:
    """torchrun inside a Slurm array divides each task's share again."""

    def number(name: str, default: int) -> int:
        if not os.environ.get(name, "0").isdecimal():
            raise BbpError(f"--shard auto: {name} is not a number. Give --shard I/N.")
        return int(os.environ.get(name, default))

    has_rank, has_task = {"RANK", "WORLD_SIZE"} <= os.environ.keys(), "SLURM_ARRAY_TASK_ID" in os.environ
    if not has_rank and not has_task:
        raise BbpError("--shard auto found neither torchrun's nor a Slurm array's environment. Give --shard I/N.")
    first, step = number("SLURM_ARRAY_TASK_MIN", 0), number("SLURM_ARRAY_TASK_STEP", 1) or 1
    task, tasks = (number("SLURM_ARRAY_TASK_ID", 0) - first) // step, number("SLURM_ARRAY_TASK_COUNT", 1)
    last = number("SLURM_ARRAY_TASK_MAX", first + step * (tasks - 1))
    rank, ranks = (number("RANK", 0), number("WORLD_SIZE", 1)) if has_rank else (0, 1)
    if last != first + step * (tasks - 1) or not 0 <= task < tasks or rank >= ranks:
        raise BbpError("--shard auto needs an array without gaps, such as --array=0-7. Give --shard I/N.")
    return Shard(task * ranks + rank, tasks * ranks, number("LOCAL_RANK", 0) if has_rank else None)
