"""`python -m rlhf_run SCRIPT FLAGS`, which is how torchrun starts the runner."""

from .command import cli

cli()
