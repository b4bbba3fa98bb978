"""Texts, answers and tasks: from what the user names to what is tokenized."""
