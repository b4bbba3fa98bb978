"""From what the user typed to a list of checkpoints."""

import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.files import cache_folder, write_atomically
from bbp.core.settings import Evaluation
from bbp.core.steps import DEEPEST_MODEL, step_in_name
from bbp.inputs.checkpoints import hub
from bbp.inputs.checkpoints.addresses import Companions, address_of, are_same, is_local
from bbp.inputs.checkpoints.contents import groups_on_disk
from bbp.inputs.checkpoints.formats import distributed, lora, weight_files
from bbp.inputs.checkpoints.formats.files import Folder, read_json, tensors_in
from bbp.inputs.checkpoints.order import Source, named_source

log = logging.getLogger(__name__)

FINAL = "final"  # the name of the model at the top of a training folder
DEMO_STEPS = (40, 100, 200, 300, 400)
_LIST = "List the models to measure."
_COMMON_FILE_NAMES = ("model", "pytorch_model", "mp_rank_00_model_states")  # the last is DeepSpeed's


def demo_seed(argument: str) -> int | None:
    """Read the seed N of `demo:N`, which stands for the demo model's checkpoints. Anything else gives None."""
    match = re.fullmatch(r"demo:([0-9]{1,9})", argument)
    if match and Path(argument).exists():
        raise BbpError(f"{argument} could be bbp's demo model, or your folder. Write ./{argument}, or rename it.")
    return int(match[1]) if match else None


def demo_folder(seed: int) -> Path:
    return (cache_folder() / "demo" / f"seed-{seed}").absolute()


def find_checkpoints(
    arguments: Sequence[str], *, with_branches: bool = False, evaluation: Evaluation | None = None
) -> list[Source]:
    """List the checkpoints that the arguments name. With `with_branches`, a hub id stands for its branches and tags."""
    given = Companions.given(evaluation)
    wants_final = evaluation is not None and evaluation.match == FINAL  # even if it equals another
    listed = [(argument, _expand(argument)) for argument in arguments]
    bases = _bases((source for _, sources in listed for source in sources), given)
    checkpoints = []
    for argument, expanded in listed:
        sources = [_as_base(x) if any(are_same(x.address, base) for base in bases) else x for x in expanded]
        if with_branches and "@" not in argument and not is_local(sources[0].address) and sources[0].role is None:
            sources = _revisions(argument)
        checkpoints += sources if wants_final else without_repeated_final(sources)
    checkpoints = sorted(dict.fromkeys(checkpoints), key=lambda source: source.role != "base")
    names = Counter(source.name for source in checkpoints)
    return [_named_by_step(x) if names[x.name] > 1 else x for x in checkpoints]


def _named_by_step(source: Source) -> Source:
    """Name a model after the step that it lies below, as step_10/actor must be beside step_20/actor."""
    above = next(filter(_is_a_step, Path(source.address).parents[:DEEPEST_MODEL]), None)
    return named_source(above.name, source.address) if above and source.step is None else source


def _is_a_step(folder: Path) -> bool:
    """Say whether a model below this folder is that of a step. A bare number may be a job's, and so does not count."""
    return step_in_name(folder.name) is not None and not folder.name.isdecimal()


def one_checkpoint(evaluation: Evaluation) -> tuple[Source, Evaluation]:
    """Find a Trainer folder's final model, or else the only checkpoint, and give the evaluation of that alone."""
    sources = find_checkpoints(evaluation.sources, evaluation=replace(evaluation, match=FINAL))
    if sources[-1].role == "final":
        return sources[-1], replace(evaluation, match=FINAL)
    if len(sources) > 1:
        raise BbpError(
            f"{evaluation.sources[0]} holds {len(sources)} checkpoints, and no final model at its top."
            f" Name the one to use, such as {sources[-1].address}."
        )
    return sources[0], evaluation


def _expand(argument: str) -> list[Source]:
    if (seed := demo_seed(argument)) is not None:
        return [named_source(name, str(demo_folder(seed) / name)) for name in (f"step{x}" for x in DEMO_STEPS)]
    if not is_local(address := address_of(argument)):
        repository, _, revision = address.partition("@")
        return [named_source(repository.split("/")[-1] if revision == "main" else revision, address)]
    path = Path(address)
    if path.is_file() and path.stem not in _COMMON_FILE_NAMES:
        return [source_at(path)]
    sources = checkpoints_in(path) if path.is_dir() else [named_source(path.parent.name, address)]
    if len(sources) == 1 and sources[0].step is None and (above := _step_folder_of(Path(sources[0].address))):
        return [named_source(above.name, sources[0].address)]
    return sources


def _step_folder_of(model: Path) -> Path | None:
    """Find the folder of the step that a model lies below, if it is that step's only one."""
    folder = model.parent if model.is_file() else model
    above = next(filter(_is_a_step, folder.parents[:DEEPEST_MODEL]), None)
    return above if above and {x.name for x in _models_below(above)} == {folder.name} else None


def _models_below(folder: Path, depth: int = DEEPEST_MODEL) -> list[Path]:
    """List the folders below this one that hold a model's weights, as verl's actor/huggingface does."""
    models = []
    for child in _children(folder) if depth else ():
        stems = {Path(name).stem for name in weight_files.whole_models(_names(child))}
        is_model = _has_saved_model(child) or distributed.is_in(_names(child)) or stems & set(_COMMON_FILE_NAMES)
        models += [child] if is_model else _models_below(child, depth - 1)
    return models


def _model_of_step(folder: Path) -> Path:
    """Find a step's model: its folder's own, or else the one below, beside which a small data.pt does not count."""
    if not _is_a_step(folder) or _has_saved_model(folder) or _is_distributed(folder):
        return folder
    with suppress(OSError):
        loose = [(folder / name).stat().st_size for name in weight_files.whole_models(_names(folder))]
        models = [x for x in _models_below(folder) if sum(y.stat().st_size for y in x.iterdir()) > 10 * sum(loose)]
        if len(models) > 1:
            raise BbpError(f"{models[0]} and {models[1]} both hold a model. {_LIST}")
        return models[0] if models else folder
    return folder


def _revisions(repository: str) -> list[Source]:
    revisions = [named_source(name, f"{repository}@{name}") for name in hub.revisions(repository)]
    if stepped := [source for source in revisions if source.step is not None]:
        return sorted(stepped, key=lambda source: (source.order, source.name))
    raise BbpError(
        f"{repository} has no branch or tag with a step in its name. Name the revisions: {repository}@REVISION ..."
    )


def _bases(sources: Iterable[Source], given: Companions) -> set[str]:
    """Find the addresses of the models that these checkpoints apply to, as far as that shows without the hub."""
    if given.base:
        return {given.base}
    bases = set()
    for source in sources:
        if is_local(source.address) and Path(source.address, lora.CONFIG).exists():
            with suppress(BbpError, OSError):  # measuring it will say what is wrong
                folder = Folder.on_disk(Path(source.address))
                if not weight_files.has_pretrained(folder.names):
                    bases.add(given.base_named_by(lora.read_config(folder), source.address))
    return bases


def _as_base(source: Source) -> Source:
    """Make a source the run's base model, at step 0 even if its name has a step of its own training."""
    if is_local(source.address) and Path(source.address, lora.CONFIG).exists():
        return source  # it is measured with that adapter
    return Source("base" if source.role or source.step is not None else source.name, source.address, 0, 0, "base")


def default_trajectory(argument: str) -> str:
    if demo_seed(argument) is not None:
        return "demo"
    address = address_of(argument)
    if not is_local(address):
        return address.partition("@")[0].split("/")[-1]
    path = Path(address)
    if path.is_file() and path.stem in _COMMON_FILE_NAMES:
        path = path.parent
    if not members_of(path) and step_in_name(path.name) is None and (above := _step_folder_of(path)):
        path = above
    if path.is_file():
        return (path.stem if source_at(path).step is None else path.parent.name) or "model"
    is_one_step = step_in_name(path.name) is not None and all(x.step is None for x in members_of(path))
    return (path.parent.name if is_one_step else path.name) or "model"


def checkpoints_in(folder: Path) -> list[Source]:
    """List a folder's checkpoints in training order, as far as their names tell it. It may be one itself."""
    members = members_of(folder)
    if any(source.step is not None for source in members):
        if left_out := [source.name for source in members if source.step is None]:
            log.info(f"Leaving out of {folder}, for want of a step in the name: {', '.join(left_out)}.")
        # A folder that holds no model yet is half-written, and is reported as failed.
        candidates = [*members, *map(source_at, _children(folder) if any(map(_is_a_folder, members)) else ())]
        stepped = sorted((x for x in dict.fromkeys(candidates) if x.step is not None), key=lambda source: source.order)
        below = {Path(x.address).relative_to(folder).parts[1:]: x.address for x in members if x.step is not None}
        if len(below) > 1:
            one, other, *_ = below.values()
            raise BbpError(f"{one} and {other} lie in different places, and so may be different models. {_LIST}")
        return [*stepped, _final(folder, stepped[-1])] if _has_saved_model(folder) else stepped
    names = _names(folder)
    if not members or _has_saved_model(folder) or distributed.is_in(names) or _is_one_model(folder, members):
        return [source_at(folder)]
    if len(members) > 1:
        raise BbpError(
            f"The checkpoints in {folder} have no steps in their names. List them in training order, and add"
            " --order given."
        )
    return members


def members_of(folder: Path) -> list[Source]:
    """List the folders and files in a folder that look like checkpoints."""
    names = _names(folder)
    if distributed.is_in(names):
        return []
    children = [
        x for x in _children(folder) if x.name not in distributed.SUBFOLDERS or not distributed.is_in(_names(x))
    ]
    if _has_saved_model(folder):  # any .pt files are the trainer's own state
        return [source_at(x) for x in children if _holds_a_model(x)]
    if "zero_to_fp32.py" in names:  # the same, but for the whole model that stages 1 and 2 save
        return [source_at(x) for x in children if _holds_a_model(x) or "mp_rank_00_model_states.pt" in _names(x)]
    paths = [x for x in children if _holds_a_model(x) or weight_files.whole_models(_names(x))]
    paths += [folder / name for name in weight_files.whole_models(names) if (folder / name).is_file()]
    return [source_at(path) for path in paths]


def source_at(path: Path) -> Source:
    if not path.is_file():
        return named_source(path.name, str(_model_of_step(path)))
    source = named_source(path.stem, str(path))
    if source.step is None and (whole := named_source(path.name, str(path))).step is not None:
        return whole  # such as model_000500.pt
    return source


def _is_a_folder(source: Source) -> bool:
    return Path(source.address).is_dir()


def _is_one_model(folder: Path, members: list[Source]) -> bool:
    """Say whether the folder is itself one checkpoint, as with step-10/model.pt."""
    files = [source.name for source in members if not _is_a_folder(source)]
    return len(files) == 1 or "model" in files or (not files and (folder / "config.json").exists())


def _names(folder: Path) -> list[str]:
    try:
        return sorted(x.name for x in folder.iterdir())
    except OSError:  # a trainer has just rotated it away, say
        return []


def _children(folder: Path) -> list[Path]:
    """List the subfolders, but not a tmp-checkpoint-N that the Trainer has yet to rename."""
    visible = (folder / name for name in _names(folder) if not name.startswith((".", "tmp-")))
    return [x for x in visible if x.is_dir() and os.access(x, os.X_OK)]


def _has_saved_model(folder: Path) -> bool:
    names = _names(folder)
    if weight_files.has_pretrained(names) or lora.is_in(names):
        return True
    with suppress(OSError, CheckpointError):
        return read_json(folder / "config.json").get(weight_files.NAMING_KEY) in names
    return False


def _is_distributed(folder: Path) -> bool:
    return any(distributed.is_in(_names(folder / name)) for name in ("", *distributed.SUBFOLDERS))


def _holds_a_model(folder: Path) -> bool:
    holds_its_own = _has_saved_model(folder) or _is_distributed(folder) or (folder / "config.json").exists()
    return holds_its_own or (_is_a_step(folder) and bool(_models_below(folder)))


def _final(folder: Path, last: Source) -> Source:
    """Make the source of the model at a folder's top. Its step is where the trainer stopped, or else meant to."""
    for path, key in ((folder, "global_step"), (Path(last.address), "max_steps")):
        with suppress(OSError, CheckpointError):
            if isinstance(step := read_json(path / "trainer_state.json").get(key), int) and step > 0:
                return Source(FINAL, str(folder), step=step, role="final")
    return Source(FINAL, str(folder), role="final")


def without_repeated_final(sources: list[Source]) -> list[Source]:
    """Leave out a final model that is a copy of the last checkpoint, or with load_best_model_at_end of another."""
    *earlier, last = sources
    if last.role == "final":
        for source in reversed(earlier):
            if _have_same_weights(Path(last.address), Path(source.address)):
                log.info(f"The model at the top of {last.address} equals {source.name}, and is not measured again.")
                return earlier
    return sources


def _have_same_weights(one: Path, other: Path) -> bool:
    """Compare two checkpoints' weights. Only equal ones must be read to the end, so that answer is remembered."""
    try:
        both = groups_on_disk(one), groups_on_disk(other)
        signatures = repr([group.signatures for groups in both for group in groups])
        memo = cache_folder() / "equal" / hashlib.sha256(signatures.encode(errors="replace")).hexdigest()[:32]
        if memo.exists():
            return True
        first, second = map(tensors_in, both)
        smallest_first = sorted(first, key=lambda name: first[name].size)
        if first.keys() != second.keys() or not all(first[name].equals(second[name]) for name in smallest_first):
            return False
    except (CheckpointError, OSError):  # measuring it will say what is wrong
        return False
    with suppress(BbpError):
        write_atomically(memo, b"")
    return True
