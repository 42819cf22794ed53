"""Helpers for any ONNX graph: querying and editing it, building nodes, and running it on ONNX Runtime."""
