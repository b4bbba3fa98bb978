"""Moving measurements between files: import, merge and compare."""
