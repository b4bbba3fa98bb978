"""The types and definitions that several packages share. Nothing here imports the rest of bbp."""
