"""From what the user typed to a list of checkpoints."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bbp.core.cache import cache_folder
from bbp.core.errors import BbpError
from bbp.core.settings import Evaluation
from bbp.core.steps import step_in_name
from bbp.inputs.checkpoints import hub
from bbp.inputs.checkpoints.addresses import address_of, are_same, is_folder
from bbp.inputs.checkpoints.companions import Companions
from bbp.inputs.checkpoints.completeness import is_complete
from bbp.inputs.checkpoints.folders import FINAL, checkpoints_in, members_of, source_at, without_repeated_final
from bbp.inputs.checkpoints.formats import lora, pretrained
from bbp.inputs.checkpoints.formats.parts import Folder
from bbp.inputs.checkpoints.order import Source, named_source

__all__ = [
    "DEMO_STEPS",
    "address_of",
    "default_trajectory",
    "demo_folder",
    "demo_seed",
    "find_checkpoints",
    "is_complete",
    "is_folder",
    "one_checkpoint",
]

DEMO_STEPS = (40, 100, 200, 300, 400)
_COMMON_FILE_NAMES = ("model", "pytorch_model")


def demo_seed(argument: str) -> int | None:
    """`demo:N` stands for the demo model's checkpoints, trained with seed N."""
    found = re.fullmatch(r"demo:([0-9]{1,9})", argument)
    return int(found[1]) if found else None


def demo_folder(seed: int) -> Path:
    return (cache_folder() / "demo" / f"seed-{seed}").absolute()


def find_checkpoints(
    arguments: Sequence[str], *, with_branches: bool = False, evaluation: Evaluation | None = None
) -> list[Source]:
    """In the order listed. `with_branches` makes a bare hub id stand for its branches and tags."""
    given = Companions.given(evaluation.base, evaluation.config) if evaluation else Companions()
    wants_final = evaluation is not None and evaluation.match == FINAL  # even if it equals another
    listed = [(argument, _expand(argument)) for argument in arguments]
    bases = _bases((source for _, own in listed for source in own), given)
    found = []
    for argument, expanded in listed:
        own = [_as_base(x) if any(are_same(x.address, base) for base in bases) else x for x in expanded]
        if with_branches and "@" not in argument and not is_folder(own[0].address) and own[0].role is None:
            own = _revisions(argument)
        found += own if wants_final else without_repeated_final(own)
    return sorted(dict.fromkeys(found), key=lambda source: source.role != "base")


def one_checkpoint(evaluation: Evaluation) -> tuple[Source, Evaluation]:
    """The final model of a Trainer folder, or else the only checkpoint; and the evaluation of that alone."""
    found = find_checkpoints(evaluation.sources, evaluation=replace(evaluation, match=FINAL))
    if found[-1].role == "final":
        return found[-1], replace(evaluation, match=FINAL)
    if len(found) > 1:
        raise BbpError(
            f"{evaluation.sources[0]} holds {len(found)} checkpoints, and no final model at its top."
            f" Name the one to use, such as {found[-1].address}."
        )
    return found[0], evaluation


def _expand(argument: str) -> list[Source]:
    if (seed := demo_seed(argument)) is not None:
        return [named_source(name, str(demo_folder(seed) / name)) for name in (f"step{x}" for x in DEMO_STEPS)]
    if not is_folder(address := address_of(argument)):
        repository, _, revision = address.partition("@")
        return [named_source(repository.split("/")[-1] if revision == "main" else revision, address)]
    path = Path(address)
    if path.is_dir():
        return checkpoints_in(path)
    return [named_source(path.parent.name, address) if path.stem in _COMMON_FILE_NAMES else source_at(path)]


def _revisions(repository: str) -> list[Source]:
    revisions = [named_source(name, f"{repository}@{name}") for name in hub.revisions(repository)]
    if found := [source for source in revisions if source.step is not None]:
        return sorted(found, key=lambda source: (source.order, source.name))
    raise BbpError(
        f"{repository} has no branch or tag with a step in its name. Name the revisions: {repository}@REVISION ..."
    )


def _bases(sources: Iterable[Source], given: Companions) -> set[str]:
    """The addresses of the models that these checkpoints apply to, as far as that shows without the hub."""
    if given.base:
        return {given.base}
    bases = set()
    for source in sources:
        if is_folder(source.address) and Path(source.address, lora.CONFIG).exists():
            with suppress(BbpError, OSError):  # measuring it will say what is wrong
                folder = Folder.on_disk(Path(source.address))
                if not pretrained.is_in(folder.names):
                    bases.add(given.base_named_by(lora.read_config(folder), source.address))
    return bases


def _as_base(source: Source) -> Source:
    """Step 0, even if its name has a step of its own training."""
    if is_folder(source.address) and Path(source.address, lora.CONFIG).exists():
        return source  # it is measured with that adapter
    return Source("base" if source.role or source.step is not None else source.name, source.address, 0, 0, "base")


def default_trajectory(argument: str) -> str:
    if demo_seed(argument) is not None:
        return "demo"
    address = address_of(argument)
    if not is_folder(address):
        return address.partition("@")[0].split("/")[-1]
    path = Path(address)
    if path.is_file() and path.stem in _COMMON_FILE_NAMES:
        path = path.parent
    if path.is_file():
        return (path.stem if source_at(path).step is None else path.parent.name) or "model"
    is_one_step = step_in_name(path.name) is not None and all(x.step is None for x in members_of(path))
    return (path.parent.name if is_one_step else path.name) or "model"
