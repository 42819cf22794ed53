"""Calling any row of the signature table by name, with PaddlePaddle's inputs and attributes."""

from oddconv.by_name.binding import call

__all__ = ["call"]
