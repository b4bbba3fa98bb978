"""Launcher: `python cli.py` is `bbp` in a checkout."""

from bbp.cli import main

if __name__ == "__main__":
    main(prog_name="bbp")
