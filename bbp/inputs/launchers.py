"""A share of the checkpoints, for one of several processes that a launcher has started."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from bbp.core.errors import BbpError

log = logging.getLogger(__name__)

T = TypeVar("T")

_PART_OF_AN_ARRAY = (
    "Submit the whole array again (finished tasks load no weights), or give each task its --shard I/N as in the"
    " first submission."
)


@dataclass(frozen=True)
class Shard:
    """One of `count` processes that divide the checkpoints among them."""

    index: int = 0
    count: int = 1
    gpu: int | None = None  # this process's, among those that it sees
    array: range | None = field(default=None, compare=False)  # the task ids, if a Slurm array set the count

    def share(self, checkpoints: Sequence[T], run_number: int) -> list[T]:
        """Pick this shard's checkpoints, which are dealt in turn.

        The first turn depends on no other run, since that may fail in one shard only.
        """
        turns = enumerate(checkpoints, run_number * len(checkpoints))
        return [checkpoint for turn, checkpoint in turns if turn % self.count == self.index]

    def database(self, path: Path) -> Path:
        self._require_whole_array(path)
        return path.with_name(f"{path.stem}.shard-{self.index}-of-{self.count}{path.suffix}")

    def _require_whole_array(self, path: Path) -> None:
        """Refuse a resubmitted part of an array.

        Slurm tells it nothing of the whole, but the whole left its databases.
        """
        if self.array is None or not path.parent.is_dir():
            return
        pattern = re.compile(rf"{re.escape(path.stem)}\.shard-[0-9]+-of-([0-9]+){re.escape(path.suffix)}")
        counts = {int(match[1]) for file in path.parent.iterdir() if (match := pattern.fullmatch(file.name))}
        if max(counts, default=0) <= self.count:
            return
        problem = (
            f"--shard auto: this array makes shard {self.index} of {self.count}, but beside {path} lie the databases"
            f" of {max(counts)} shards, whose work it would not resume."
        )
        if len(self.array) == 1 or self.array[0] > 1:
            raise BbpError(f"{problem} {_PART_OF_AN_ARRAY} For new work, use another --db.")
        log.warning(f"{problem} If you meant to resume them: {_PART_OF_AN_ARRAY}")


def parse_shard(text: str) -> Shard:
    if text == "auto":
        return _from_launcher()
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise BbpError(f"--shard {text} is not I/N with I from 0 to N-1, or auto.")
    return Shard(int(match[1]), int(match[2]))


def _from_launcher() -> Shard:
    """Work out the shard from the launchers' environment.

    They nest: an array's task may call srun, and each of srun's processes may be a torchrun.
    """
    array = _array_tasks()
    step = _srun_share()
    torchrun = _torchrun_share()
    if array is None and step is None and torchrun is None:
        raise BbpError("--shard auto found neither torchrun's nor Slurm's environment. Give --shard I/N.")
    if torchrun and _number("GROUP_WORLD_SIZE", 0) != 1:
        step = None  # torchrun's ranks already span srun's processes
    task = Shard(array.index(_number("SLURM_ARRAY_TASK_ID", 0)), len(array)) if array else None
    index = 0
    count = 1
    gpu = None
    for level in filter(None, (task, step, torchrun)):
        if level.index >= level.count:
            raise BbpError(
                f"--shard auto: the launcher calls this process {level.index} of {level.count}. Give --shard I/N."
            )
        index = index * level.count + level.index
        count = count * level.count
        gpu = level.gpu
    return Shard(index, count, gpu, array)


def _array_tasks() -> range | None:
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        return None
    task = _number("SLURM_ARRAY_TASK_ID", 0)
    count = _number("SLURM_ARRAY_TASK_COUNT", 1)
    first = _number("SLURM_ARRAY_TASK_MIN", 0)
    step = _number("SLURM_ARRAY_TASK_STEP", 1) or 1
    tasks = range(first, first + step * count, step)
    if task not in tasks or _number("SLURM_ARRAY_TASK_MAX", tasks[-1]) != tasks[-1]:
        raise BbpError("--shard auto needs an array without gaps, such as --array=0-7. Give --shard I/N.")
    if count == 1 and task > 0:
        raise BbpError(
            f"--shard auto cannot tell from --array={task} alone how many shards there are. {_PART_OF_AN_ARRAY}"
        )
    return tasks


def _srun_share() -> Shard | None:
    """Give this process's share of srun's, if srun started it.

    A batch script has SLURM_PROCID=0 and SLURM_NTASKS too, but it is one process, and only srun names a step.
    """
    rank = _number("SLURM_PROCID", 0)
    if rank == 0 and not {"SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"} & os.environ.keys():
        return None
    count = _number("SLURM_STEP_NUM_TASKS", _number("SLURM_NTASKS", 1))
    if count == 1 and rank == 0:
        return None
    return Shard(rank, count, _number("SLURM_LOCALID", 0))


def _torchrun_share() -> Shard | None:
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return None
    return Shard(_number("RANK", 0), _number("WORLD_SIZE", 1), _number("LOCAL_RANK", 0))


def _number(name: str, default: int) -> int:
    if not os.environ.get(name, "0").isdecimal():
        raise BbpError(f"--shard auto: {name} is not a number. Give --shard I/N.")
    return int(os.environ.get(name, default))
