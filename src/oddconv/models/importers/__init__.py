"""Readers that turn ONNX files, vendor dialects and Paddle models into standard ONNX plus `oddconv` nodes."""
