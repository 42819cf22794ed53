/* A CUDA driver with one card and no hardware. It loads any binary, and hands each launch to the tests. */
#include <cuda.h>
#include <stdint.h>

/* Set by driver.py. */
CUresult (*on_launch)(const CUlaunchConfig *config, CUfunction function, void **parameters);
CUresult load_result;
int shared_bytes;

static uintptr_t handles;

#define ANSWER(place, value) { *(place) = (value); return CUDA_SUCCESS; }
#define ACCEPT { return CUDA_SUCCESS; }

CUresult cuInit(unsigned flags) ACCEPT
CUresult cuDriverGetVersion(int *version) ANSWER(version, 13000)
CUresult cuDeviceGetCount(int *count) ANSWER(count, 1)
CUresult cuDeviceGet(CUdevice *device, int index) ANSWER(device, index)
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) ANSWER(context, (CUcontext)1)
CUresult cuCtxGetCurrent(CUcontext *context) ANSWER(context, (CUcontext)1)
CUresult cuCtxSetCurrent(CUcontext context) ACCEPT
CUresult cuCtxGetDevice(CUdevice *device) ANSWER(device, 0)
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) ANSWER(value, 0)
CUresult cuCtxSetLimit(CUlimit limit, size_t value) ACCEPT
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) ANSWER(function, (CUfunction)module)
CUresult cuModuleUnload(CUmodule module) ACCEPT
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) ACCEPT
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) ACCEPT
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) ANSWER(status, 0)
CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr pointer)
    ANSWER((CUdeviceptr *)data, pointer)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
    ANSWER(value, attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? shared_bytes : 32)
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function)
    ANSWER(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **data, CUdeviceptr pointer) {
    for (unsigned i = 0; i < count; i++) {
        if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)data[i] = pointer;
        if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(unsigned *)data[i] = CU_MEMORYTYPE_DEVICE;
    }
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = (CUmodule)++handles;
    return load_result;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    return on_launch(config, function, parameters);
}

/* In the real driver's words, since those are all that Triton passes on. */
CUresult cuGetErrorString(CUresult error, const char **text) {
    switch (error) {
    case CUDA_ERROR_OUT_OF_MEMORY: ANSWER(text, "out of memory")
    case CUDA_ERROR_ILLEGAL_ADDRESS: ANSWER(text, "an illegal memory access was encountered")
    case CUDA_ERROR_INVALID_IMAGE: ANSWER(text, "device kernel image is invalid")
    case CUDA_ERROR_NO_BINARY_FOR_GPU: ANSWER(text, "no kernel image is available for execution on the device")
    case CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES: ANSWER(text, "too many resources requested for launch")
    default: ANSWER(text, "unknown error")
    }
}
