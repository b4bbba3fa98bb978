"""Finding checkpoints, putting them in training order, fetching them and reading their files."""
