"""Arrays in, numbers out; no I/O. Inside this package NaN stands for "undefined"."""

# Each analysis, and what it answers.
QUESTIONS = {
    "persistence": "Does the ordering of blocks last through training?",
    "bootstrap": "How sure is that, given the sample of windows?",
    "concentration": "Do a few blocks hold most of the change?",
    "regions": "Is the change in shallow, middle or deep blocks?",
    "retention": "Do the top and bottom blocks stay the same?",
    "transfer": "Do the same blocks change on every domain?",
    "proxies": "Do cheap proxies rank the blocks as the bypass does?",
    "replicates": "Do independent runs change the same way?",
    "strata": "Does the response change at equal intact margins?",
    "matched": "Did the update grow, or the later blocks' sensitivity?",
    "propagation": "Where in the later blocks does a perturbation fare differently?",
    "prediction": "Do size and propagation predict the response?",
    "directions": "Is the natural direction damped more than others?",
    "summary": "What is typical over all trajectories and domains?",
}
