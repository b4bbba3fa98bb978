"""A task's items from lm-evaluation-harness, with the prompts that it writes."""

import pickle
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cache
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np

from bbp.core.errors import BbpError, first_line
from bbp.core.groups import grouped
from bbp.core.sources import DataSource
from bbp.inputs.data.items import ItemTexts, sample_of
from bbp.inputs.data.records import Row

# The harness's own default seeds
PYTHON_SEED = 0
OTHER_SEED = 1234
METRICS = ("acc", "acc_norm")
TRIED_ITEMS = 50  # on which bbp tries whether a task's metric is the one that it computes


@cache
def _manager(*, with_own_tasks: bool, folder: Path | None = None) -> Any:
    """Make the harness's index of tasks, once. That of its own tasks takes many seconds."""
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=folder and str(folder), include_defaults=with_own_tasks)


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
    """Load `tasks` and `groups` by a name or a YAML file's full path. Only a group or a tag needs the index."""
    files = [Path(address)] if Path(address).is_absolute() else _own_files(r"\"?task\"?: *[\"']?", address)
    if len(files) == 1 and (
        group := re.search(r"(?m)^group: *[\"']?([\w.-]+)(?=[^\0]*^task: *(\[|$))", files[0].read_text("utf-8"))
    ):
        return dict(_manager(with_own_tasks=True, folder=files[0].parent).load(group[1]))
    if len(files) == 1:
        return dict(_manager(with_own_tasks=False).load(str(files[0])))
    return dict(_manager(with_own_tasks=True).load(address))


def read_harness_task(source: DataSource, count: int, seed: int, shots: int | None, as_chat: bool) -> ItemTexts:
    """Draw `count` items of a task, or of all the tasks of a group. Their values are those of `tasks.read_task`.

    `shots` and `as_chat` are the harness's num_fewshot and apply_chat_template.
    """
    name = source.address
    if not find_spec("lm_eval"):
        raise BbpError(
            f"{name} is no file of items. For the tasks of lm-evaluation-harness, run pip install 'lm-eval>=0.4.13'."
        )
    try:
        with redirect_stderr(StringIO()), _seeded():  # the first hides its progress bars
            loaded = _load(name)
            scores = [x for group in list(loaded["groups"].values())[:1] for x in group.aggregate_metric_list or ()]
            headline = next((x for x in scores if x.metric in METRICS), scores[0] if scores else None)
            tasks = {
                key: _HarnessTask(x, headline and headline.metric, shots, as_chat) for key, x in loaded["tasks"].items()
            }
            if headline and not headline.weight_by_size and len({len(x.documents) for x in tasks.values()}) > 1:
                raise BbpError(
                    f"The score of {name} is a mean over tasks of different sizes, and bbp's is a mean over items."
                    f" Name its tasks one by one, such as {next(iter(tasks))}."
                )
            places = (Row(key, x, {}) for key, task in tasks.items() for x in range(len(task.documents)))
            drawn, total = sample_of(places, count, seed, name)
            numbers = grouped((row.where, row.number) for row in drawn)
            built = {key: tasks[key].items(set(numbers[key])) for key in tasks if key in numbers}
    except BbpError:
        raise
    except Exception as error:  # its tasks and their data sets raise every kind
        raise BbpError(f"lm-evaluation-harness cannot load {name} ({first_line(error)[:300]}).") from error
    rows = [built[row.where][row.number] for row in drawn]
    if len({"gold" in row.values for row in rows}) > 1:
        raise BbpError(f"{name} mixes tasks that have choices with tasks that have a target. Name them one by one.")
    if (unlabelled := sum(row.values.get("gold") == [] for row in rows)) > len(rows) / 2:
        raise BbpError(f"Most items of {name} have no right choice, as in a split whose labels are withheld.")
    metrics = " or ".join(sorted({task.metric for task in tasks.values()}))
    examples = " or ".join(map(str, sorted({task.shots for task in tasks.values()})))
    description = f"{len(rows):,} of the {total:,} items that lm-evaluation-harness makes with num_fewshot {examples}"
    description += f", scored by {metrics}" + (
        f" ({unlabelled} with no right choice count as wrong)" * bool(unlabelled)
    )
    return ItemTexts(name, "task", rows, description)


@contextmanager
def _seeded() -> Iterator[None]:
    """Seed the global generators as the harness does, since tasks shuffle with them. A training gets its own back."""
    of_python = random.getstate()
    of_numpy = np.random.get_state()
    random.seed(PYTHON_SEED)
    np.random.seed(OTHER_SEED)
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def _random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _unwritten(messages: list[Any], add_generation_prompt: bool = True) -> dict[str, Any]:
    """Stand in for the chat template, so that the messages can be written out once the tokenizer is known."""
    return {"messages": messages, "prompts": add_generation_prompt}


class _HarnessTask:
    """One task of the harness, which is scored by its group's `metric`, or else by its own first accuracy."""

    def __init__(self, task: Any, metric: str | None, shots: int | None, as_chat: bool) -> None:
        self._task = task
        self._name = task.config.task
        self._as_chat = as_chat
        if (kind := task.OUTPUT_TYPE) not in ("multiple_choice", "loglikelihood"):
            cure = "Give its text with --text" if "rolling" in kind else "bbp scores given continuations only"
            raise BbpError(f"{self._name} is a {'generative' if kind == 'generate_until' else kind} task. {cure}.")
        self._has_choices = kind == "multiple_choice"
        own = task.aggregation()
        self.metric = metric or next((x for x in own if x in METRICS), " and ".join(own))
        if self.metric not in own.keys() & METRICS or own[self.metric]([0, 1, 1, 1]) != 0.75:
            raise self._other_metric()
        usual = task.config.num_fewshot
        self.shots = (usual or 0) if shots is None or usual == 0 else shots  # the harness never overrides a 0
        task.set_fewshot_seed(OTHER_SEED)
        with _seeded():
            once = task.eval_docs[:TRIED_ITEMS]
        with _seeded():
            if repr(task.eval_docs[:TRIED_ITEMS]) != repr(once):
                raise BbpError(f"{self._name} has other items each time, whatever the seed. Choose another task.")
        self.documents = task.eval_docs

    def items(self, numbers: set[int]) -> dict[int, Row]:
        """Build the items with these numbers, each with the examples that it has in a run of the whole task."""
        task = self._task
        before = _random_state()
        requests = {0: self._requests(0)}
        is_random = _random_state() != before  # then each prompt depends on all the earlier ones
        for number in range(1, max(numbers) + 1):
            if number in numbers or is_random:
                requests[number] = self._requests(number)
            elif self.shots:  # drawing is all that later items depend on
                own = self.documents[number] if task.fewshot_cfg.split == task.config.test_split else None
                task.sampler.sample(n=self.shots, eval_doc=own)
        return {x: self._item(x, requests[x], is_tried=i < TRIED_ITEMS) for i, x in enumerate(sorted(numbers))}

    def _requests(self, number: int) -> list[Any]:
        task = self._task
        document = self.documents[number]
        chat = {"apply_chat_template": self._as_chat, "chat_template": _unwritten if self._as_chat else None}
        prefix = task.doc_to_prefix(document)
        context = task.fewshot_context(document, self.shots, fewshot_as_multiturn=True, gen_prefix=prefix, **chat)
        requests = task.construct_requests(doc=document, ctx=context, metadata=(self._name, number, 1), **chat)
        return requests if isinstance(requests, list) else [requests]

    def _item(self, number: int, requests: list[Any], *, is_tried: bool) -> Row:
        document = requests[0].doc
        choices = self._task.doc_to_choice(document) if self._has_choices else [""]
        pairs = [list(x.args) for x in requests[: len(choices)]]  # any others are for mutual information
        row = Row(f"{self._name}, document {number}", number, {"pairs": pairs})
        if (self._has_choices and len(choices) < 2) or any(
            len(pair) != 2 or not isinstance(pair[1], str) for pair in pairs
        ):
            raise row.fault("bbp needs a context with two or more choices, or with a target, all of them text")

        def score(likelihoods: Any, is_greedy: bool = False) -> Any:
            results = [(float(x), is_greedy) for x in np.resize(likelihoods, len(requests))]
            return self._task.process_results(document, results).get(self.metric)

        if not self._has_choices:
            if len(requests) > 1 or (score(-1), score(-1, is_greedy=True)) != (0, 1):
                raise self._other_metric()
            return row
        # Tasks name their answers in many ways, so the task itself is asked which choices it would count as right.
        gold = [x for x, likelihoods in enumerate(1e6 * np.eye(len(choices)) - 1e6) if score(likelihoods) == 1]
        characters = [max(1, len(choice)) for choice in choices]
        is_normalized = self.metric == "acc_norm"
        for draw in np.random.default_rng(number).uniform(-2, -1, (4 * is_tried, len(choices))):
            likelihoods = draw * characters
            if score(likelihoods) != ((draw if is_normalized else likelihoods).argmax() in gold) and all(choices):
                raise self._other_metric()
        row.values.update({"gold": gold, "characters": characters} | ({"is_normalized": True} if is_normalized else {}))
        return row

    def _other_metric(self) -> BbpError:
        return BbpError(
            f"The metric of {self._name}, {self.metric}, is not an accuracy that bbp computes: the share of items whose"
            " most likely choice is right, or whose target is predicted. Choose another task."
        )
