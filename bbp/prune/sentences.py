"""A pruning's outcome in words: for the terminal, and as the export's model card."""

import json
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from bbp.core.estimates import Estimate
from bbp.prune.terms import Pruning
from bbp.report.table_formats import markdown_table, text_table
from bbp.report.tables import format_estimate, format_number

NUMBERING = "Block numbers are the original model's, counted from 0."
COLUMNS = {"perplexity": "perplexity", "kl": "KL", "agreement": "top-1 agreement"}
TASKS = "hellaswag,arc_easy,piqa,lambada_openai"
CAUTION = "Perplexity understates the damage to tasks, above all to reasoning and recall."

Step = tuple[str, str, str]  # the domain, the method, and the blocks as JSON


def steps_of(pruning: Pruning) -> dict[Step, dict[str, Estimate]]:
    """Each step's rows, by name."""
    steps: dict[Step, dict[str, Estimate]] = {}
    for row in pruning.rows:
        steps.setdefault((text_name(row), row.part or "", row.dropped or "[]"), {})[row.name] = row
    return steps


def text_name(row: Estimate) -> str:
    return (row.domain or "").removesuffix("-report")


def _before_and_after(pruning: Pruning) -> Iterator[tuple[str, dict[str, Estimate], dict[str, Estimate]]]:
    """For each text, the rows of the intact and of the delivered model."""
    steps = steps_of(pruning)
    for text in dict.fromkeys(text for text, _, _ in steps):
        yield text, steps[text, "intact", "[]"], steps[text, pruning.method, json.dumps(pruning.dropped)]


def _listed(pruning: Pruning) -> str:
    return ", ".join(map(str, pruning.dropped))


def _value(row: Estimate) -> str:
    return "undefined" if row.estimate is None else format_number(row.estimate)


def cost_table(pruning: Pruning) -> str:
    columns = {**COLUMNS, "kl_over_greedy": "KL less repaired" if pruning.request.repair else "KL less greedy's"}
    if not any(row.name == "kl_over_greedy" for row in pruning.rows):
        del columns["kl_over_greedy"]
    steps = steps_of(pruning)
    header = ["text", "dropped", "method", "blocks", *columns.values()]
    rows = [
        [text, str(len(json.loads(blocks))), method, blocks.strip("[]")]
        + [format_estimate(own[name]) if name in own else "" for name in columns]
        for (text, method, blocks), own in steps.items()
    ]
    start = 1 if len({text for text, _, _ in steps}) == 1 else 0
    where = "Measured on the second half of the text."
    if pruning.method == "greedy":
        where = f"Chosen by {pruning.request.metric} on the first half of the text; measured on the second."
    notes = [f"{where} Agreement is a share."]
    if pruning.request.max_kl:
        notes.append(f"The KL budget of {pruning.request.max_kl:g} holds on the first half, so these may exceed it.")
    if pruning.request.repair:
        notes.append(f"The {pruning.method} rows are with repair. The unrepaired rows drop the same blocks without it.")
    if method := pruning.rows[0].method:
        notes.append(f"{method}.")
    table = text_table(header[start:], [row[start:] for row in rows], left=4 - start)
    return "\n".join([table, *(f"  {note}" for note in notes)])


def _size_and_speed(pruning: Pruning) -> Iterator[str]:
    if preview := pruning.preview:
        before, after = preview.parameters_before, preview.parameters_after
        yield f"Parameters go from {before:,} to {after:,}, which is {1 - after / before:.1%} fewer."
        if preview.speedup is not None:
            yield f"A forward pass over one window is {preview.speedup:.2f} times as fast on {preview.device}."


def _repairs(pruning: Pruning) -> Iterator[str]:
    for gap, fit in pruning.fits.items():
        if fit.ridge is None:
            yield f"The gap at {gap} is not repaired: no repair helped on text kept out of the fit."
        else:
            yield (
                f"Block {gap.host} stands in for {gap}. On text kept out of the fit, it gives back"
                f" {fit.recovered:.0%} of the missing update (ridge strength {fit.ridge:g})."
            )


def _harness_command(folder: Path | str) -> str:
    return f"lm_eval --model hf --model_args {shlex.quote(f'pretrained={folder}')} --tasks {TASKS}"


def summary(pruning: Pruning) -> str:
    """What a user needs in order to decide."""
    lines = []
    for continuation in pruning.preview.continuations if pruning.preview else []:
        lines += [f"{name:8}{text!r}" for name, text in vars(continuation).items()] + [""]
    lines.append(f"Blocks to drop: {_listed(pruning)}. {NUMBERING}")
    lines += _repairs(pruning)
    for text, intact, pruned in _before_and_after(pruning):
        lines.append(
            f"Perplexity on {text} goes from {_value(intact['perplexity'])} to {_value(pruned['perplexity'])}."
        )
    lines += _size_and_speed(pruning)
    if export := pruning.request.export:
        lines.append(f"\n{CAUTION} Test the export with lm-evaluation-harness:\n  {_harness_command(export)}")
    else:
        lines.append(f"\n{CAUTION} Add --export FOLDER, and test that model on tasks of your own.")
    return "\n".join(lines)


def model_card(pruning: Pruning, licence: Mapping[str, Any]) -> str:
    """`licence` is the fields of the source's card that state it."""
    is_local = PurePath(pruning.source).is_absolute()
    source = PurePath(pruning.source).name if is_local else pruning.source  # a card gets published, a path must not
    fields = {"library_name": "transformers", **licence, "tags": ["pruned", "bbp"]}
    if not is_local:
        fields["base_model"] = source.partition("@")[0]
    header = "\n".join(f"{name}: {json.dumps(value, default=str)}" for name, value in fields.items())
    how = "They were named with `--blocks`."
    if pruning.method == "greedy":
        how = f"They were chosen one at a time, by lowest {pruning.request.metric}, on the first half of the text."
    repair = "Nothing was repaired or retrained: the other weights are the original ones."
    if pruning.request.repair:
        repair = (
            "Each gap was repaired with a linear map, folded into the MLP output of the block before it (the idea is"
            f" ReplaceMe's). The maps were fitted by ridge regression on {pruning.fit_tokens:,} tokens from the first"
            " half of the text.\n\n" + "\n".join(f"- {line}" for line in _repairs(pruning))
        )
    rows = [
        [text, format_estimate(intact["perplexity"]), *(format_estimate(pruned[name]) for name in COLUMNS)]
        for text, intact, pruned in _before_and_after(pruning)
    ]
    paragraphs = [
        f"---\n{header}\n---",
        f"# {source}, with {pruning.blocks - len(pruning.dropped)} of its {pruning.blocks} blocks",
        f"`bbp prune` dropped these blocks: {_listed(pruning)}. {NUMBERING} {how}",
        " ".join([*_size_and_speed(pruning), "The original model's licence applies."]),
        "## Repair",
        repair,
        "## Cost",
        "Measured on the second half of the text. KL and top-1 agreement compare this model with the original.",
        markdown_table(["text", "original perplexity", *COLUMNS.values()], rows, left=1),
        *([f"Brackets: {method}."] if (method := pruning.rows[0].method) else []),
        f"{CAUTION} To test it, run lm-evaluation-harness in this folder:",
        f"```sh\n{_harness_command('.')}\n```",
    ]
    return "\n\n".join(paragraphs) + "\n"
