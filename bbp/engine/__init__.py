"""Measuring a model in memory: token ids go in, and arrays come out. The entry point is `profiler.profiling`."""
