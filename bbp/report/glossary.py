"""The report's own words, for a reader who has not seen the docs."""

from bbp.core.estimates import FEW_RUNS

TERMS = {
    "Trajectory, run": "A trajectory is one model's checkpoints in training order. It may have several runs, which are"
    " trainings with different seeds.",
    "Text, window": "A text, also called a domain, is what the model is tested on. The model reads short passages of"
    " it, called windows, and predicts the next token at each position.",
    "Window counts": "The results for each single window, from which a run's intervals are drawn. Imported"
    " measurements may have only their total.",
    "Profile, order": "A profile is every block's response at one checkpoint. The order, or ranking, sorts the blocks"
    " by it. The mean profile is the average over runs.",
    "Change": "A block's response at the last checkpoint minus that at the first. “Early” and “final” mean the two"
    " checkpoints that are compared.",
    "Update": "What a block adds to the residual stream. Its relative size (missing-update size, r_nat) is its root"
    " mean square (RMS) over that of the stream after the block.",
    "Perturbation": "A change that bbp makes to the stream after a block. Except in the controls, it removes part or"
    " all of the block's update, so that the size is the same at both checkpoints.",
    "Other metrics": "The KL and Jensen-Shannon (JS) divergences say how far the predicted distribution moves. The NLL"
    " increase is the rise in the loss, and the margin loss is how much of its lead the top token loses.",
    "Rises, falls, tentative": "An answer says “rises by” or “falls by” only if the 95% interval excludes zero. It"
    f" adds “probably” or “tentative” if that interval rests on fewer than {FEW_RUNS} runs.",
}
