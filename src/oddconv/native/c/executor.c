/* The executor: a loop that gives the planner the memory and the threads that it asks for.
 *
 * kernels/cpu/runtime/executor.py is the same in Python. Every decision about sizes and tasks is the planner's.
 */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "plans.h"

enum { ALIGNMENT = 64 };

/* The start of each allocation. They form a list, so that all are released however the call ends. */
typedef struct Held {
    struct Held *earlier;
} Held;

typedef struct {
    const Node *node;
    Host *host;
    char *message;
    Held *held;
    int64_t *block;
} Call;

typedef struct {
    void (*task)(int64_t block, int64_t thread);
    int64_t *block;
} Launch;

__attribute__((format(printf, 2, 3))) static int fail(Call *call, const char *format, ...) {
    size_t used = strlen(call->message);
    va_list values;
    va_start(values, format);
    vsnprintf(call->message + used, MESSAGE_SIZE - used, format, values);
    va_end(values);
    return 0;
}

/* Memory on a cache line, in whole lines, for `count` parts of `bytes` each. */
static void *allocate(Call *call, int64_t count, int64_t bytes) {
    int64_t size;
    Held *held = NULL;
    if (!__builtin_mul_overflow(count, bytes, &size) && size >= 0 && size < INT64_MAX / 2) {
        held = call->host->allocate(call->host, ((size_t)size + 2 * ALIGNMENT - 1) & -(size_t)ALIGNMENT);
    }
    if (!held) {
        fail(call, "there is no memory for %.0f bytes", (double)count * (double)bytes);
        return NULL;
    }
    held->earlier = call->held;
    call->held = held;
    return (void *)(((uintptr_t)held + ALIGNMENT) & -(uintptr_t)ALIGNMENT);
}

static void release_latest(Call *call) {
    Held *held = call->held;
    call->held = held->earlier;
    call->host->release(call->host, held);
}

static int start(Call *call) {
    const Node *node = call->node;
    int64_t *block = call->block = allocate(call, (int64_t)node->words, sizeof *block);
    char *room = block ? allocate(call, 1, node->room) : NULL;
    if (!room) return 0;
    memcpy(block, node->block, node->words * sizeof *block);
    block[TEAM] = call->host->threads;
    block[FREE] = (int64_t)room;
    block[END] = (int64_t)room + node->room;
    for (const Tensor *input = node->inputs; input && input < node->inputs + node->input_count; input++) {
        Array array;
        if (!call->host->input(call->host, input->number, &array)) return fail(call, "%s is missing", input->name);
        if (array.dtype != input->dtype) {
            return fail(call, "%s must have ONNX's type %d, got %d", input->name, input->dtype, array.dtype);
        }
        if (array.rank != input->rank || array.rank > MAX_RANK) {
            return fail(call, "%s must have %zu axes, got %zu", input->name, input->rank, array.rank);
        }
        block[input->address] = (int64_t)array.data;
        for (size_t axis = 0; axis < array.rank; axis++) block[input->shape[axis]] = array.shape[axis];
    }
    return 1;
}

static int make_output(Call *call, const Tensor *output) {
    Array array = {.rank = output->rank};
    for (size_t axis = 0; axis < output->rank && axis < MAX_RANK; axis++) {
        array.shape[axis] = call->block[output->shape[axis]];
    }
    if (array.rank > MAX_RANK || !call->host->output(call->host, output->number, &array)) {
        return fail(call, "its %s cannot be allocated", output->name);
    }
    if (array.dtype != output->dtype) {
        return fail(call, "its %s must have ONNX's type %d, got %d", output->name, output->dtype, array.dtype);
    }
    call->block[output->address] = (int64_t)array.data;
    return 1;
}

static void take_seat(void *argument, size_t seat) {
    Launch *launch = argument;
    launch->task((int64_t)launch->block, (int64_t)seat);
}

/* Seats take over each other's tasks, so they need not run at the same time. */
static int run_launch(Call *call) {
    int64_t *block = call->block;
    int64_t seats = block[THREADS];
    Launch launch = {(void (*)(int64_t, int64_t))((const int64_t *)block[LAUNCHES])[2 * block[SUBJECT]], block};
    int64_t *claimed = allocate(call, seats, LINE * sizeof *claimed);
    void *scratch = claimed ? allocate(call, seats, block[SCRATCH_STEP]) : NULL;
    if (!scratch) return 0;
    memset(claimed, 0, (size_t)seats * LINE * sizeof *claimed);
    block[CLAIMED] = (int64_t)claimed;
    block[SCRATCH] = (int64_t)scratch;
    if (seats == 1) {
        take_seat(&launch, 0);
    } else if (!call->host->in_parallel(call->host, take_seat, (size_t)seats, &launch)) {
        return fail(call, "its threads cannot start");
    }
    release_latest(call);
    release_latest(call);
    return 1;
}

static int report(Call *call, const Failure *failure) {
    const char *text = failure->message;
    const char *gap;
    for (size_t i = 0; i < failure->count && (gap = strstr(text, "{}")); i++, text = gap + 2) {
        fail(call, "%.*s%" PRId64, (int)(gap - text), text, call->block[failure->values[i]]);
    }
    return fail(call, "%s", text);
}

static int serve(Call *call) {
    int64_t *block = call->block;
    switch (block[ANSWER]) {
    case ALLOCATE:
        block[block[SUBJECT]] = (int64_t)allocate(call, 1, block[AMOUNT]);
        return block[block[SUBJECT]] != 0;
    case OUTPUT:
        return make_output(call, call->node->results + block[SUBJECT]);
    case LAUNCH:
        return run_launch(call);
    default:
        return report(call, call->node->failures + block[SUBJECT]);
    }
}

int execute(const Node *node, Host *host, char *message) {
    Call call = {node, host, message, NULL, NULL};
    snprintf(message, MESSAGE_SIZE, "oddconv: %s: ", node->label);
    int fine = start(&call);
    while (fine) {
        built_model.advance((int64_t)call.block);
        if (call.block[ANSWER] == DONE) break;
        fine = serve(&call);
    }
    while (call.held) release_latest(&call);
    return fine;
}
