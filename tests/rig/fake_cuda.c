/* Stands in for CUDA's driver and runtime: a node of H100s that hold tensors and run no kernel.
 *
 * Memory is the host's, so copies work. A Triton kernel is refused on any device but the one for which it was loaded.
 * `fake_cuda.py` adds every other call of CUDA and cuBLAS, as one that succeeds and does nothing.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICES = 16, UNITS = 132, SHARED_BYTES = 227 << 10 };

static _Thread_local int selected;
static cudaStream_t capturing;
static unsigned long long captures;
int has_context[DEVICES];

static void *handle_of(int device) { return (void *)(intptr_t)(device + 1); }

static int is_capturing(cudaStream_t stream) { return stream && stream == capturing; }

static int attribute(int which) {
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMultiProcessorCount: return UNITS;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxRegistersPerBlock: return 1 << 16;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return SHARED_BYTES;
    case cudaDevAttrClockRate: case cudaDevAttrMemoryClockRate: return 2000000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
    }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "Fake H100", .major = 9, .multiProcessorCount = UNITS, .warpSize = 32, .totalGlobalMem = 80L << 30,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535}, .l2CacheSize = 1 << 20,
        .regsPerBlock = 1 << 16, .regsPerMultiprocessor = 1 << 16, .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = SHARED_BYTES, .sharedMemPerMultiprocessor = SHARED_BYTES};
    return 0;
}

#define CALL(name, parameters, ...) \
    cudaError_t name parameters { __VA_ARGS__; return 0; }

CALL(cudaGetDeviceCount, (int *count), *count = DEVICES)
CALL(cudaGetDevice, (int *device), *device = selected)
CALL(cudaSetDevice, (int device), has_context[selected = device] = 1)
CALL(cudaDeviceGetAttribute, (int *value, enum cudaDeviceAttr which, int device), *value = attribute(which))
CALL(cudaDriverGetVersion, (int *version), *version = CUDA_VERSION)
CALL(cudaRuntimeGetVersion, (int *version), *version = CUDA_VERSION)
CALL(cudaDeviceSynchronize, (void), has_context[selected] = 1)
CALL(cudaDeviceCanAccessPeer, (int *is_possible, int device, int peer), *is_possible = 0)
CALL(cudaDeviceGetStreamPriorityRange, (int *least, int *greatest), *least = 0, *greatest = -5)
CALL(cudaMemGetInfo, (size_t *available, size_t *total), *available = *total = 80L << 30)
CALL(cudaMalloc, (void **memory, size_t size), has_context[selected] = 1, *memory = valloc(size))
CALL(cudaHostAlloc, (void **memory, size_t size, unsigned flags), *memory = valloc(size))
CALL(cudaFree, (void *memory), free(memory))
CALL(cudaMemcpyAsync, (void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream),
     memmove(to, from, size))
CALL(cudaPointerGetAttributes, (struct cudaPointerAttributes *found, const void *memory),
     *found = (struct cudaPointerAttributes){.device = selected})
CALL(cudaFuncGetAttributes, (struct cudaFuncAttributes *found, const void *function),
     *found = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90})
CALL(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags,
     (int *blocks, const void *function, int threads, size_t shared, unsigned flags), *blocks = 1)
CALL(cudaStreamCreateWithPriority, (cudaStream_t *stream, unsigned flags, int priority), *stream = malloc(1))
CALL(cudaEventCreateWithFlags, (cudaEvent_t *event, unsigned flags), *event = handle_of(selected))
CALL(cudaEventElapsedTime, (float *milliseconds, cudaEvent_t start, cudaEvent_t end), *milliseconds = 20)
CALL(cudaStreamBeginCapture, (cudaStream_t stream, enum cudaStreamCaptureMode mode), capturing = stream, captures++)
CALL(cudaStreamEndCapture, (cudaStream_t stream, cudaGraph_t *graph), capturing = NULL, *graph = handle_of(selected))
CALL(cudaStreamIsCapturing, (cudaStream_t stream, enum cudaStreamCaptureStatus *status), *status = is_capturing(stream))
CALL(cudaGraphGetNodes, (cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count), *count = 1)
CALL(cudaGraphInstantiateWithFlags, (cudaGraphExec_t *made, cudaGraph_t graph, unsigned long long flags),
     *made = handle_of(selected))

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
    *status = is_capturing(stream);
    if (id) *id = captures;
    return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (status) *status = !*function;
    return 0;
}

#define DRIVER_CALL(name, parameters, ...) \
    CUresult name parameters { __VA_ARGS__; return 0; }

DRIVER_CALL(cuDeviceGet, (CUdevice *device, int index), *device = index)
DRIVER_CALL(cuDeviceGetAttribute, (int *value, CUdevice_attribute which, CUdevice device), *value = attribute(which))
DRIVER_CALL(cuDevicePrimaryCtxGetState, (CUdevice device, unsigned *flags, int *is_active),
            *flags = 0, *is_active = has_context[device])
DRIVER_CALL(cuDevicePrimaryCtxRetain, (CUcontext *context, CUdevice device),
            has_context[device] = 1, *context = handle_of(device))
DRIVER_CALL(cuCtxGetCurrent, (CUcontext *context), *context = has_context[selected] ? handle_of(selected) : NULL)
DRIVER_CALL(cuCtxSetCurrent, (CUcontext context), selected = (intptr_t)context - 1)
DRIVER_CALL(cuCtxGetDevice, (CUdevice *device), *device = selected)
DRIVER_CALL(cuModuleLoad, (CUmodule *module, const char *path), *module = handle_of(selected))
DRIVER_CALL(cuModuleLoadData, (CUmodule *module, const void *image), *module = handle_of(selected))
DRIVER_CALL(cuModuleGetFunction, (CUfunction *function, CUmodule module, const char *name), *function = (void *)module)
DRIVER_CALL(cuFuncGetAttribute, (int *value, CUfunction_attribute which, CUfunction function),
            *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0)
DRIVER_CALL(cuPointerGetAttribute, (void *value, CUpointer_attribute which, CUdeviceptr memory),
            if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)value = memory)
DRIVER_CALL(cuGetErrorString, (CUresult error, const char **text), *text = "the kernel is of another device")

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **more) {
    return function == handle_of(selected) ? 0 : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b, unsigned c,
                        unsigned shared, CUstream stream, void **arguments, void **more) {
    return cuLaunchKernelEx(NULL, function, arguments, more);
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    *found = 1;
    return 0;
}

int cublasCreate_v2(void **handle) { return !(*handle = malloc(1)); }

int cublasLtCreate(void **handle) { return cublasCreate_v2(handle); }

/* With these torch counts the devices without starting CUDA, which would not survive a fork. */
int nvmlInit(void) { return 0; }

int nvmlDeviceGetCount_v2(unsigned *count) { return !(*count = DEVICES); }
