"""Measuring saved checkpoints: planning, cutting windows, loading, measuring, and the commands built on those."""
