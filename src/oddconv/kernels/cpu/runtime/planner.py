"""The planner: a compiled function that carries out a plan's instructions, until it needs something of its executor.

All of a call's state is in its *block* of 64-bit words: the tasks' header, the planner's, and a *place* for each
number of the plan. An instruction is five words: what to do, a target, and the places of three operands.

`advance` computes sizes, checks them, hands out memory from the block's *room*, and runs the launches that are too
small for a second thread. It returns with one of these in `ANSWER`, and the next call goes on from there.

    DONE
    ALLOCATE   Put the address of `AMOUNT` bytes, on a cache line and for the rest of the call, at the place `SUBJECT`.
    OUTPUT     Make output number `SUBJECT`, and put its address at its place.
    LAUNCH     Run launch number `SUBJECT`, which costs `AMOUNT`. The header has its `JOB`, `COUNT`, `THREADS` and
               `SCRATCH_STEP`.
    FAIL       Report failure number `SUBJECT`.

`oddconv/native/c/executor.c` is the other executor, and gets these numbers from here.
"""

from typing import Any

from numba import types

from oddconv.base.sizes import LARGEST, OPERATIONS
from oddconv.kernels.cpu.compiler.native import Int64s, call_c, int32s_at, int64s_at, intrinsic
from oddconv.kernels.cpu.compiler.tasks import COUNT, HEADER, JOB, SCRATCH, SCRATCH_STEP, THREADS
from oddconv.kernels.cpu.compiler.translate import inline

# The planner's header. LAUNCHES points to each launch's function, or 0 if that is not loaded yet, and its job.
# The room runs from FREE to END. A launch gets a thread for each THREAD_WORK, up to TEAM.
CODE, LAUNCHES, STAGE, FREE, END, TEAM, THREAD_WORK, SMALL_WORK, ANSWER, SUBJECT, AMOUNT = range(HEADER, HEADER + 11)
PLACES = HEADER + 11

# Instructions: the formulas' operations, and then the steps. Those that an executor may be asked for are answers too.
ADD, MULTIPLY, DIVIDE, REMAINDER, LEAST, MOST, LESS, EQUAL, BOTH, EITHER, KEEP = range(11)
BIT_LENGTH, POWER_OF_TWO, CAPPED_PRODUCT = range(11, len(OPERATIONS))
READ_32, READ_64, WRITE, SKIP, ALLOCATE, OUTPUT, LAUNCH, FAIL, DONE = range(len(OPERATIONS), len(OPERATIONS) + 9)
INSTRUCTION = 5  # words

OVERFLOW = 0  # the number of the failure that every plan has


@intrinsic
def _sum_overflows(a: Any, b: Any) -> Any:
    return types.boolean, lambda builder, a, b: builder.extract_value(builder.sadd_with_overflow(a, b), 1)


@intrinsic
def _product_overflows(a: Any, b: Any) -> Any:
    return types.boolean, lambda builder, a, b: builder.extract_value(builder.smul_with_overflow(a, b), 1)


@inline
def _is_undefined(operation: int, a: int, b: int) -> bool:
    if operation == ADD:
        return bool(_sum_overflows(a, b))
    if operation == MULTIPLY:
        return bool(_product_overflows(a, b))
    if operation == POWER_OF_TWO:
        return not 0 <= a < 63
    return DIVIDE <= operation <= REMAINDER and (b == 0 or a < -LARGEST)


@inline
def _compute(operation: int, a: int, b: int) -> int:
    if operation == ADD:
        return a + b
    if operation == MULTIPLY:
        return a * b
    if operation == DIVIDE:
        return a // b
    if operation == REMAINDER:
        return a % b
    if operation == LEAST:
        return min(a, b)
    if operation == MOST:
        return max(a, b)
    if operation == LESS:
        return 1 if a < b else 0
    if operation == EQUAL:
        return 1 if a == b else 0
    if operation == BOTH:
        return a & b
    if operation == EITHER:
        return a | b
    if operation == KEEP:
        return a if b else 0
    if operation == POWER_OF_TWO:
        return 1 << a
    if operation == CAPPED_PRODUCT:
        return LARGEST if _product_overflows(a, b) else a * b
    length = 0
    while length < 63 and abs(a) >> length:
        length += 1
    return length


@inline
def _answer(block: Int64s, answer: int, subject: int, amount: int) -> None:
    block[ANSWER] = answer
    block[SUBJECT] = subject
    block[AMOUNT] = amount


def advance(address: int) -> None:
    block = int64s_at(address)
    while True:
        instruction = int64s_at(block[CODE]) + block[STAGE]
        block[STAGE] += INSTRUCTION
        kind = instruction[0]
        target = instruction[1]
        a = block[instruction[2]]
        b = block[instruction[3]]
        if kind < READ_32:
            if _is_undefined(kind, a, b):
                return _answer(block, FAIL, OVERFLOW, 0)
            block[target] = _compute(kind, a, b)
        elif kind == READ_32:
            block[target] = int32s_at(a)[0]
        elif kind == READ_64:
            block[target] = int64s_at(a)[0]
        elif kind == WRITE:
            int64s_at(a)[0] = b
        elif kind == SKIP:
            block[STAGE] = block[STAGE] if a else target
        elif kind == ALLOCATE:
            if a < 0:
                return _answer(block, FAIL, OVERFLOW, 0)
            if a >= block[END] - block[FREE]:
                return _answer(block, ALLOCATE, target, a)
            block[target] = block[FREE]
            block[FREE] += a + 63 & -64
        elif kind == LAUNCH:
            if a > 0:
                launch = int64s_at(block[LAUNCHES]) + 2 * target
                block[JOB] = launch[1]
                block[COUNT] = a
                block[THREADS] = max(min(a, b // block[THREAD_WORK], block[TEAM]), 1)
                block[SCRATCH] = block[FREE]
                block[SCRATCH_STEP] = block[instruction[4]]
                if b >= block[SMALL_WORK] or not launch[0] or block[SCRATCH_STEP] > block[END] - block[FREE]:
                    return _answer(block, LAUNCH, target, b)
                call_c(launch[0], address, 0)
        elif kind != FAIL or not a:
            return _answer(block, kind, target, 0)
