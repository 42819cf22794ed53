"""The name under which the second release pickled a tensor's features."""

from oddconv.torch.minkowski.pickles import unwrapped_features as Features

__all__ = ["Features"]
