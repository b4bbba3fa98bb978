"""Fitted repairs on disk, where they take no memory and outlast an interruption."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import safetensors
import safetensors.torch

from bbp.core.files import write_atomically
from bbp.prune.folds import Fold, Repair
from bbp.prune.terms import Gap, RepairFit


class SavedRepairs:
    """A folder with a file for each gap."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, gap: Gap) -> Path:
        return self._folder / f"{gap.first}-{gap.last}.safetensors"

    def __contains__(self, gap: Gap) -> bool:
        try:
            self.fit(gap)
        except (OSError, safetensors.SafetensorError):  # a damaged one is fitted again
            return False
        return True

    def save(self, gap: Gap, repair: Repair | None, fit: RepairFit) -> None:
        about = {"fit": json.dumps(asdict(fit)), "fold": json.dumps(asdict(repair.fold) if repair else None)}
        tensors = {"map": repair.map.contiguous()} if repair else {}
        write_atomically(self._path(gap), safetensors.torch.save(tensors, about))

    def fit(self, gap: Gap) -> RepairFit:
        with safetensors.safe_open(self._path(gap), "pt") as file:
            return RepairFit(**json.loads(file.metadata()["fit"]))

    def repair(self, gap: Gap) -> Repair | None:
        """None where it was left out."""
        with safetensors.safe_open(self._path(gap), "pt") as file:
            if fold := json.loads(file.metadata()["fold"]):
                fold["weights"] = tuple(map(tuple, fold["weights"]))
                return Repair(Fold(**fold), file.get_tensor("map"))
        return None

    def delete(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
