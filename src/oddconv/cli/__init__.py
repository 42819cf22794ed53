"""The `oddconv` command."""

from oddconv.cli.app import main

__all__ = ["main"]
