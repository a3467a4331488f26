/* Preloaded into a process, it shows one GPU as TEST_DEVICES of them. It is written for CUDA 13.
 *
 * Every device index is mapped to the real card, and each thread has a current index of its own. Where a real node would
 * open a context, the file "<LOCAL_RANK>-<index>" is made in the folder TEST_CONTEXTS. A kernel that is launched on the
 * wrong device still runs, since all of them share their memory.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_DEVICES = 64, INVALID_DEVICE = 101 };

/* No call here has more than six arguments, and all are integers or pointers, so one type serves them all. */
typedef long Word;
typedef int Function(Word, Word, Word, Word, Word, Word);
typedef void *Lookup(void *, const char *);

static _Thread_local int selected;
static _Atomic int has_context[MAX_DEVICES];

static Lookup *libc_dlsym(void) { return (Lookup *)dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34"); }

static Function *resolve(const char *name) {
    const char *library = strncmp(name, "cuda", 4) ? "libcuda.so.1" : "libcudart.so.13";
    return (Function *)libc_dlsym()(dlopen(library, RTLD_LAZY), name);
}

#define ORIGINAL(name)                   \
    static Function *original;           \
    if (!original) original = resolve(#name)

static int devices(void) { return atoi(getenv("TEST_DEVICES")); }

static void open_context(int index) {
    char path[PATH_MAX];
    const char *rank = getenv("LOCAL_RANK");
    if (has_context[index]++) return;
    snprintf(path, sizeof path, "%s/%s-%d", getenv("TEST_CONTEXTS"), rank ? rank : "launcher", index);
    close(open(path, O_CREAT | O_WRONLY, 0644));
}

/* `before` may change the arguments, and `after` runs if the call succeeds. */
#define WRAP(name, before, after)                                 \
    int name(Word p0, Word p1, Word p2, Word p3, Word p4, Word p5) { \
        ORIGINAL(name);                                           \
        before;                                                   \
        int status = original(p0, p1, p2, p3, p4, p5);            \
        if (!status) { after; }                                   \
        return status;                                            \
    }

WRAP(cudaGetDeviceCount, , *(int *)p0 = devices())
WRAP(cudaGetDevice, , *(int *)p0 = selected)
WRAP(cudaSetDevice, if ((unsigned)p0 >= (unsigned)devices()) return INVALID_DEVICE; selected = (int)p0; p0 = 0,
     open_context(selected))
WRAP(cuDevicePrimaryCtxRetain, open_context((int)p1); p1 = 0, )
/* The second field of the result is the pointer's device, or negative for memory that CUDA does not know. */
WRAP(cudaPointerGetAttributes, , if (!((int *)p0)[1]) ((int *)p0)[1] = selected)

/* These take a device's index. */
WRAP(cuDeviceGet, p1 = 0, )
WRAP(cuDeviceGetAttribute, p2 = 0, )
WRAP(cudaDeviceGetAttribute, p2 = 0, )
WRAP(cudaDeviceGetDefaultMemPool, p1 = 0, )
WRAP(cudaDeviceGetPCIBusId, p2 = 0, )
WRAP(cudaGetDeviceProperties, p1 = 0, )
WRAP(cudaMemcpyPeerAsync, p1 = p3 = 0, )

/* These open a context on the current device. */
WRAP(cudaDeviceSynchronize, open_context(selected), )
WRAP(cudaEventCreateWithFlags, open_context(selected), )
WRAP(cudaHostAlloc, open_context(selected), )
WRAP(cudaMalloc, open_context(selected), )
WRAP(cudaMemGetInfo, open_context(selected), )
WRAP(cudaStreamCreateWithPriority, open_context(selected), )
WRAP(cudaStreamIsCapturing, open_context(selected), )
WRAP(cudaStreamQuery, open_context(selected), )
WRAP(cudaStreamSynchronize, open_context(selected), )

int cuDevicePrimaryCtxGetState(int index, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = has_context[index] > 0;
    return 0;
}

int cudaDeviceCanAccessPeer(int *is_possible, int index, int peer) {
    *is_possible = 0;
    return 0;
}

static int count_for_nvml(unsigned *count) {
    *count = devices();
    return 0;
}

/* torch counts devices with NVML, through ctypes. NCCL must see the true count, since it opens each that it counts. */
__attribute__((noinline)) static void *replacement(const char *name, void *caller) {
    Dl_info object;
    if (!strcmp(name, "nvmlDeviceGetCount_v2") && dladdr(caller, &object)) {
        const char *file = basename(object.dli_fname);
        return strstr(file, "ctypes") || strstr(file, "python") == file || strstr(file, "libpython") ? count_for_nvml : NULL;
    }
#define BY_NAME(function) \
    if (!strcmp(name, #function)) return function
    BY_NAME(cuDeviceGet);
    BY_NAME(cuDeviceGetAttribute);
    BY_NAME(cuDevicePrimaryCtxGetState);
    BY_NAME(cuDevicePrimaryCtxRetain);
    return NULL;
}

/* Build with -O2. RTLD_NEXT is relative to the caller, which stays the same only if the last call becomes a jump. */
void *dlsym(void *library, const char *name) {
    void *ours = replacement(name, __builtin_return_address(0));
    if (ours) return ours;
    return libc_dlsym()(library, name);
}
