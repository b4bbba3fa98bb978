"""The sizes of a model and of its numbers."""

from dataclasses import dataclass

DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


@dataclass(frozen=True)
class Shape:
    """The sizes of a model, known from its configuration alone. Weights count parameters."""

    blocks: int
    width: int
    vocabulary: int
    context: int | None
    weights: int
    block_weights: int  # of the largest block
    outer_weights: int  # of all that is outside the blocks
    heads: int = 0
    grouped_queries: bool = False  # it has fewer key heads than query heads
    eager_attention: bool = False
    possible_bos: int | None = None  # the token that the model may expect before a text
    image_blocks: tuple[int, ...] = ()  # those that never run on text
