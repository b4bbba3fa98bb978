"""From a text, token ids or items that have been read to the windows that are measured."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bbp.core.declaring import option
from bbp.core.errors import BbpError
from bbp.core.settings import Evaluation
from bbp.core.windows import TokenSequence, Windows, cut_windows, require_no_padding
from bbp.inputs.data.contents import Conversations, MappedIds, Text, TokenIds, require_in_vocabulary
from bbp.inputs.data.items import ItemTexts
from bbp.inputs.data.reading import LoadedText
from bbp.inputs.data.sampling import TextContent
from bbp.inputs.data.tokenizer import Tokenizer
from bbp.inputs.data.tokenizing import tokenize_items
from bbp.inputs.data.transcripts import render
from bbp.inputs.data.turns import has_trls_template
from bbp.measure.domains import options_to_store
from bbp.store.catalog import Origin

SHOWN_TOKENS = 12

Cut = tuple[Windows, Origin]  # the windows, and the text and tokenizer that they came from


def windows_of_text(
    reading: LoadedText, tokenizer: Any, vocabulary: int | None, context: int | None, settings: Evaluation
) -> Cut:
    """Cut the windows that `bbp eval` would, for a model in memory and its transformers tokenizer.

    `tokenizer`, and the model's `vocabulary` and `context`, are None where the caller has none.
    """
    reading.announce()
    wrapped = None if tokenizer is None else Tokenizer.in_memory(tokenizer)
    return cut(reading.opened(vocabulary), reading.fields, wrapped, vocabulary, context, settings)


def tokenize(content: Text | Conversations, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(content.content if isinstance(content, Text) else render(content, tokenizer))


def place_windows(ids: TokenSequence, settings: Evaluation, opening: tuple[int, ...], name: str) -> Windows:
    return cut_windows(
        ids,
        seeds=settings.text_seeds,
        per_seed=settings.windows_per_seed,
        length=settings.length,
        opening=opening,
        name=name,
    )


def cut(
    content: TextContent | ItemTexts,
    fields: Sequence[str],
    tokenizer: Tokenizer | None,
    vocabulary: int | None,
    context: int | None,
    settings: Evaluation,
) -> Cut:
    """Make the windows of a text, token ids or items, for a model with this vocabulary and context."""
    if isinstance(content, ItemTexts):
        windows: Windows = tokenize_items(content, tokenizer, context, settings)
        tokens = windows.tokens.size
    else:
        windows, tokens = _cut_text(content, tokenizer, vocabulary, settings)
    return windows, origin_of(content, tokens, tokenizer, settings, windows.kind, _describe(content, fields, tokenizer))


def origin_of(
    content: TextContent | ItemTexts,
    tokens: int,
    tokenizer: Tokenizer | None,
    settings: Evaluation,
    kind: str,
    description: str,
) -> Origin:
    source = tokenizer.source if tokenizer else ""
    options = options_to_store(settings, kind, source if settings.tokenizer else None, description)
    return Origin(content.source, content.sha256, tokens, source, tokenizer.sha256 if tokenizer else "", options)


def _cut_text(
    content: TextContent, tokenizer: Tokenizer | None, vocabulary: int | None, settings: Evaluation
) -> tuple[Windows, int]:
    """Cut windows, and count the text's tokens. Ids need the tokenizer only to say whether a window begins with BOS."""
    ids: TokenSequence
    if isinstance(content, TokenIds):
        content.require_within(vocabulary)
        ids = content
    elif tokenizer is None:
        raise BbpError(f"A text needs a tokenizer. Pass {option('tokenizer')}, or give token ids.")
    else:
        ids = tokenize(content, tokenizer)
    windows = place_windows(ids, settings, settings.opening(tokenizer.opening if tokenizer else ()), content.source)
    if isinstance(content, TokenIds):  # of a huge file, only parts were checked
        require_in_vocabulary(windows.tokens, vocabulary, content.source)
    require_no_padding(windows, content.source, tokenizer and tokenizer.loaded, are_ids=isinstance(content, TokenIds))
    return windows, len(ids)


def _describe(content: TextContent | ItemTexts, fields: Sequence[str], tokenizer: Tokenizer | None) -> str:
    """Say in words what was taken from a text's files, and how it begins once it is tokens."""
    if isinstance(content, ItemTexts):
        by_trl = tokenizer and has_trls_template(content.rows[0].values, tokenizer)
        return content.description + (", with the chat template that TRL trains with" if by_trl else "")
    if isinstance(content, TokenIds):
        files = [part for part in content.parts if isinstance(part, MappedIds)]
        kind = f"{' and '.join(sorted({part.dtype.name for part in files}))} token ids".strip()
        kind += f" from {len(files):,} files" if len(files) > 1 else ""
        ids = content[:SHOWN_TOKENS].tolist()
    else:
        assert tokenizer
        kind = "text" if isinstance(content, Text) else f"conversations in the chat template of {tokenizer.source}"
        text = (
            content.content
            if isinstance(content, Text)
            else render(replace(content, items=content.items[:1]), tokenizer)
        )
        ids = tokenizer.encode(text[:1000])[:SHOWN_TOKENS]
    can_decode = tokenizer and all(0 <= x < len(tokenizer.loaded) for x in ids)
    opening = tokenizer.loaded.decode(ids) if tokenizer and can_decode else ids
    return f"{kind}{' from the field ' + ' and '.join(fields) if fields else ''}, which begins {opening!r}"
