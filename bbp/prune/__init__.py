"""`bbp prune`: searching for blocks to drop, repairing the gaps, and exporting the smaller model."""
