"""The questions that bbp answers from stored measurements, and the runner that computes them. None imports torch."""
