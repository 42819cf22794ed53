/* The few parts of ONNX Runtime's C interface that the glue uses, as of its version 17.
 *
 * That interface is a table of functions which only grows, so each is named here by its index. A test compares the
 * indices and the layout of `CustomOp` with ONNX Runtime's own header.
 */
#include <stddef.h>
#include <stdint.h>

enum { API_VERSION = 17, STATUS_FAIL = 1, ARENA_ALLOCATOR = 1, DEFAULT_MEMORY = 0, VARIADIC = 2, ANY_TYPE = 0 };

typedef struct Status Status; /* NULL is success */
typedef void (*const Function)(void);

/* Index, result, name, parameters. */
#define RUNTIME_FUNCTIONS(F)                                                                                          \
    F(0, Status *, CreateStatus, (int code, const char *message))                                                     \
    F(26, Status *, CreateCustomOpDomain, (const char *name, void **domain))                                          \
    F(27, Status *, CustomOpDomain_Add, (void *domain, const void *op))                                               \
    F(28, Status *, AddCustomOpDomain, (void *options, void *domain))                                                 \
    F(51, Status *, GetTensorMutableData, (void *value, void **data))                                                 \
    F(60, Status *, GetTensorElementType, (const void *info, int *dtype))                                             \
    F(61, Status *, GetDimensionsCount, (const void *info, size_t *rank))                                             \
    F(62, Status *, GetDimensions, (const void *info, int64_t *shape, size_t rank))                                   \
    F(65, Status *, GetTensorTypeAndShape, (const void *value, void **info))                                          \
    F(69, Status *, CreateCpuMemoryInfo, (int allocator, int memory, void **info))                                    \
    F(75, Status *, AllocatorAlloc, (void *allocator, size_t bytes, void **memory))                                   \
    F(76, Status *, AllocatorFree, (void *allocator, void *memory))                                                   \
    F(86, Status *, KernelInfoGetAttribute_int64, (const void *info, const char *name, int64_t *value))               \
    F(90, Status *, KernelContext_GetInput, (const void *context, size_t index, void **value))                        \
    F(91, Status *, KernelContext_GetOutput, (void *context, size_t index, const int64_t *shape, size_t rank, void **)) \
    F(93, void, ReleaseStatus, (Status *status))                                                                      \
    F(94, void, ReleaseMemoryInfo, (void *info))                                                                      \
    F(99, void, ReleaseTensorTypeAndShapeInfo, (void *info))                                                          \
    F(101, void, ReleaseCustomOpDomain, (void *domain))                                                               \
    F(132, void, ReleaseAllocator, (void *allocator))                                                                 \
    F(230, Status *, KernelInfo_GetInputCount, (const void *info, size_t *count))                                     \
    F(231, Status *, KernelInfo_GetOutputCount, (const void *info, size_t *count))                                    \
    F(244, Status *, KernelInfo_GetNodeName, (const void *info, char *name, size_t *size))                            \
    F(253, Status *, KernelContext_GetAllocator, (const void *context, const void *memory, void **allocator))         \
    F(274, Status *, KernelContext_ParallelFor, (const void *, void (*run)(void *, size_t), size_t, size_t, void *))

typedef struct {
    Function *(*GetApi)(uint32_t version);
    const char *(*GetVersionString)(void);
} ApiBase;

typedef struct CustomOp CustomOp;
struct CustomOp {
    uint32_t version;
    void *CreateKernel;
    const char *(*GetName)(const CustomOp *);
    const char *(*GetExecutionProviderType)(const CustomOp *);
    int (*GetInputType)(const CustomOp *, size_t);
    size_t (*GetInputTypeCount)(const CustomOp *);
    int (*GetOutputType)(const CustomOp *, size_t);
    size_t (*GetOutputTypeCount)(const CustomOp *);
    void *KernelCompute;
    void (*KernelDestroy)(void *kernel);
    int (*GetInputCharacteristic)(const CustomOp *, size_t);
    int (*GetOutputCharacteristic)(const CustomOp *, size_t);
    int (*GetInputMemoryType)(const CustomOp *, size_t);
    int (*GetVariadicInputMinArity)(const CustomOp *);
    int (*GetVariadicInputHomogeneity)(const CustomOp *);
    int (*GetVariadicOutputMinArity)(const CustomOp *);
    int (*GetVariadicOutputHomogeneity)(const CustomOp *);
    Status *(*CreateKernelV2)(const CustomOp *, Function *api, const void *info, void **kernel);
    Status *(*KernelComputeV2)(void *kernel, void *context);
    void *InferOutputShapeFn;
    void *GetStartVersion;
    void *GetEndVersion;
};
