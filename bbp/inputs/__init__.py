"""Reading users' files: checkpoints, texts, study files and CSV files of measurements."""
