"""Weightless deformable aggregation: the core of DCNv3 and DCNv4."""
