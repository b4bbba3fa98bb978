"""Finding a tokenizer, and refusing one that would give wrong ids without an error."""

import hashlib
import json
import re
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from bbp.core.declaring import option
from bbp.core.errors import BbpError, CheckpointError, first_line
from bbp.inputs.data.contents import SEPARATOR, Conversations

VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model", "*.tiktoken")
CHAT_TEMPLATE = "chat_template.jinja"
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    CHAT_TEMPLATE,
)
TEMPLATE_DATE = datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def has_tokenizer(folder: Path) -> bool:
    """Say whether a folder has a tokenizer's files, without which transformers makes up an empty one.

    ByT5's needs no vocabulary.
    """
    return any(any(folder.glob(pattern)) for pattern in (*VOCABULARY_FILES, "tokenizer_config.json"))


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer's files, which are loaded only when they are needed."""

    source: str
    folder: Path
    trust_remote_code: bool = False
    template: Path | None = None  # a chat template that lies elsewhere, and replaces its own

    @classmethod
    def in_memory(cls, loaded: Any) -> "Tokenizer":
        """Wrap a transformers tokenizer that the caller has loaded. It has no files, so its vocabulary is hashed."""
        tokenizer = cls(getattr(loaded, "name_or_path", "") or "a tokenizer in memory", Path())
        vars(tokenizer).update(loaded=loaded)
        vars(tokenizer).update(sha256=tokenizer.vocabulary_sha256)
        return tokenizer

    @cached_property
    def vocabulary_sha256(self) -> str:
        return hashlib.sha256(json.dumps(self.loaded.get_vocab(), sort_keys=True).encode()).hexdigest()

    @cached_property
    def sha256(self) -> str:
        files = sorted({path for pattern in TOKENIZER_FILES for path in self.folder.glob(pattern)})
        files += [self.template] if self.template else []
        return hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in files)).hexdigest()

    @cached_property
    def loaded(self) -> Any:
        from transformers import AutoTokenizer

        try:
            # mistral-common, where it is installed, would take the place of a tokenizer.json and its chat template.
            has_both = all((self.folder / name).exists() for name in ("tekken.json", "tokenizer.json"))
            options = {"mistral_format": False} if has_both else {}
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code, **options)
            if self.template:
                tokenizer.chat_template = self.template.read_text(encoding="utf-8")
        except Exception as error:  # the tokenizers library raises bare Exceptions
            cure = "--trust-remote-code" if "trust_remote_code" in str(error) else f"another with {option('tokenizer')}"
            raise CheckpointError(
                f"The tokenizer of {self.source} does not load ({first_line(error)[:120]}). Pass {cure}."
            ) from error
        added = () if callable(table := tokenizer.added_tokens_decoder) else table  # mistral-common's has none
        if not set(tokenizer.get_vocab().values()) - {*tokenizer.all_special_ids, *added}:
            raise CheckpointError(
                f"The tokenizer of {self.source} is empty. Name a whole one with {option('tokenizer')}."
            )
        return tokenizer

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.loaded(text, add_special_tokens=False, truncation=False, verbose=False)["input_ids"]
        return ids

    @cached_property
    def opening(self) -> tuple[int, ...]:
        """The tokens that this tokenizer puts before every text: a BOS token, several as in GLM-4, or none."""
        usual = self.loaded("a")["input_ids"]
        plain = self.encode("a")
        return next((tuple(usual[:x]) for x in range(len(usual)) if usual[x : x + len(plain)] == plain), ())

    def chat(self, messages: list[Any], tools: Any, **options: Any) -> str:
        """Write one conversation out with the chat template."""
        template = self._template(tools)
        return str(
            self.loaded.apply_chat_template(messages, tools=tools, chat_template=template, tokenize=False, **options)
        )

    def marked_spans(self, messages: list[Any], tools: Any) -> list[tuple[int, int]] | None:
        """Give the characters of the assistant's turns in `chat`, if the template marks those itself."""
        from transformers.utils.chat_template_utils import render_jinja_template

        if not re.search(r"\{%-?\s*generation\s*-?%\}", template := self._template(tools)):
            return None
        options = {"chat_template": template, "return_assistant_tokens_mask": True, **self.loaded.special_tokens_map}
        rendered: Any = render_jinja_template([messages], tools, **options)
        return list(rendered[1][0])

    def _template(self, tools: Any) -> str:
        if not self.loaded.chat_template:
            raise BbpError(
                f"The text holds conversations, and the tokenizer of {self.source} has no chat template."
                f" Name one that has with {option('tokenizer')}, such as that of the model's chat version."
            )
        return _with_fixed_date(self.loaded.get_chat_template(tools=tools))

    def render(self, conversations: Conversations) -> str:
        """Write conversations out with the chat template. Where every window gets a BOS, the template's is left out."""
        opening = "".join(self.loaded.convert_ids_to_tokens(list(self.opening)))
        texts = []
        for item in conversations.items:
            conversation = json.loads(item.json)
            try:
                text = self.chat(conversation["messages"], conversation.get("tools"))
            except BbpError:
                raise
            except Exception as error:  # a template may raise anything
                raise BbpError(
                    f"The chat template of {self.source} refuses a conversation in {conversations.source}"
                    f" ({first_line(error)[:120]}). Mend or remove the one that begins {item.json[:100]}"
                ) from None
            texts.append(text.removeprefix(opening))
        return SEPARATOR.join(texts)


@cache
def _with_fixed_date(template: str) -> str:
    """Fix the date in a template that writes today's into the prompt, which would change the windows every day."""
    return _TODAY.sub(lambda call: json.dumps(TEMPLATE_DATE.strftime(call[2])), template)
