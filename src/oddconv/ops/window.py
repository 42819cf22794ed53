"""The path under which earlier releases' pickled sparse tensors name `Window`."""

from oddconv.base.window import Window

__all__ = ["Window"]
