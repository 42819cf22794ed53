/* ONNX Runtime's side: registering the ops, and lending the executor its tensors, its arena and its threads.
 *
 * Every op takes any inputs and outputs. A node's attributes say which plan it is, and the executor checks the rest.
 */
#define _GNU_SOURCE
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "plans.h"
#include "runtime.h"

/* `ORT(api, Name)` is that function of the table `api`. */
#define DECLARE(index, result, name, parameters) \
    enum { name##_index = index };               \
    typedef result (*name##_type) parameters;
RUNTIME_FUNCTIONS(DECLARE)
#define ORT(api, name) ((name##_type)(api)[name##_index])

typedef struct {
    CustomOp op;
    const char *name;
} Op;

typedef struct {
    Function *api;
    const Node *node;
    void *memory_info;
    int64_t threads;
} Kernel;

typedef struct {
    Host host;
    Function *api;
    void *context;
    void *allocator;
} Run;

/* Whether a function of ONNX Runtime's succeeded. The executor words the error, with the node's name. */
static int fine(Function *api, Status *status) {
    if (status) ORT(api, ReleaseStatus)(status);
    return !status;
}

static int describe(Function *api, void *value, Array *array) {
    void *info;
    if (!value || !fine(api, ORT(api, GetTensorTypeAndShape)(value, &info))) return 0;
    int described = fine(api, ORT(api, GetTensorElementType)(info, &array->dtype)) &&
                    fine(api, ORT(api, GetDimensionsCount)(info, &array->rank)) &&
                    (array->rank > MAX_RANK || fine(api, ORT(api, GetDimensions)(info, array->shape, array->rank)));
    ORT(api, ReleaseTensorTypeAndShapeInfo)(info);
    return described && fine(api, ORT(api, GetTensorMutableData)(value, &array->data));
}

static int input(Host *host, size_t number, Array *array) {
    Run *run = (Run *)host;
    void *value = NULL;
    Status *status = ORT(run->api, KernelContext_GetInput)(run->context, number, &value);
    return fine(run->api, status) && describe(run->api, value, array);
}

static int output(Host *host, size_t number, Array *array) {
    Run *run = (Run *)host;
    void *value = NULL;
    Status *status = ORT(run->api, KernelContext_GetOutput)(run->context, number, array->shape, array->rank, &value);
    return fine(run->api, status) && describe(run->api, value, array);
}

static void *allocate(Host *host, size_t bytes) {
    Run *run = (Run *)host;
    void *memory = NULL;
    return fine(run->api, ORT(run->api, AllocatorAlloc)(run->allocator, bytes, &memory)) ? memory : NULL;
}

static void release(Host *host, void *memory) {
    Run *run = (Run *)host;
    fine(run->api, ORT(run->api, AllocatorFree)(run->allocator, memory));
}

static int in_parallel(Host *host, void (*take_seat)(void *, size_t), size_t seats, void *argument) {
    Run *run = (Run *)host;
    return fine(run->api, ORT(run->api, KernelContext_ParallelFor)(run->context, take_seat, seats, 0, argument));
}

static Status *compute(void *opaque, void *context) {
    const Kernel *kernel = opaque;
    Function *api = kernel->api;
    Run run = {{input, output, allocate, release, in_parallel, kernel->threads}, api, context, NULL};
    Status *status = ORT(api, KernelContext_GetAllocator)(context, kernel->memory_info, &run.allocator);
    if (status) return status;
    char message[MESSAGE_SIZE];
    int done = execute(kernel->node, &run.host, message);
    ORT(api, ReleaseAllocator)(run.allocator);
    return done ? NULL : ORT(api, CreateStatus)(STATUS_FAIL, message);
}

/* The most seats of a launch, or 0 if ODDCONV_THREADS is no count. ONNX Runtime does not tell its pool's size. */
static int64_t thread_count(void) {
    const char *text = getenv("ODDCONV_THREADS");
    if (text && *text) {
        char *end;
        long count = strtol(text, &end, 10);
        return *end || count < 1 || count > MAX_THREADS ? 0 : count;
    }
    cpu_set_t usable;
    return sched_getaffinity(0, sizeof usable, &usable) ? MAX_THREADS : CPU_COUNT(&usable);
}

static Status *refuse(Function *api, const void *info, const char *reason) {
    char name[MESSAGE_SIZE / 2] = "";
    char message[MESSAGE_SIZE];
    size_t size = sizeof name;
    fine(api, ORT(api, KernelInfo_GetNodeName)(info, name, &size));
    snprintf(message, sizeof message, "oddconv: node '%s': %s", name, reason);
    return ORT(api, CreateStatus)(STATUS_FAIL, message);
}

static Status *create(const CustomOp *op, Function *api, const void *info, void **made) {
    (void)op;
    int64_t identity, plan;
    int ours = fine(api, ORT(api, KernelInfoGetAttribute_int64)(info, "model", &identity)) &&
               fine(api, ORT(api, KernelInfoGetAttribute_int64)(info, "plan", &plan)) &&
               identity == built_model.identity && (uint64_t)plan < built_model.node_count;
    if (!ours) return refuse(api, info, "this library was built for another model; use the two files of one build");
    Kernel kernel = {api, built_model.nodes + plan, NULL, thread_count()};
    size_t inputs, outputs;
    int fits = fine(api, ORT(api, KernelInfo_GetInputCount)(info, &inputs)) &&
               fine(api, ORT(api, KernelInfo_GetOutputCount)(info, &outputs)) &&
               inputs == kernel.node->input_count && outputs == kernel.node->output_count;
    if (!fits) return refuse(api, info, "its inputs or outputs are not those that the library was built for");
    if (!kernel.threads) return refuse(api, info, "ODDCONV_THREADS must be a count of threads, such as 4");
    Status *status = ORT(api, CreateCpuMemoryInfo)(ARENA_ALLOCATOR, DEFAULT_MEMORY, &kernel.memory_info);
    if (status) return status;
    if (!(*made = malloc(sizeof kernel))) {
        ORT(api, ReleaseMemoryInfo)(kernel.memory_info);
        return refuse(api, info, "there is no memory for its kernel");
    }
    *(Kernel *)*made = kernel;
    return NULL;
}

static void destroy(void *opaque) {
    Kernel *kernel = opaque;
    if (kernel) ORT(kernel->api, ReleaseMemoryInfo)(kernel->memory_info);
    free(kernel);
}

#pragma GCC diagnostic ignored "-Wunused-parameter"
static const char *name_of(const CustomOp *op) { return ((const Op *)op)->name; }
static const char *on_the_cpu(const CustomOp *op) { return NULL; }
static size_t one_list(const CustomOp *op) { return 1; }
static int any_type(const CustomOp *op, size_t index) { return ANY_TYPE; }
static int variadic(const CustomOp *op, size_t index) { return VARIADIC; }
static int default_memory(const CustomOp *op, size_t index) { return DEFAULT_MEMORY; }
static int one(const CustomOp *op) { return 1; }
static int none(const CustomOp *op) { return 0; }
static int no(const CustomOp *op) { return 0; }

static const CustomOp every_op = {
    .version = API_VERSION,
    .GetName = name_of,
    .GetExecutionProviderType = on_the_cpu,
    .GetInputType = any_type,
    .GetInputTypeCount = one_list,
    .GetOutputType = any_type,
    .GetOutputTypeCount = one_list,
    .KernelDestroy = destroy,
    .GetInputCharacteristic = variadic,
    .GetOutputCharacteristic = variadic,
    .GetInputMemoryType = default_memory,
    .GetVariadicInputMinArity = none, /* constant inputs are in the library */
    .GetVariadicInputHomogeneity = no,
    .GetVariadicOutputMinArity = one,
    .GetVariadicOutputHomogeneity = no,
    .CreateKernelV2 = create,
    .KernelComputeV2 = compute,
};

/* Sessions only borrow a domain and its ops, so all share one, which lasts until the library is unloaded. */
typedef struct {
    Function *api;
    void *domain;
    Op ops[];
} Domain;

static Domain *_Atomic shared;

static void free_domain(Domain *domain) {
    if (domain && domain->domain) ORT(domain->api, ReleaseCustomOpDomain)(domain->domain);
    free(domain);
}

__attribute__((destructor)) static void unload(void) { free_domain(shared); }

static Status *share_domain(Function *api) {
    Domain *made = calloc(1, sizeof *made + built_model.op_count * sizeof(Op));
    if (!made) return ORT(api, CreateStatus)(STATUS_FAIL, "oddconv: there is no memory for its ops");
    made->api = api;
    Status *status = ORT(api, CreateCustomOpDomain)(DOMAIN, &made->domain);
    for (size_t i = 0; i < built_model.op_count && !status; i++) {
        made->ops[i] = (Op){every_op, built_model.op_types[i]};
        status = ORT(api, CustomOpDomain_Add)(made->domain, &made->ops[i]);
    }
    Domain *nothing = NULL;
    if (status || !atomic_compare_exchange_strong(&shared, &nothing, made)) free_domain(made);
    return status;
}

__attribute__((visibility("default"))) Status *RegisterCustomOps(void *options, const ApiBase *base) {
    char message[MESSAGE_SIZE];
    Function *api = base->GetApi(API_VERSION);
    if (!api) {
        snprintf(message, sizeof message, "oddconv: this library needs ONNX Runtime 1.19 or newer, got %s",
                 base->GetVersionString());
        return ORT(base->GetApi(1), CreateStatus)(STATUS_FAIL, message);
    }
    const char *missing = missing_instructions();
    if (missing) {
        snprintf(message, sizeof message, "oddconv: this processor lacks %s", missing);
        return ORT(api, CreateStatus)(STATUS_FAIL, message);
    }
    Status *status = shared ? NULL : share_domain(api);
    return status ? status : ORT(api, AddCustomOpDomain)(options, shared->domain);
}
