"""A task's items from lm-evaluation-harness, with the prompts that it writes."""

import re
from collections.abc import Iterator
from contextlib import redirect_stderr
from functools import cache
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError, first_line
from bbp.core.groups import grouped
from bbp.core.sources import DataSource
from bbp.inputs.data.items import ItemTexts, sample_of
from bbp.inputs.data.records import Row

FEWSHOT_SEED = 1234  # the harness's own default


@cache
def _manager(*, with_own_tasks: bool) -> Any:
    """Make the harness's index of tasks, once. That of its own tasks takes many seconds."""
    from lm_eval.tasks import TaskManager

    return TaskManager(include_defaults=with_own_tasks)


def _own_files(before: str, name: str) -> list[Path]:
    """List the harness's task files with a line that ends in `name`, after the pattern `before`.

    This takes a twentieth of the time that its index does, and imports nothing.
    """
    line = re.compile(rf"^{before}{re.escape(name)}[\"'\s]*(#.*)?$", re.MULTILINE)
    folders = getattr(find_spec("lm_eval"), "submodule_search_locations", [])
    paths = (
        x for folder in folders for x in Path(folder, "tasks").rglob("*") if x.suffix not in (".py", ".pyc", ".md")
    )
    return [x for x in paths if x.is_file() and name in (text := x.read_text("utf-8", "ignore")) and line.search(text)]


def has_task(name: str) -> bool:
    """Say whether the harness is installed, and has a task, a group or a tag of this name."""
    return bool(_own_files(r"\W*(?:(?:task|group|tag)\W+)?", name)) and name in _manager(with_own_tasks=True).all_tasks


def _load(address: str) -> dict[str, Any]:
    """Load tasks by a name or a YAML file's full path. Only a group or a tag needs the index."""
    files = [Path(address)] if Path(address).is_absolute() else _own_files(r"\"?task\"?: *[\"']?", address)
    if len(files) == 1:
        return dict(_manager(with_own_tasks=False).load(str(files[0]))["tasks"])
    return dict(_manager(with_own_tasks=True).load(address)["tasks"])


def read_harness_task(source: DataSource, count: int, seed: int) -> ItemTexts:
    """Draw `count` items of a task, or of all the tasks of a group. Their values are those of `tasks.read_task`."""
    name = source.address
    if not find_spec("lm_eval"):
        raise BbpError(
            f"{name} is no file of items. For the tasks of lm-evaluation-harness, run pip install 'lm-eval>=0.4.13'."
        )
    try:
        with redirect_stderr(StringIO()):  # its progress bars
            tasks = _load(name)
            rows, total = sample_of((row for task in tasks.values() for row in _items(task)), count, seed, name)
    except BbpError:
        raise
    except Exception as error:  # its tasks and their data sets raise every kind
        raise BbpError(f"lm-evaluation-harness cannot load {name} ({first_line(error)[:300]}).") from error
    if len({"gold" in row.values for row in rows}) > 1:
        raise BbpError(f"{name} mixes tasks that have choices with tasks that have a target. Name them one by one.")
    return ItemTexts(name, "task", rows, f"{len(rows):,} of the {total:,} items that lm-evaluation-harness makes")


def _items(task: Any) -> Iterator[Row]:
    name = task.config.task
    kind = task.OUTPUT_TYPE
    if kind not in ("multiple_choice", "loglikelihood"):
        cure = "Give its text with --text" if kind == "loglikelihood_rolling" else "bbp scores given continuations only"
        raise BbpError(f"{name} is a {'generative' if kind == 'generate_until' else kind} task. {cure}.")
    task.set_fewshot_seed(FEWSHOT_SEED)
    task.build_all_requests()
    for number, requests in grouped((x.doc_id, x) for x in task.instances).items():
        row = Row(f"{name}, document {number}", number, {})
        document = requests[0].doc
        choices = task.doc_to_choice(document) if kind == "multiple_choice" else [""]
        row.values["pairs"] = [list(x.args) for x in requests[: len(choices)]]  # any others are for mutual information
        if kind == "multiple_choice":
            # Tasks name their answers in many ways, so the task itself is asked which choices it would count as right.
            marks = [
                task.process_results(document, [(-1e6 * (i != chosen), False) for i in range(len(requests))])
                for chosen in range(len(choices))
            ]
            if not (gold := [i for i, mark in enumerate(marks) if mark.get("acc", mark.get("acc_norm")) == 1]):
                raise row.fault("the task counts none of its choices as accurate, so bbp has no gold answer")
            row.values.update(gold=gold, characters=[max(1, len(choice)) for choice in choices])
        yield row
