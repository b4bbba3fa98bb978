"""Reading a training step from a checkpoint's name."""

import re


def step_in_name(name: str) -> int | None:
    """500 for checkpoint-500, step500, iter_0000500 or 500; 14,000 for step14k."""
    for word in ("steps?", "iter(?:ation)?|checkpoint|ckpt", "epoch"):
        if found := re.search(
            rf"(?<![a-z])(?:global)?(?:{word})[-_=]?([0-9]{{1,15}})(k(?![a-z]))?(?![0-9]|\.[0-9])",
            name.lower(),
        ):
            return int(found[1]) * (1000 if found[2] else 1)
    return int(name) if re.fullmatch("[0-9]{1,15}", name) else None
