"""Running compiled kernels: threads, memory, and what the processor offers."""
