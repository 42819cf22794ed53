/* A model's plans, as tables.py writes them, and the executor that carries one out.
 *
 * A "place" is an index into a call's block of words. kernels/cpu/runtime/planner.py describes the block, and
 * numbers.h has its numbers.
 */
#include <stddef.h>
#include <stdint.h>

#include "numbers.h"

enum { MAX_RANK = 8, MESSAGE_SIZE = 1024 };

typedef struct {
    const char *name;
    int dtype;            /* ONNX's number for it */
    size_t number;        /* among the node's inputs or outputs */
    int64_t address;      /* a place */
    size_t rank;
    const int64_t *shape; /* places */
} Tensor;

typedef struct {
    const char *message; /* with {} for each value */
    size_t count;
    const int64_t *values; /* places */
} Failure;

typedef struct {
    const char *label;
    size_t words;
    const int64_t *block;
    int64_t room; /* bytes that most calls need for temporaries and scratch */
    size_t input_count;
    const Tensor *inputs;
    size_t output_count;
    const Tensor *results; /* by the planner's number, which may differ from the output's */
    const Failure *failures;
} Node;

typedef struct {
    int64_t identity;
    void (*advance)(int64_t block);
    size_t node_count;
    const Node *nodes;
    size_t op_count;
    const char *const *op_types;
} Model;

extern const Model built_model;

/* A tensor of the host's. */
typedef struct {
    void *data;
    int dtype;
    size_t rank;
    int64_t shape[MAX_RANK]; /* filled only if the rank fits */
} Array;

/* What the executor needs of whoever runs the graph. Those that return an int return 0 if they fail. */
typedef struct Host Host;
struct Host {
    int (*input)(Host *host, size_t number, Array *array);
    int (*output)(Host *host, size_t number, Array *array); /* of the array's shape; it sets the data and dtype */
    void *(*allocate)(Host *host, size_t bytes);            /* NULL if it fails */
    void (*release)(Host *host, void *memory);
    int (*in_parallel)(Host *host, void (*run)(void *argument, size_t seat), size_t seats, void *argument);
    int64_t threads;
};

/* Run a node. Returns 0 if it fails, with the reason in `message`, which has MESSAGE_SIZE bytes. */
int execute(const Node *node, Host *host, char *message);

/* The instructions that the kernels need and this processor lacks, or NULL. */
const char *missing_instructions(void);
