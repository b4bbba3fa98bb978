"""The outcome of a numerical check, and what to say when one fails."""

from collections.abc import Iterable
from dataclasses import dataclass

from bbp.core.errors import CheckpointError


@dataclass(frozen=True)
class Check:
    """A numerical check. It passes where `value` is at most `bound`, so never on NaN."""

    name: str
    value: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.value <= self.bound


_FAILURES = {
    "finite_logits": "its logits are not finite",
    "finite_residual": "its residual stream overflows",
    "finite_metrics": "a metric is infinite, because the next token has a logit of -inf, or one does in only one pass",
    "fast_engine": "bbp's numbers disagree with a plain hooked forward",
    "repeated_pass": "a repeated pass differs enough to change the results",
    "identity": "handing on a block's own output changed the predictions",
}


def require_passed(checks: Iterable[Check], dtype: str, *, is_saved: bool = True) -> None:
    """Raise for the first check that failed. The cure depends on whether the weights came from saved files."""
    for check in checks:
        if check.passed:
            continue
        if check.name in ("repeated_pass", "identity"):
            cure = "The model must give the same output each time, so turn off any randomness that eval mode leaves on."
        elif check.name == "fast_engine":
            cure = "Run bbp check to test this installation."
        elif dtype != "float32" and not is_saved:
            cure = f"The model has diverged, or overflows in {dtype}."
        elif dtype != "float32":
            cure = "Measure the whole trajectory again with --dtype float32, under a new --trajectory or --db."
        elif check.name == "finite_metrics":
            cure = "Use a text without the tokens that the model masks."
        else:
            cure = "That is so even in float32, so the model has diverged or is damaged."
        what = _FAILURES.get(check.name, "a numerical error is over its bound")
        size = "" if check.name.startswith("finite") else f" ({check.value:.3g}; at most {check.bound:g})"
        raise CheckpointError(f"The {check.name} check failed: {what}{size}. {cure}")
