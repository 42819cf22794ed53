"""From an operator's definition to a PyTorch op: registration, autograd, memory, and PyTorch's private names."""
