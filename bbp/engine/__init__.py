"""Measuring a model in memory: the only package that imports torch. Its entry point is `profiler.profiling`."""
