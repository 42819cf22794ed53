"""The planner: a compiled function that carries out a plan's instructions, until it needs something of its executor.

All of a call's state is in its *block* of 64-bit words: the tasks' header, the planner's, and a *place* for each
number of the plan. An instruction is five words: what to do, a target, and the places of three operands.

`advance` computes sizes, checks them, hands out memory from the block's *room*, and runs the launches that need one
thread, or have an OpenMP team or workers that are awake. It returns with one of these in `ANSWER`, and the next call
goes on from there.

    DONE
    ALLOCATE   Put the address of `AMOUNT` bytes, on a cache line and for the rest of the call, at the place `SUBJECT`.
    OUTPUT     Make output number `SUBJECT`, and put its address at its place.
    LAUNCH     Run launch number `SUBJECT`, which costs `AMOUNT`. The header has its `JOB`, `COUNT`, `THREADS` and
               `SCRATCH_STEP`.
    FAIL       Report failure number `SUBJECT`.

`oddconv/native/c/executor.c` is the other executor, and gets these numbers from here.
"""

from typing import Any

from llvmlite import ir
from numba import types

from oddconv.base.sizes import LARGEST, OPERATIONS
from oddconv.kernels.cpu.compiler.native import I32, I64, Int64s, call_c, int32s_at, int64s_at, intrinsic
from oddconv.kernels.cpu.compiler.tasks import CLAIMED, COUNT, HEADER, JOB, LINE, NUMBER, SCRATCH, SCRATCH_STEP, THREADS
from oddconv.kernels.cpu.compiler.translate import inline
from oddconv.kernels.cpu.runtime.workers import awake, lead

# The planner's header. LAUNCHES points to each launch's function, or 0 if that is not loaded yet, and its job.
# The room runs from FREE to END. A launch gets a thread for each THREAD_WORK, up to TEAM.
CODE, LAUNCHES, STAGE, FREE, END, TEAM, THREAD_WORK, ANSWER, SUBJECT, AMOUNT = range(HEADER, HEADER + 10)
# PATIENCE is the work that it may still launch by itself. The other three may be null: OpenMP's `GOMP_parallel`
# and `omp_get_thread_num`, and the board of our own `workers`.
PATIENCE, PARALLEL, THREAD_NUMBER, BOARD = range(HEADER + 10, HEADER + 14)
PLACES = HEADER + 14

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


@intrinsic
def _on_whole_team(parallel: Any, function: Any, block: Any) -> Any:
    """Call `GOMP_parallel` for a team of the default size. `threads` says why no smaller one will do."""
    kind = ir.FunctionType(ir.VoidType(), [I64, I64, I32, I32]).as_pointer()

    def emit(builder: Any, parallel: Any, function: Any, block: Any) -> None:
        builder.call(builder.inttoptr(parallel, kind), [function, block, I32(0), I32(0)])

    return types.none, emit


@inline
def _try_launch(address: int, function: int, work: int) -> bool:
    """Run the launch that the header describes, unless it needs the executor's threads or memory."""
    block = int64s_at(address)
    threads = block[THREADS]
    if not function or work >= block[PATIENCE]:
        return False
    if threads > 1 and not block[PARALLEL] and not (block[BOARD] and awake(block[BOARD]) >= threads - 1):
        return False
    counts = 8 * LINE * threads if threads > 1 else 0
    if block[SCRATCH_STEP] > (block[END] - block[FREE] - counts) // threads:
        return False
    block[PATIENCE] -= work
    block[CLAIMED] = block[FREE]
    block[SCRATCH] = block[FREE] + counts
    if threads == 1:
        call_c(function, address, 0)
        return True
    for thread in range(threads):
        int64s_at(block[CLAIMED])[thread * LINE] = 0
    if not block[PARALLEL]:
        lead(block[BOARD], function, address, threads - 1)
        return True
    block[NUMBER] = block[THREAD_NUMBER]
    _on_whole_team(block[PARALLEL], function, address)
    block[NUMBER] = 0
    return True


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
                block[SCRATCH_STEP] = block[instruction[4]]
                if not _try_launch(address, launch[0], b):
                    return _answer(block, LAUNCH, target, b)
        elif kind != FAIL or not a:
            return _answer(block, kind, target, 0)
