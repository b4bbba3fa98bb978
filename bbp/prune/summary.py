"""Showing the outcome of `bbp prune`: as a table and a summary in the terminal, as JSON, and as a model card."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path, PurePath
from typing import Any

from bbp.analyses.declaration import Unit
from bbp.analyses.questions.prune import costs_in_words, judge_costs, text_of, writing_in_words
from bbp.analyses.tables.formats import markdown_text, text_table
from bbp.analyses.tables.results import format_estimate
from bbp.core.estimates import Estimate
from bbp.prune.terms import Pruning

NUMBERING = "Block numbers are the original model's, counted from 0."
COLUMNS = {"perplexity_ratio": "perplexity ratio", "kl": "KL", "agreement": "top-1 agreement"}
UNITS = {"accuracy": Unit.SHARE}
TASKS = "hellaswag,arc_easy,piqa,lambada_openai"
CAUTION = "Perplexity understates the damage to tasks, above all to reasoning and recall."
BROKEN_PATTERN = (
    "**Run this model only with transformers.** It was pruned with `--any-pattern`, and its kinds of block no longer"
    " follow the original's pattern. llama.cpp and vLLM assume that pattern for some families, and would give other"
    " predictions with no error."
)


def _rows_by_model(pruning: Pruning, *, pruned_on: bool = True) -> dict[tuple[str, str, str], dict[str, Estimate]]:
    """Group the result rows by the text, the method and the dropped blocks (as JSON), and then by their names.

    They are those of the texts that the model was `pruned_on`, or else those of all the others.
    """
    models: dict[tuple[str, str, str], dict[str, Estimate]] = {}
    for row in (x for x in pruning.rows if (x.domain in pruning.pruned_on) == pruned_on):
        models.setdefault((text_of(row), row.part or "", row.dropped or "[]"), {})[row.name] = row
    return models


def _is_mixture(pruning: Pruning) -> bool:
    return len(pruning.pruned_on) > 1


def _costs(pruning: Pruning) -> Iterator[str]:
    yield from (f"- {line}" for line in costs_in_words(pruning.rows, list(judge_costs(pruning.rows))))
    if any(row.given_name == "self" for row in pruning.rows):
        yield "self is text that the intact model wrote itself."
    if any(row.given_name in ("demo-code", "demo-general") for row in pruning.rows):
        yield "demo-code is source code from Python's library, and demo-general is prose from its manual."
    if reasons := [row.note for row in pruning.rows if row.name == "perplexity_ratio" and row.low is None]:
        yield f"Some costs have {reasons[0]}."
    yield f"The longest windows that were checked have {pruning.longest:,} tokens."


def _listed(pruning: Pruning) -> str:
    return ", ".join(map(str, pruning.dropped))


def as_json(pruning: Pruning) -> dict[str, Any]:
    """Return what `bbp prune --json` prints."""
    request = pruning.request
    costs, other_costs = (
        [
            ({"text": text} if _is_mixture(pruning) or not pruned_on else {})
            | {"method": method, "dropped": json.loads(blocks)}
            | {name: {"estimate": row.estimate, "low": row.low, "high": row.high} for name, row in rows.items()}
            for (text, method, blocks), rows in _rows_by_model(pruning, pruned_on=pruned_on).items()
        ]
        for pruned_on in (True, False)
    )
    result = {
        "dropped": pruning.dropped,
        "numbering": NUMBERING,
        "blocks": pruning.blocks,
        "metric": request.metric,
        "trajectory": pruning.trajectory,
        "intervals": pruning.rows[0].method,
        "export": request.export and str(request.export),
        "costs": costs,
        "other_costs": other_costs,
        "longest_checked": pruning.longest,
        "copied": list(pruning.copied),
    }
    if request.repair:
        gaps = [{**asdict(gap), "folded_into": gap.host, **asdict(fit)} for gap, fit in pruning.fits.items()]
        result["repair"] = {"fit_tokens": pruning.fit_tokens, "gaps": gaps}
    if request.repair and pruning.preview:
        result["preview"] = asdict(pruning.preview)
    return result


def _cost_table(pruning: Pruning) -> str:
    """Return the table of what each choice of blocks costs, with notes on how to read it."""
    has_task = any(row.name == "accuracy" and row.domain in pruning.pruned_on for row in pruning.rows)
    columns = ({"accuracy": "accuracy (%)"} if has_task else {}) | COLUMNS
    if any(row.name == "kl_over_greedy" for row in pruning.rows):
        columns["kl_over_greedy"] = "extra KL without repair" if pruning.request.repair else "extra KL over greedy"
    header = ["text", "dropped", "method", "blocks", *columns.values()]
    rows = [
        [text, str(len(json.loads(blocks))), method, blocks.strip("[]")]
        + [format_estimate(costs[name], UNITS.get(name, Unit.PLAIN)) if name in costs else "" for name in columns]
        for (text, method, blocks), costs in _rows_by_model(pruning).items()
    ]
    start = 0 if _is_mixture(pruning) else 1  # one text needs no column
    where = "Measured on one half of each text or task."
    if pruning.method == "greedy":
        where = f"Chosen by {pruning.request.metric} on half of each text or task, and measured on the rest."
    notes = [f"{where} Agreement is the share of predictions that stay the same."]
    if pruning.request.max_kl:
        notes.append(f"The KL budget of {pruning.request.max_kl:g} holds on the other half, so these may exceed it.")
    if any(fit.ridge for fit in pruning.fits.values()):
        notes.append(f"The method “{pruning.method}” includes the repair. “unrepaired” drops the same blocks.")
    notes.append("Brackets are 95% intervals, from resampling the windows or items.")
    table = text_table(header[start:], [row[start:] for row in rows], left=4 - start)
    return "\n".join([table, *(f"  {note}" for note in notes)])


def _size_and_speed(pruning: Pruning) -> Iterator[str]:
    if preview := pruning.preview:
        before = preview.parameters_before
        after = preview.parameters_after
        yield f"Parameters go from {before:,} to {after:,}, which is {1 - after / before:.1%} fewer."
        if preview.speedup is not None:
            yield f"A forward pass over one window is {preview.speedup:.2f} times as fast on {preview.device}."


def _repairs(pruning: Pruning) -> Iterator[str]:
    for gap, fit in pruning.fits.items():
        if fit.harms:
            yield f"The gap at {gap} is not repaired: bbp left out a repair that raised the loss on {fit.harms}."
        elif fit.ridge is None:
            yield f"The gap at {gap} is not repaired: no repair helped on text kept out of the fit."
        else:
            yield (
                f"Block {gap.host} stands in for {gap}. On text kept out of the fit, it explains"
                f" {fit.recovered:.0%} of the squared missing update (ridge strength {fit.ridge:g})."
            )


def _harness_command(folder: Path | str) -> str:
    return f"lm_eval --model hf --model_args {shlex.quote(f'pretrained={folder}')} --tasks {TASKS}"


def in_words(pruning: Pruning) -> str:
    """Say what was dropped and what that costs and gains. Then give the repairs, samples, the table and what to do."""
    lines = [f"Blocks to drop: {_listed(pruning)}. {NUMBERING}", *writing_in_words(pruning.rows)]
    lines += [*_costs(pruning), *_size_and_speed(pruning), ""]
    lines += [*_repairs(pruning), ""] if pruning.fits else []
    for continuation in pruning.preview.continuations if pruning.preview else []:
        lines += [f"{name:8}{text!r}" for name, text in continuation.items()] + [""]
    advice = "Measure yours with --report-task, and write the model with --export FOLDER."
    if export := pruning.request.export:
        lines += [f"Files copied from the source into the export: {', '.join(pruning.copied) or 'none'}.", ""]
        advice = f"Test the export with lm-evaluation-harness:\n  {_harness_command(export)}"
    return "\n".join([*lines, _cost_table(pruning), "", f"{CAUTION} {advice}"])


def model_card(pruning: Pruning, licence: Mapping[str, Any], *, keeps_pattern: bool) -> str:
    """Return the exported model's README.md. `licence` has the fields that state it in the source's model card."""
    is_local = PurePath(pruning.source).is_absolute()
    source = PurePath(pruning.source).name if is_local else pruning.source  # a card gets published, a path must not
    fields = {"library_name": "transformers", **licence, "tags": ["pruned", "bbp"]}
    if not is_local:
        fields["base_model"] = source.partition("@")[0]
    header = "\n".join(f"{name}: {json.dumps(value, default=str)}" for name, value in fields.items())
    how = "They were named with `--blocks`."
    if pruning.method == "greedy":
        how = f"They were chosen one at a time, by lowest {pruning.request.metric}, on one half of the text."
        if pruning.request.metric == "kl" and any(writing_in_words(pruning.rows)):
            how += " The KL at the end of a reply counted as much as that over all its tokens."
    repair = "Nothing was repaired or retrained: the other weights are the original ones."
    if any(fit.ridge for fit in pruning.fits.values()):
        repair = (
            "A gap is repaired with a linear map, folded into the MLP output of the block before it (the idea is"
            f" ReplaceMe's). The maps were fitted by ridge regression on {pruning.fit_tokens:,} tokens in all, from"
            " the half of each text and task that is not reported on."
        )
    paragraphs = [
        f"---\n{header}\n---",
        f"# {markdown_text(source)}, with {pruning.blocks - len(pruning.dropped)} of its {pruning.blocks} blocks",
        f"`bbp prune` dropped these blocks: {_listed(pruning)}. {NUMBERING} {how}",
        *map(markdown_text, writing_in_words(pruning.rows)),
        " ".join([*_size_and_speed(pruning), "The original model's licence applies."]),
        *([] if keeps_pattern else [BROKEN_PATTERN]),
        "## Repair",
        repair,
        *(f"- {markdown_text(line)}" for line in _repairs(pruning)),
        "## Cost",
        "This model is compared with the original, on text that played no part in the pruning.",
        *map(markdown_text, _costs(pruning)),
        f"{CAUTION} To test it, run lm-evaluation-harness in this folder:",
        f"```sh\n{_harness_command('.')}\n```",
    ]
    return "\n\n".join(paragraphs) + "\n"
