"""The command line."""

from nanovllm.cli.commands import main

__all__ = ["main"]
