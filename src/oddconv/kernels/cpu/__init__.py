"""CPU kernels, compiled by Numba for the machine that runs them.

A kernel has two halves. A *task* is a compiled function `task(v, job, index[, scratch])` that computes one numbered
piece of the output. A `Bound` class, in plain Python, chooses tile sizes and records the launches of its tasks in a
`Program`. These names recur:

    v        the `Variant`: compile-time constants, such as the dtype and the vector's lanes
    p        outside a task, the problem from `oddconv.ops`: shapes and attributes
    job      a NamedTuple of the pointers and sizes that all tasks of a launch share
    scratch  a NamedTuple of buffers that belong to the running thread
    step     a stride in memory, in elements; "stride" is kept for the convolution's
    tap      one position of the convolution's window
    work     a cost in multiply-adds, which decides how many threads are used
    late     known only when the kernel runs, as a row count is

`-(-a // b)` is division rounded up, and `left & left - 1` clears the lowest set bit of a mask.
"""
