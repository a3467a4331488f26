"""The stand-in GPU. It records what is loaded and launched, and a test chooses what a launch does and takes."""

import ctypes
import functools
import hashlib
import os
import random
import subprocess
import threading
from types import SimpleNamespace

import triton

import no_gpu
from no_gpu import TRITON, StandInDriver

from . import interpreter

_SUCCEEDS = """cuCtxGetLimit cuCtxSetCurrent cuCtxSetLimit cuDeviceGet cuDeviceGetAttribute cuDevicePrimaryCtxRetain
    cuDriverGetVersion cuFuncGetAttribute cuFuncSetAttribute cuFuncSetCacheConfig
    cuMemAlloc_v2 cuMemFree_v2 cuMemcpyHtoD_v2 cuModuleGetFunction cuModuleLoadData cuCtxGetCurrent
    cuOccupancyMaxActiveClusters cuPointerGetAttribute cuPointerGetAttributes cuTensorMapEncodeIm2col
    cuTensorMapEncodeTiled cuCtxGetDevice cuModuleUnload cuStreamIsCapturing cuInit"""

_LAUNCHES = """
unsigned granted_bytes = -1, has_faulted = 0;
int cuLaunchKernel(void *f, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b, unsigned c, unsigned shared) {
  return has_faulted ? 700 : y > 65535 || z > 65535 || shared > granted_bytes;
}
int cuLaunchKernelEx(unsigned *shape) { return cuLaunchKernel(0, shape[0], shape[1], shape[2], 0, 0, 0, shape[6]); }
int cuGetErrorString(int code, const char **text) {
  *text = code == 700 ? "an illegal memory access was encountered" : "invalid argument";
  return 0;
}
"""


def build_libcuda(folder):
    """A libcuda against which Triton's real launchers link and run. It refuses launches as CUDA does, and runs none."""
    source = _LAUNCHES + "".join(f"int {name}() {{ return 0; }}\n" for name in _SUCCEEDS.split())
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source.encode(), check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")


def _argument_name(function, key):
    """Triton keys a constant by its position up to 3.1, by its name in 3.2, and then by a path."""
    return key if isinstance(key, str) else function.arg_names[key if isinstance(key, int) else key[0]]


def _all_arguments(function, launched, constants):
    """Before Triton 3.3 a launcher is not given the constexpr arguments."""
    if TRITON >= (3, 3):
        return launched
    others = iter(launched)
    return [constants[each.name] if each.is_constexpr else next(others) for each in function.params]


class Gpu(StandInDriver):
    binary_ext = "cubin"

    def __init__(self, seed):
        super().__init__()
        self.device = 0
        self.multiprocessors = 132
        self.shared_memory = 227 << 10
        self.real_launchers = False
        self.computes = False
        self.loaded = {}
        self.launches = []
        self.timed = []
        self.devices_seen = set()
        self.effect = lambda *args: None
        self.synchronize = lambda: None
        noise = random.Random(seed)
        self.milliseconds = lambda launch: 1 + noise.random()

    def install(self):
        self._libcuda = ctypes.CDLL(os.path.join(os.environ["TRITON_LIBCUDA_PATH"], "libcuda.so.1"), ctypes.RTLD_GLOBAL)
        if TRITON >= (3, 0):
            no_gpu.install(self)
        else:
            object.__setattr__(triton.runtime.driver, "_obj", self)
            triton.runtime.autotuner.do_bench = self.time
            # Stock draws its temporary names from the program's own stream, so its results depend on its cache.
            triton.runtime.cache.random = random.Random()

    def refuse_shared_memory_above(self, granted_bytes):
        """Real launchers then meet a driver that grants less than the device reports."""
        self.real_launchers = True
        ctypes.c_uint.in_dll(self._libcuda, "granted_bytes").value = granted_bytes

    def fault(self):
        """Every launch of a real launcher fails from now on, as after a kernel has written out of bounds."""
        ctypes.c_uint.in_dll(self._libcuda, "has_faulted").value = 1

    @property
    def utils(self):
        stand_ins = vars(super().utils)
        return SimpleNamespace(**vars(self._real_utils) | stand_ins) if self.real_launchers else super().utils

    @functools.cached_property
    def _real_utils(self):
        module = "triton.backends.nvidia.driver" if TRITON >= (3, 0) else "triton.runtime.driver"
        return __import__(module, fromlist=["CudaUtils"]).CudaUtils()

    def get_current_target(self):
        return super().get_current_target() if TRITON >= (3, 0) else (self.backend, self.arch)

    def get_current_device(self):
        """As in CUDA, a new thread is on device 0."""
        device = self.device if threading.current_thread() is threading.main_thread() else 0
        self.devices_seen.add(device)
        return device

    def get_device_properties(self, device):
        return {"max_shared_mem": self.shared_memory, "multiprocessor_count": self.multiprocessors}

    def get_device_interface(self):
        return self

    def assemble_tensormap_to_arg(self, _, args):
        return args

    def load_binary(self, name, binary, shared, device):
        self.loaded[hashlib.sha256(binary).hexdigest()] = name
        return super().load_binary(name, binary, shared, device)

    def launcher_cls(self, source, metadata):
        if self.real_launchers:
            from triton.backends.nvidia.driver import CudaLauncher

            return CudaLauncher(source, metadata)
        constants = {_argument_name(source.fn, key): value for key, value in source.constants.items()}

        def launch(*args):
            self.launches.append(SimpleNamespace(kernel=source.name, num_warps=metadata.num_warps, **constants))
            self.effect(*args[9:])  # The kernel's own arguments follow the grid, stream, handles and hooks.
            if self.computes:
                interpreter.launch(source.fn, args[:3], _all_arguments(source.fn, args[9:], constants))

        return launch

    def time(self, launch, quantiles, **options):
        launch()
        last = self.launches[-1] if self.launches else None
        self.timed.append((last, options))
        return [self.milliseconds(last)] * len(quantiles)
