"""Tasks of lm-evaluation-harness, beside the harness's own scores."""

import json
import random
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import log_softmax
from sweeps import refusal
from task_items import choice_items, words, write_jsonl
from tiny import query, save, tiny_model, tokenizer_with

from bbp.engine.loading.demo import byte_tokenizer
from bbp.errors import BbpError
from bbp.inputs.data import harness as harness_module
from bbp.inputs.data.sources import source_at

HARNESS_TASK = """task: quiz
dataset_path: json
dataset_kwargs: {{data_files: {{test: {path}}}}}
test_split: test
output_type: {kind}
doc_to_text: "Q: {{{{context}}}}\\nA:"
doc_to_target: {target}
{more}
metric_list: [{{metric: acc}}, {{metric: {metric}}}]
"""


@pytest.fixture
def harness(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    return pytest.importorskip("lm_eval")


@pytest.mark.parametrize("kind", ["multiple_choice", "loglikelihood"])
def test_task_of_the_harness_gets_the_harnesss_own_scores(bbp, harness, kind):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model, tokenizer = tiny_model(), byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "</s>"})
    path = write_jsonl(choice_items(20)).absolute()
    parts = {"target": "gold", "more": "doc_to_choice: choices", "metric": "acc_norm"}
    if kind == "loglikelihood":
        parts = {"target": '" {{choices[0]}}"', "more": "", "metric": "perplexity"}
    Path("quiz.yaml").write_text(HARNESS_TASK.format(path=path, kind=kind, **parts))
    bbp("eval", save(model, "model"), "--task", "quiz.yaml")
    tasks = TaskManager(include_defaults=False).load("quiz.yaml")
    with model.model.layers[2].register_forward_hook(lambda _, args, output: args[0]):
        theirs = harness.evaluate(HFLM(model, tokenizer=tokenizer), tasks, bootstrap_iters=0)["results"]["quiz"]
    sql = "SELECT accuracy, accuracy_norm, (intact_nll + nll_change) * positions / 20 FROM profiles WHERE block = 2"
    [(accuracy, normalized, loss)] = query(sql)
    assert accuracy == pytest.approx(theirs["acc,none"])
    if kind == "loglikelihood":
        assert loss == pytest.approx(np.log(theirs["perplexity,none"]), rel=1e-4)
    else:
        assert normalized == pytest.approx(theirs["acc_norm,none"])


@pytest.fixture
def loaded(harness, monkeypatch):
    """What the harness is asked to load, and whether with its index. Its answer is always the task of quiz.yaml."""
    from lm_eval.tasks import TaskManager

    asked = []

    def manager(*, with_own_tasks):
        def load(name):
            asked.append((name, with_own_tasks))
            return TaskManager(include_defaults=False).load("quiz.yaml")

        return SimpleNamespace(load=load, all_tasks=["hellaswag", "ai2_arc"])

    monkeypatch.setattr(harness_module, "_manager", manager)
    return asked


def test_hellaswag_reaches_the_harness_as_its_task_and_only_a_group_needs_the_index(bbp, loaded):
    from lm_eval.tasks import TaskManager

    parts = {"kind": "multiple_choice", "target": "gold", "more": "doc_to_choice: choices", "metric": "acc_norm"}
    Path("quiz.yaml").write_text(HARNESS_TASK.format(path=write_jsonl(choice_items(4)).absolute(), **parts))
    bbp("eval", save(tiny_model(blocks=3), "model"), "--task", "hellaswag", "--task", "mmlu")
    [(definition, with_index), group] = loaded
    own = TaskManager(include_path=Path(definition).parent, include_defaults=False).task_index["hellaswag"]
    assert (Path(definition), with_index, group) == (own.yaml_path, False, ("mmlu", True))
    assert query("SELECT domain, positions FROM profiles ORDER BY 1") == [("hellaswag", 4), ("mmlu", 4)]


def test_names_of_the_harness_are_known(loaded):
    assert [harness_module.has_task(x) for x in ("hellaswag", "ai2_arc", "quiz")] == [True, True, False]


def test_generative_and_unknown_tasks_are_refused_by_name(bbp, harness, monkeypatch):
    without_index = harness_module._manager(with_own_tasks=False)
    monkeypatch.setattr(harness_module, "_manager", lambda **_: without_index)
    parts = {"kind": "generate_until", "target": "context", "more": "", "metric": "exact_match"}
    Path("quiz.yaml").write_text(HARNESS_TASK.format(path=write_jsonl(choice_items()).absolute(), **parts))
    model = save(tiny_model(), "model")
    assert "quiz is a generative task" in bbp("eval", model, "--task", "quiz.yaml", fails=True).stderr
    assert "cannot load no_such_task" in bbp("eval", model, "--task", "no_such_task", fails=True).stderr
    assert "No task at absent.jsonl" in bbp("eval", model, "--task", "absent.jsonl", fails=True).stderr


def stand_in(name, generator):
    """Make up a record with the fields of a shipped task's data."""

    def w():
        return words(generator, generator.randint(1, 3))

    four = [w() for _ in range(4)]
    right = generator.randrange(4)
    arc = {"choices": {"text": four, "label": list("ABCD")}, "answerKey": "ABCD"[right]}
    return {
        "hellaswag": {"activity_label": w(), "ctx_a": w(), "ctx_b": w(), "endings": four, "label": str(right)},
        "winogrande": {"sentence": f"{w()} _ {w()}.", "option1": w(), "option2": w(), "answer": str(right % 2 + 1)},
        "piqa": {"goal": w(), "sol1": w(), "sol2": w(), "label": right % 2},
        "boolq": {"passage": w(), "question": w(), "label": right % 2},
        "mmlu_anatomy": {"question": w(), "choices": four, "answer": right},
        "arc_easy": {"question": w(), **arc},
        "openbookqa": {"question_stem": w(), **arc},
        "sciq": {"support": w(), "question": w(), "correct_answer": w()} | {f"distractor{x}": w() for x in (1, 2, 3)},
        "copa": {"premise": w() + ".", "question": "cause", "choice1": w(), "choice2": w(), "label": right % 2},
        "lambada_openai": {"text": f"{w()} {w()}"},
        "blimp_wh_island": {"sentence_good": w(), "sentence_bad": w()},
        "truthfulqa_mc1": {"question": w(), "mc1_targets": {"choices": four, "labels": [1, 0, 0, 0]}},
        "truthfulqa_mc2": {"question": w(), "mc2_targets": {"choices": four, "labels": [1, 1, 0, 0]}},
        "cola": {"sentence": w(), "label": right % 2},
        "agieval_sat_en": {"query": w(), "choices": four, "gold": [right]},
        "leaderboard_bbh_navigate": {"input": w(), "target": ("Yes", "No")[right % 2]},
        "leaderboard_musr_murder_mysteries": {"narrative": w(), "question": w(), "choices": str(four)}
        | {"answer_choice": four[right]},
        "leaderboard_gpqa_main": {"Question": w(), "Correct Answer": w()}
        | {f"Incorrect Answer {x}": w() for x in (1, 2, 3)},
    }[name]


@pytest.fixture
def shipped(harness, monkeypatch):
    """Give a shipped task's file, and make its data a small stand-in."""
    import datasets

    def use(name):
        generator = random.Random(0)
        splits = {x: [stand_in(name, generator) for _ in range(14)] for x in ("train", "dev", "validation", "test")}
        splits["default"] = splits[name.removeprefix("leaderboard_musr_")] = splits["test"]
        data = {split: datasets.Dataset.from_list(rows) for split, rows in splits.items()}
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.DatasetDict(data))
        [path] = harness_module._own_files(r"\"?task\"?: *[\"']?", name)
        return str(path)

    return use


CHAT = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}{{ '[assistant]' }}"


@pytest.mark.parametrize(
    ("name", "metric", "options"),
    [
        *((x, "acc", {}) for x in ("hellaswag", "winogrande", "piqa", "boolq", "openbookqa", "sciq", "copa")),
        *((x, "acc", {}) for x in ("lambada_openai", "blimp_wh_island", "truthfulqa_mc1", "agieval_sat_en")),
        ("mmlu_anatomy", "acc", {"num_fewshot": 5}),
        ("arc_easy", "acc", {"num_fewshot": 3}),
        ("blimp_wh_island", "acc", {"num_fewshot": 3}),
        ("winogrande", "acc", {"num_fewshot": 2, "apply_chat_template": True}),
        ("mmlu_anatomy", "acc", {"num_fewshot": 2, "apply_chat_template": True}),
        ("leaderboard_bbh_navigate", "acc_norm", {"apply_chat_template": True}),
        ("leaderboard_musr_murder_mysteries", "acc_norm", {}),
        ("leaderboard_gpqa_main", "acc_norm", {}),
    ],
    ids=str,
)
def test_shipped_task_agrees_with_the_harness_item_by_item(bbp, harness, shipped, name, metric, options):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = tiny_model(blocks=3, max_position_embeddings=1024)
    tokenizer = tokenizer_with("</s> <s> $A")
    tokenizer.chat_template = CHAT
    tokenizer.save_pretrained(save(model, "model", tokenizer=False))
    path = shipped(name)
    flags = ["--num_fewshot", options["num_fewshot"]] if "num_fewshot" in options else []
    flags += ["--apply-chat-template"] * ("apply_chat_template" in options)
    bbp("eval", "model", "--task", name, "--items", 6, *flags)
    manager = TaskManager(include_defaults=False)
    found = harness.simple_evaluate(
        HFLM(model, tokenizer=tokenizer), tasks=[path], task_manager=manager, bootstrap_iters=0, **options
    )
    theirs = {x["doc_id"]: x for x in found["samples"][name]}
    ours = query("""SELECT token_start, layout, intact_accuracy, intact_nll * positions
        FROM windows JOIN window_counts USING (window)""")
    assert len(ours) == 6
    for number, layout, is_right, loss in ours:
        item = json.loads(layout)
        scores = np.array([x[0] for x in theirs[number]["filtered_resps"]])
        if item["gold"]:
            scores = log_softmax(scores / (item["characters"] if metric == "acc_norm" else 1))[item["gold"]]
        assert (is_right, loss) == (theirs[number][metric], pytest.approx(-scores[0], abs=2e-3))


@pytest.mark.parametrize(("name", "metric"), [("truthfulqa_mc2", "acc"), ("cola", "mcc")])
def test_metric_that_bbp_does_not_compute_is_refused(bbp, shipped, name, metric):
    shipped(name)
    said = refusal(bbp("eval", save(tiny_model(blocks=3), "model"), "--task", name, fails=True))
    assert f"metric of {name}, {metric}," in said


def quiz(items):
    parts = {"kind": "multiple_choice", "target": "gold", "more": "doc_to_choice: choices", "metric": "acc_norm"}
    Path("quiz.yaml").write_text(HARNESS_TASK.format(path=write_jsonl(items).absolute(), **parts))
    return "quiz.yaml"


def test_mislabelled_item_counts_as_wrong(bbp, harness):
    items = choice_items(6)
    items[3]["gold"] = 9
    assert "1 with no right choice" in bbp("eval", save(tiny_model(blocks=3), "model"), "--task", quiz(items)).stderr
    assert query("SELECT accuracy, intact_accuracy, kl > 0 FROM window_counts WHERE window = 3") == [(0, 0, 1)]
    assert "of 6 items" in " ".join(bbp("stats").stdout.split())
    bbp("explain", "model", "--task", "quiz.yaml", "--block", 1)


def test_only_drawn_items_are_built_and_the_callers_random_numbers_go_on(harness, monkeypatch):
    from lm_eval.api.task import ConfigurableTask

    built = []
    construct = ConfigurableTask.construct_requests
    monkeypatch.setattr(ConfigurableTask, "construct_requests", lambda *x, **y: built.append(1) or construct(*x, **y))
    source = source_at(quiz(choice_items(50)), is_task=True)
    before = random.getstate()
    harness_module.read_harness_task(source, 5, 0, 2, False)
    assert len(built) <= 6 and random.getstate() == before


def test_random_prompts_are_those_of_a_full_run(harness):
    path = Path(quiz(choice_items(30)))
    path.write_text(path.read_text().replace("Q:", "{{ range(99) | random }}"))
    source = source_at(str(path), is_task=True)
    few, every = (harness_module.read_harness_task(source, x, 0, None, False).rows for x in (5, 30))
    assert few == every[:5]


def test_task_that_no_seed_can_fix_is_refused(bbp, harness):
    Path("mix.py").write_text("import os\ndef mix(rows):\n    return rows.shuffle(int.from_bytes(os.urandom(4)))\n")
    path = Path(quiz(choice_items(30)))
    path.write_text(path.read_text() + "process_docs: !function mix.mix\n")
    assert "other items each time" in refusal(bbp("eval", save(tiny_model(), "model"), "--task", path, fails=True))


@pytest.mark.parametrize(
    ("score", "said"),
    [
        ("metric: acc_norm, weight_by_size: true", "10 of the 10 items .* acc_norm"),
        ("metric: acc, weight_by_size: false", "different sizes"),
        ("metric: f1", "f1"),
    ],
)
def test_group_is_scored_as_the_harness_scores_it_or_refused(harness, monkeypatch, score, said):
    manager = harness_module._manager
    monkeypatch.setattr(harness_module, "_manager", lambda **x: manager(**x | {"with_own_tasks": False}))
    for size in (4, 6):
        text = Path(quiz(choice_items(size))).read_text()
        Path("task.jsonl").rename(f"{size}.jsonl")
        Path(f"{size}.yaml").write_text(
            text.replace("task.jsonl", f"{size}.jsonl").replace("task: quiz", f"task: q{size}")
        )
    Path("quiz.yaml").write_text(f"group: both\ntask: [q4, q6]\naggregate_metric_list: [{{{score}}}]")
    try:
        found = harness_module.read_harness_task(source_at("quiz.yaml", is_task=True), 10, 0, None, False).description
    except BbpError as error:
        found = str(error)
    assert re.search(said, found)
