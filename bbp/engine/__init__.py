"""Measuring: the only package that imports torch."""

import os

# Huge pages for large tensors make reading and packing weights cheaper. torch reads this once.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
