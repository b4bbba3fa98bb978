"""From a checkpoint's files to a model: its weights, adapters, and streaming from disk."""
