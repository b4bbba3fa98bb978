"""Block-bypass profiles across a language model's training checkpoints."""

__version__ = "0.1.0"
