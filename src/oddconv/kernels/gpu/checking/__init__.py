"""No Triton kernel is trusted until it has given the fallback's result on this kind of card.

`variants` notes which compiled forms of kernels a call has launched, and keeps the verdicts on them. When a call has
launched one that has no verdict, `check` runs the same layer on a small sample from `samples`, and `comparison` holds
the result against the fallback's. A wrong result sends the layer to the fallback before the caller sees it.
"""
