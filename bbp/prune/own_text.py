"""The text that a model writes for its own pruning: conversations, or without a chat template plain text.

Calibrating on a model's own text follows Ji et al. (arXiv:2410.17711).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from bbp.core.windows import Items, Window
from bbp.inputs.data.items import ItemTexts
from bbp.measure.writing import Prompt, Writer

CHOOSING_REPLIES = 24
REPORTED_REPLIES = 48
ROUND = 64  # prompts that are replied to before the tokens are counted
MOST_USES = 4  # of each of the user's prompts, in the text that repairs are fitted on
REPLY_TEMPERATURE = 0.7
# Left to itself, a small model ends only one reply in five within 128 tokens, and a repair would hardly see an end.
WORDINGS = ("In one sentence: {}", "{}")


@dataclass(frozen=True)
class OwnText:
    """Writes the windows of each role. Where `given` has no prompts, the model samples those too.

    A reply has `limit` tokens.
    """

    writer: Writer
    limit: int
    seed: int

    def selection(self, size: int, given: ItemTexts) -> Items:
        """Sample replies to choose the blocks on. Of a chat model's, only those that end show what ending needs."""
        with self.writer.loaded():
            windows = self._sampled(self._prompts(given, 2 * size if self.writer.is_chat else size, 0, 0), 0)
        ended = [x for x in windows if self.writer.is_chat and self.writer.has_stopped(x)]
        return self._items((ended if len(ended) > 1 else windows)[:size])

    def report(self, size: int, given: ItemTexts) -> Items:
        """Write the replies to report on. A chat model's are greedy, so that the pruned model's can be compared."""
        with self.writer.loaded():
            prompts = self._prompts(given, size, 1, 0)
            return self._items(
                self.writer.replies(prompts, self.limit) if self.writer.is_chat else self._sampled(prompts, 1)
            )

    def fitting(self, tokens: int, given: ItemTexts) -> Items:
        windows: list[Window] = []
        with self.writer.loaded():
            for number in count(2):
                prompts = self._prompts(given, ROUND, number, len(windows))
                windows += self._sampled(prompts, number)
                if not prompts or sum(x.longest for x in windows) >= tokens:
                    break
        return self._items(windows)

    def _prompts(self, given: ItemTexts, size: int, number: int, used: int) -> list[Prompt]:
        if rows := list(given.rows):
            return list(map(self.writer.tokens_of, (rows * (MOST_USES if number > 1 else 1))[used : used + size]))
        if self.writer.is_chat:
            return self.writer.own_prompts(size, self.seed + number, WORDINGS)
        return [self.writer.first_tokens] * size

    def _sampled(self, prompts: Sequence[Prompt], number: int) -> list[Window]:
        temperature = REPLY_TEMPERATURE if self.writer.is_chat else 1
        return self.writer.replies(prompts, self.limit, temperature, self.seed + number)

    def _items(self, windows: Sequence[Window]) -> Items:
        return Items.of("answers", self.seed, range(1, len(windows) + 1), windows)
