"""Models from files: importers, graph passes, the runner, and conversion to standard ONNX.

The names below load on first use, so that `oddconv.models.nodes` imports neither onnx nor onnxruntime.
"""
