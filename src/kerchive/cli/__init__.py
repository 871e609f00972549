"""The `kerchive` command."""

from kerchive.cli.app import main

__all__ = ["main"]
