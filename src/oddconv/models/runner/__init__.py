"""Running a graph: our nodes on our kernels, and every run of standard nodes on ONNX Runtime."""
