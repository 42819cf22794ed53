"""Building a model into an ONNX Runtime custom-op library, which needs no Python.

    model -> `graph` -> the built model, and a plan for each of our nodes
    plans -> `objects` (their tasks, and the planner) and `tables` (their words and weights) -> `linking` -> the library

`example` writes a C++ program for it, and `folder` puts the files in place. The C in `c` is the same for every
model: an executor for the planner's answers, and ONNX Runtime's glue.
"""
