"""How two profiles differ, be they of two checkpoints, runs, models or recipes: the work behind `bbp diff`."""
