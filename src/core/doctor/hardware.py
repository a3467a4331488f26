"""Checks the GPUs against the driver, and the driver against the CUDA that torch and Triton bring."""

import glob
import os
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..diagnosis import software
from ..diagnosis.findings import Finding, ok, problem, warning
from ..distributed import launcher
from ..utils.text import format_size

_OLDEST_ARCH = 70
_DEVICE_FILES = ("/dev/nvidia[0-9]*", "/dev/kfd")


@dataclass(frozen=True)
class Gpu:
    """A GPU's properties, as torch reports them. `memory` is in bytes."""

    name: str
    arch: int | str  # 90 for sm_90, or AMD's name for it.
    memory: int


@dataclass(frozen=True)
class GpuInfo:
    """What torch and the device files say about this node's GPUs."""

    gpus: Sequence[Gpu] = ()
    torch_archs: Sequence[str] = ()
    has_device_files: bool = False
    complaint: str = ""  # torch's warning, if it could not start CUDA.

    @property
    def has_hardware(self) -> bool:
        return bool(self.gpus) or self.has_device_files

    def own_index(self) -> int | None:
        """The GPU that this rank would use."""
        return launcher.local_rank() % len(self.gpus) if self.gpus else None

    def summary(self) -> str:
        return " + ".join(f"{count} x {name}" for name, count in Counter(g.name for g in self.gpus).items()) or "none"


def query_gpus() -> GpuInfo:
    """Initialises CUDA, so children that are forked afterwards cannot use it."""
    import torch

    has_files = any(map(glob.glob, _DEVICE_FILES)) or os.path.exists("/usr/lib/wsl/lib/libcuda.so.1")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            return GpuInfo(has_device_files=has_files, complaint=str(caught[0].message) if caught else "")
        gpus = []
        for index in range(torch.cuda.device_count()):
            card = torch.cuda.get_device_properties(index)
            arch = card.gcnArchName.partition(":")[0] if torch.version.hip else 10 * card.major + card.minor
            gpus.append(Gpu(card.name, arch, card.total_memory))
        return GpuInfo(gpus, torch.cuda.get_arch_list(), has_files)


def check(info: GpuInfo) -> list[Finding]:
    findings = [_check_gpu(gpu, info.torch_archs) for gpu in dict.fromkeys(info.gpus)] or [_check_absence(info)]
    if software.is_wsl():
        cure = "Install NVIDIA's driver in Windows only, never inside WSL, and keep the caches off /mnt/c."
        findings.append(warning("WSL", "this is WSL, where CUDA goes through the driver of Windows", cure))
    return findings


def check_toolkits(torch_cuda: str, ptxas: str, driver_cuda: str | None, info: GpuInfo) -> list[Finding]:
    """A binary runs on any driver of its CUDA's major version, or of a later one."""
    if not (driver_cuda and info.has_hardware):
        return []
    findings = []
    for owner, cuda in {"torch": torch_cuda, "Triton's ptxas": ptxas}.items():
        if cuda != "none" and int(cuda.partition(".")[0]) > int(driver_cuda.partition(".")[0]):
            cure = f"Upgrade the driver, or install a build of torch for CUDA {driver_cuda} or older."
            findings.append(problem("driver", f"it supports CUDA {driver_cuda}, but {owner} is of CUDA {cuda}", cure))
    return findings or [ok("driver", f"it supports CUDA {driver_cuda}, which covers torch and ptxas")]


def _check_gpu(gpu: Gpu, torch_archs: Sequence[str]) -> Finding:
    what = f"{gpu.name} ({'sm_' * isinstance(gpu.arch, int)}{gpu.arch}, {format_size(gpu.memory)})"
    if isinstance(gpu.arch, int):
        if gpu.arch < _OLDEST_ARCH:
            return problem("GPU", f"{what} is too old for Triton", f"Use a GPU of sm_{_OLDEST_ARCH} or later.")
        if torch_archs and not any(_runs_on(built, gpu.arch) for built in torch_archs):
            cure = f"Install a build of torch whose CUDA supports sm_{gpu.arch}."
            return problem("GPU", f"torch has no code for {what}, only for {' '.join(torch_archs)}", cure)
    return ok("GPU", what)


def _runs_on(built: str, arch: int) -> bool:
    """A binary runs on later GPUs of its generation, and PTX on all later ones."""
    number = int(re.sub(r"\D", "", built))
    return number <= arch and (built.startswith("compute_") or number // 10 == arch // 10)


def _check_absence(info: GpuInfo) -> Finding:
    import torch

    for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        if info.has_device_files and os.environ.get(variable) in ("", "-1"):
            return warning("GPU", f"{variable} hides every GPU, so no kernel is launched", "Unset it.")
    if not info.has_device_files:
        cure = "Run doctor where the job runs. A container needs docker --gpus all, or apptainer --nv."
        return warning("GPU", "there is none, so no kernel is launched", cure)
    if not (torch.version.cuda or torch.version.hip):
        return problem("GPU", "there is one, but this torch is built for CPUs only", "Install its CUDA or ROCm build.")
    cure = "Check nvidia-smi and CUDA_VISIBLE_DEVICES. After an upgrade of the driver, reboot the node."
    return problem("GPU", f"there is one, but torch cannot use it ({info.complaint or 'it gives no reason'})", cure)
