"""`python -m bbp`, which is also how torchrun starts bbp."""

from bbp.cli import main

main(prog_name="bbp")
