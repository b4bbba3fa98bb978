"""What to measure: study files, checkpoints, text and windows."""
