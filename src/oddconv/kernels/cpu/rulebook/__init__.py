"""Building rulebooks, and what the sparse kernels derive from them."""
