"""A task's items from lm-evaluation-harness, with the prompts that it writes."""

from collections.abc import Iterator
from contextlib import redirect_stderr
from importlib import import_module
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError, first_line
from bbp.core.groups import grouped
from bbp.inputs.data.items import ItemTexts, Row, sample_of

FEWSHOT_SEED = 1234  # the harness's own default


def has_task(name: str) -> bool:
    """Say whether the harness is installed, and has a task or a group of this name."""
    return bool(find_spec("lm_eval")) and name in import_module("lm_eval.tasks").TaskManager().all_tasks


def read_harness_task(source: str, count: int, seed: int) -> ItemTexts:
    """Draw `count` items of a task, or of all the tasks of a group. Their values are those of `tasks.read_task`."""
    try:
        from lm_eval.tasks import TaskManager
    except ImportError:
        raise BbpError(
            f"{source} is no file of items. For the tasks of lm-evaluation-harness, run pip install 'lm-eval>=0.4.13'."
        ) from None
    try:
        with redirect_stderr(StringIO()):  # its progress bars
            tasks = TaskManager(include_defaults=not Path(source).is_file()).load(source)["tasks"]
            rows, total = sample_of((row for task in tasks.values() for row in _items(task)), count, seed, source)
    except BbpError:
        raise
    except Exception as error:  # its tasks and their data sets raise every kind
        raise BbpError(f"lm-evaluation-harness cannot load {source} ({first_line(error)[:300]}).") from error
    if len({"gold" in row.values for row in rows}) > 1:
        raise BbpError(f"{source} mixes tasks that have choices with tasks that have a target. Name them one by one.")
    return ItemTexts(source, "task", rows, f"{len(rows):,} of the {total:,} items that lm-evaluation-harness makes")


def _items(task: Any) -> Iterator[Row]:
    name, kind = task.config.task, task.OUTPUT_TYPE
    if kind not in ("multiple_choice", "loglikelihood"):
        cure = "Give its text with --text" if kind == "loglikelihood_rolling" else "bbp scores given continuations only"
        raise BbpError(f"{name} is a {'generative' if kind == 'generate_until' else kind} task. {cure}.")
    task.set_fewshot_seed(FEWSHOT_SEED)
    task.build_all_requests()
    for number, requests in grouped((x.doc_id, x) for x in task.instances).items():
        row, document = Row(f"{name}, document {number}", number, {}), requests[0].doc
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
