"""The operators' definitions, one to a module; and sparse tensors' coordinates and rulebooks as data.

A definition (`operator.Operator`) has the operands, a *problem* class that validates a call's shapes, a float64
reference and test samples. A problem's *spec* is the problem without its sizes. In shapes, N is the batch, C and M the
input and output channels, G the offset groups, and P the output pixels.
"""
