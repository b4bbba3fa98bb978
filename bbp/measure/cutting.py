"""From what a text holds to windows that fit a model. Saved checkpoints and models in memory share this."""

import logging

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.settings import Evaluation
from bbp.core.shapes import Shape
from bbp.core.windows import TokenSequence, Windows, cut_windows
from bbp.inputs.text.contents import Conversations, Text, TokenIds, require_in_vocabulary
from bbp.inputs.text.sampling import TextContent
from bbp.inputs.text.tokenizer import Tokenizer
from bbp.measure.text_settings import text_options
from bbp.store import catalog

log = logging.getLogger(__name__)


def require_fit(shape: Shape, windows: Windows, where: str) -> None:
    """Some models accept too long a window, or too large an id, and give nonsense."""
    if shape.context and windows.length + (windows.bos is not None) > shape.context:
        most = shape.context - (windows.bos is not None)
        raise CheckpointError(
            f"--length {windows.length} is longer than the context of {where}. Use --length {most} or less."
        )
    require_vocabulary(shape, max(int(windows.tokens.max()), windows.bos or 0) + 1, where)


def require_vocabulary(shape: Shape, tokens: int, where: str) -> None:
    if tokens > shape.vocabulary:
        raise CheckpointError(
            f"The tokenizer has at least {tokens:,} tokens, and the embedding of {where} only"
            f" {shape.vocabulary:,}. Name the model's own with --tokenizer."
        )


def tokenize(content: Text | Conversations, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(content.content if isinstance(content, Text) else tokenizer.render(content))


def place_windows(ids: TokenSequence, settings: Evaluation, bos: int | None, name: str) -> Windows:
    return cut_windows(
        ids, seeds=settings.text_seeds, per_seed=settings.windows_per_seed, length=settings.length, bos=bos, name=name
    )


def cut(
    content: TextContent, tokenizer: Tokenizer | None, vocabulary: int | None, settings: Evaluation
) -> tuple[Windows, catalog.Origin]:
    """Token ids ask the tokenizer only whether windows begin with BOS, and do without one."""
    ids: TokenSequence
    if isinstance(content, TokenIds):
        content.require_within(vocabulary)
        ids = content
    elif tokenizer is None:
        raise BbpError("A text needs a tokenizer. Pass tokenizer=, or give token ids.")
    else:
        ids = tokenize(content, tokenizer)
    windows = place_windows(ids, settings, tokenizer.bos if tokenizer else None, content.source)
    if isinstance(content, TokenIds):  # of a huge file, only parts were checked
        require_in_vocabulary(windows.tokens, vocabulary, content.source)
    if tokenizer is None:
        log.info(
            f"There is no tokenizer, so the windows of {content.source} get no BOS token."
            " If the model expects one, as Llama and Gemma do, name its tokenizer."
        )
    source, sha256 = (tokenizer.source, tokenizer.sha256) if tokenizer else ("", "")
    options = text_options(settings, source if settings.tokenizer else None)
    return windows, catalog.Origin(content.source, content.sha256, len(ids), source, sha256, options)
