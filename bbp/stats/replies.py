"""Judging a written reply by its tokens."""

from collections.abc import Collection, Sequence

RUN = 4  # tokens


def stops(reply: Sequence[int], ends: Collection[int]) -> bool:
    return bool(reply) and reply[-1] in ends


def loops(reply: Sequence[int]) -> bool:
    """Say whether at least half of a reply's runs of four tokens have occurred earlier in it."""
    runs = [tuple(reply[start : start + RUN]) for start in range(len(reply) - RUN + 1)]
    return bool(runs) and 2 * len(set(runs)) <= len(runs)
