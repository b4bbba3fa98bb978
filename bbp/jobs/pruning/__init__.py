"""The parts of `bbp prune`."""
