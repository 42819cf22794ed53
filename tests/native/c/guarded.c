/* Runs a library's nodes with no ONNX Runtime, and with a forbidden page hard against every piece of memory.
 *
 * Standard input has the cases, as guarded.py writes them. Each gets a line: "ok", "refused: MESSAGE" or "fault: WHAT".
 */
#define _GNU_SOURCE
#include <assert.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* The executor calls the planner through `watched_advance`. */
#define built_model watched_model
#include "executor.c"
#undef built_model
extern const Model built_model;

enum { MOST_BYTES = 64 << 20, MOST_TENSORS = 32, MOST_BLOCKS = 4096, SEATS = 3, SECONDS = 30 };

/* How a case is run. The first two give the executor no room, so that each temporary is an allocation. */
typedef enum { GUARD_BEHIND, GUARD_AHEAD, AS_BUILT, MODES } Mode;

/* Pages: a guard, the executor's list entry, the data, a guard. */
typedef struct {
    char *start;
    size_t length;
    char *data;
    size_t bytes;
} Block;

static size_t page;
static Mode mode;
static const Node *node;
static size_t input_count, held_count;
static Array given[MOST_TENSORS];
static Block inputs[MOST_TENSORS], outputs[MOST_TENSORS], held[MOST_BLOCKS];
static int64_t shift;            /* of the inputs' addresses, in bytes */
static int64_t requests, denied; /* the request of that number fails */

static size_t bytes_of(const Array *array) {
    static const size_t items[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8}; /* by ONNX's number */
    double bytes = (double)items[array->dtype];
    for (size_t axis = 0; axis < array->rank && axis < MAX_RANK; axis++) bytes *= (double)array->shape[axis];
    return bytes < 0 || bytes > MOST_BYTES ? MOST_BYTES + 1 : (size_t)bytes;
}

/* Each mode has other rubbish in new memory, so a result that depends on it differs among them. */
static Block guarded(size_t bytes) {
    size_t pages = (bytes + page - 1) & -page;
    Block block = {mmap(NULL, pages + 3 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), pages + 3 * page, 0, bytes};
    assert(block.start != MAP_FAILED);
    block.data = block.start + 2 * page;
    mprotect(block.data, pages, PROT_READ | PROT_WRITE);
    memset(block.data, (int[]){0xFF, 0x7E, 0}[mode], pages);
    if (mode != GUARD_AHEAD) block.data += pages - bytes;
    return block;
}

static void drop(Block *block) {
    if (block->start) munmap(block->start, block->length);
    *block = (Block){0};
}

/* The executor keeps its list just ahead of the data, where only it may reach. */
static void open_entries(int access) {
    for (size_t i = 0; i < held_count; i++) mprotect(held[i].start + page, page, access);
}

static void watched_advance(int64_t address) {
    int64_t *block = (int64_t *)address;
    open_entries(PROT_NONE);
    built_model.advance(address);
    open_entries(PROT_READ | PROT_WRITE);
    if (block[ANSWER] == LAUNCH) block[THREADS] = block[TEAM]; /* however small the launch is */
}

const Model watched_model = {.advance = watched_advance};

static int lend_input(Host *host, size_t number, Array *array) {
    if (number >= input_count) return 0;
    *array = given[number];
    array->data = inputs[number].bytes || mode == GUARD_AHEAD ? inputs[number].data + shift : NULL;
    return 1;
}

static int lend_output(Host *host, size_t number, Array *array) {
    assert(number < node->output_count && !outputs[number].start);
    for (const Tensor *result = node->results; !array->dtype; result++) {
        if (result->number == number) array->dtype = result->dtype;
    }
    for (size_t axis = 0; axis < array->rank; axis++) {
        if (array->shape[axis] < 0) return 0;
    }
    if (requests++ == denied || bytes_of(array) > MOST_BYTES) return 0;
    outputs[number] = guarded(bytes_of(array));
    array->data = outputs[number].bytes || mode == GUARD_AHEAD ? outputs[number].data : NULL;
    return 1;
}

/* The executor asks for a line more than it needs, and starts its data on the next line after its list entry. */
static void *lend_memory(Host *host, size_t bytes) {
    if (requests++ == denied || bytes > MOST_BYTES) return NULL;
    assert(held_count < MOST_BLOCKS);
    Block *block = &held[held_count++];
    *block = guarded(bytes - ALIGNMENT);
    mprotect(block->start + page, page, PROT_READ | PROT_WRITE);
    return block->data - sizeof(Held);
}

static void take_back(Host *host, void *memory) {
    assert(held_count && memory == held[held_count - 1].data - sizeof(Held));
    drop(&held[--held_count]);
}

/* The seat whose scratch lies against the guard goes first, and so does every task. */
static int lend_threads(Host *host, void (*run)(void *, size_t), size_t seats, void *argument) {
    if (requests++ == denied) return 0;
    open_entries(PROT_NONE);
    for (size_t turn = 0; turn < seats; turn++) run(argument, mode == GUARD_AHEAD ? turn : seats - 1 - turn);
    open_entries(PROT_READ | PROT_WRITE);
    return 1;
}

typedef struct {
    int done;
    uint64_t digest; /* of the outputs */
    char message[MESSAGE_SIZE];
} Outcome;

static Outcome run_once(Mode chosen, int64_t denial) {
    mode = chosen;
    denied = denial;
    requests = 0;
    for (size_t i = 0; i < input_count; i++) {
        inputs[i] = guarded(bytes_of(given + i));
        memcpy(inputs[i].data, given[i].data, inputs[i].bytes);
        mprotect(inputs[i].start + 2 * page, inputs[i].length - 3 * page, PROT_READ);
    }
    Node copy = *node;
    if (mode != AS_BUILT) copy.room = 0;
    Host host = {lend_input, lend_output, lend_memory, take_back, lend_threads, mode == AS_BUILT ? 1 : SEATS};
    Outcome outcome = {0};
    outcome.done = execute(&copy, &host, outcome.message);
    assert(!held_count);
    assert(outcome.done || strstr(outcome.message, node->label));
    for (size_t i = 0; i < node->output_count; i++) {
        assert(!outcome.done || outputs[i].start);
        for (size_t at = 0; outcome.done && at < outputs[i].bytes; at++) {
            outcome.digest = outcome.digest * 1000003 + (unsigned char)outputs[i].data[at];
        }
        drop(outputs + i);
    }
    for (size_t i = 0; i < input_count; i++) drop(inputs + i);
    return outcome;
}

static const char *fault_of(const Outcome *first, int starve) {
    int64_t asked = requests;
    for (Mode other = GUARD_AHEAD; other < MODES; other++) {
        Outcome outcome = run_once(other, -1);
        if (outcome.done && first->done && outcome.digest != first->digest) {
            return "the result depends on the threads, or on what new memory holds";
        }
    }
    for (int64_t denial = 0; starve && denial < asked; denial++) {
        if (run_once(GUARD_BEHIND, denial).done) return "it took no notice of a failed request";
    }
    return NULL;
}

static int64_t next_word(void) {
    int64_t word;
    return fread(&word, sizeof word, 1, stdin) ? word : -1;
}

int main(void) {
    page = (size_t)sysconf(_SC_PAGESIZE);
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (int64_t number; (number = next_word()) >= 0;) {
        node = built_model.nodes + number;
        int starve = (int)next_word();
        shift = next_word();
        input_count = (size_t)next_word();
        for (Array *array = given; array < given + input_count; array++) {
            array->dtype = (int)next_word();
            array->rank = (size_t)next_word();
            for (size_t axis = 0; axis < array->rank; axis++) {
                int64_t length = next_word(); /* 1, for an axis too many */
                if (axis < MAX_RANK) array->shape[axis] = length;
            }
            array->data = malloc(bytes_of(array) + 1);
            assert(fread(array->data, 1, bytes_of(array), stdin) == bytes_of(array));
        }
        alarm(SECONDS);
        Outcome first = run_once(GUARD_BEHIND, -1);
        const char *fault = fault_of(&first, starve);
        if (fault) printf("fault: %s\n", fault);
        else if (first.done) puts("ok");
        else printf("refused: %s\n", first.message);
        for (size_t i = 0; i < input_count; i++) free(given[i].data);
    }
}
