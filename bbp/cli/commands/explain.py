"""`bbp explain`"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

import click

from bbp.analyses.tables.formats import text_table
from bbp.cli.options import given_options, json_option, options_for, refuse_options
from bbp.cli.output import echo
from bbp.core.declaring import declared
from bbp.core.errors import BbpError
from bbp.core.interventions import Intervention, describe_kinds
from bbp.core.settings import Evaluation, Resources

if TYPE_CHECKING:
    from bbp.measure.explain import Change, ChangedPosition, Replies


@click.command("explain", short_help="Show which predictions change when a block is skipped.")
@click.argument("sources", metavar="SOURCE")
@click.option("--prompt", metavar="TEXT", help="Show the next token after this, with each block skipped in turn.")
@click.option("--block", type=int, metavar="N", help="The block to skip, counted from 0.")
@click.option("--top", default=10, type=click.IntRange(1), metavar="K", help="How many positions of the text to show.")
@options_for(
    "explain",
    Evaluation,
    Resources,
    texts="A file or corpus, as for eval, in which to find what --block changes.",
    tasks="A task, as for eval, in place of --text.",
    generate="Let the model reply freely to a file of prompts, or with self to its own, without each block.",
    interventions=f"One of: {describe_kinds()}.",
    ends="With --prompt or --generate, also skip the first and the last block.",
)
@json_option
def command(prompt: str | None, block: int | None, top: int, as_json: bool, **options: Any) -> None:
    """Show a model's predictions beside those that it makes with a block skipped.

    Give --prompt to see one prediction for every block. Give --block, and a --text or a --task, to see the
    predictions that one block changes most. Give --generate to see how often its replies stop and loop without each
    block, and add --block to read them. SOURCE is one checkpoint, as for eval. Nothing is stored.
    """
    from bbp.inputs.data.sources import with_sources
    from bbp.measure.explain import Explainer

    data = options["texts"] + options["tasks"] + options["generate"]
    if len(data) + (prompt is not None) > 1 or (not options["generate"] and (prompt is None) == (block is None)):
        raise BbpError("Give either --prompt TEXT, or --block N with one --text or one --task, or one --generate.")
    if len(options["interventions"]) > 1:
        raise BbpError("bbp explain shows one --intervention at a time.")
    if options["generate"]:
        refuse_options(["top"], "with --generate")
    if block is not None:
        refuse_options(["ends"], "with --block")
    if prompt is not None:
        refuse_options(["top", *(name for name, x in declared(Evaluation).items() if x.shapes)], "with --prompt")
    evaluation = Evaluation.of(with_sources(Evaluation, given_options()))
    intervention = evaluation.chosen_interventions()[len(evaluation.interventions)]  # the first is the bypass
    explainer = Explainer(evaluation, Resources.among(options), intervention)
    if evaluation.generate:
        prompts, written = explainer.writing(block)
        parts = [_writing_text(written, intervention, evaluation.new_tokens)]
        parts += map(partial(_side_by_side, block), prompts, *(x.replies for x in written)) if block is not None else ()
        echo(json.dumps(list(map(asdict, written)), indent=2) if as_json else "\n\n".join(parts))
    elif prompt is not None:
        changes = explainer.prompt(prompt)
        rows = [asdict(change) for change in changes]
        echo(json.dumps(rows, indent=2) if as_json else _prompt_text(prompt, changes, intervention))
    elif block is not None:
        places, share = explainer.text(block, top)
        rows = [
            {name: x for name, x in vars(place).items() if name != "change"} | asdict(place.change) for place in places
        ]
        echo(json.dumps(rows, indent=2) if as_json else _places_text(places, share, block, intervention))


def _quoted(text: str) -> str:
    """With spaces visible, and with escapes for whatever a terminal would take as a command."""
    escaped = "".join(x if x.isprintable() and x != "\\" else repr(x)[1:-1] for x in text)
    return '"' + escaped.replace('"', '\\"') + '"'


def _prompt_text(prompt: str, changes: Sequence["Change"], intervention: Intervention) -> str:
    intact = _quoted(changes[0].intact_token)
    differing = sum(change.token != change.intact_token for change in changes)
    rows = [
        [str(x.block), _quoted(x.token), f"{x.probability:.1%}", f"{x.probability_of_intact_token:.1%}", f"{x.kl:.3f}"]
        for x in changes
    ]
    return (
        f"After {_quoted(prompt)}, the intact model predicts {intact} with probability"
        f" {changes[0].intact_probability:.1%}.\nIn each row, bbp {intervention.summary}."
        f" The prediction changes in {differing} of {len(changes)} rows.\n\n"
        + text_table(["block", "prediction", "its probability", f"probability of {intact}", "KL"], rows, left=2)
    )


def _places_text(places: Sequence["ChangedPosition"], share: float, block: int, intervention: Intervention) -> str:
    rows = [
        [
            *([] if place.line is None else [str(place.line)]),
            _quoted(place.context),
            _quoted(place.next_token),
            f"{_quoted(place.change.intact_token)} {place.change.intact_probability:.0%}",
            f"{_quoted(place.change.token)} {place.change.probability:.0%}",
            f"{place.change.kl:.2f}",
        ]
        for place in places
    ]
    lead = f"At block {block}, {share:.1%} of the predictions change when bbp {intervention.summary}."
    if not places:
        return lead
    header = ["text so far", "true next token", "intact prediction", "changed prediction", "KL"]
    if places[0].line is not None:
        header = ["line", "end of the context", "right answer", "intact answer", "changed answer", "KL"]
    return f"{lead} These change most, by KL divergence.\n\n" + text_table(header, rows, left=len(header) - 1)


def _writing_text(written: Sequence["Replies"], intervention: Intervention, limit: int) -> str:
    rows = [
        ["intact" if x.block is None else str(x.block), *(f"{share:.0%}" for share in (x.stops, x.loops, x.same))]
        for x in written
    ]
    return (
        f"The model wrote {len(written[0].replies)} replies of up to {limit} tokens, first intact. In each further"
        f" row, bbp {intervention.summary}.\nThe columns are the shares of the replies that stop with an end token,"
        " that loop, and that equal the intact model's.\n\n" + text_table(["block", "stops", "loops", "same"], rows)
    )


def _side_by_side(block: int | None, prompt: str, intact: str, changed: str) -> str:
    """Show two replies, with ▸ where they depart."""
    shared = len(commonprefix([intact, changed]))  # noqa: RUF071
    ours, theirs = (_quoted(f"{x[:shared]}▸{x[shared:]}" if intact != changed else x) for x in (intact, changed))
    lines = {"prompt": _quoted(prompt), "intact": ours, f"block {block}": theirs if intact != changed else "the same"}
    return "\n".join(f"{name:10}{text}" for name, text in lines.items())
