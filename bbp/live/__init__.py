"""Measuring models that are in memory: once with `bbp.profile`, or during training with `bbp.Monitor`."""
