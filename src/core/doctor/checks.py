"""Runs every check of one node. Whatever starts CUDA runs in a child, since a broken driver can hang or crash it."""

import dataclasses
import multiprocessing
import platform
import socket
from collections.abc import Callable
from typing import TypeVar

from .. import patch_targets
from ..cache.kernel_facts import gpu_name
from ..compilers import versions
from ..compilers.locations import archive_addresses
from ..diagnosis import software, toolchain
from ..diagnosis.findings import Finding, Level, NodeReport, ok, problem, warning
from ..settings import Settings
from ..utils.log import describe
from ..utils.urls import without_password
from . import archive, details, folders, hardware

_T = TypeVar("_T")
_RERUN = "Check the node with nvidia-smi and dmesg. If it is only slow, raise --timeout."


def check_node(settings: Settings, rank: int, timeout_s: float) -> NodeReport:
    findings = [_check_triton()]
    has_triton = versions.triton_installed() and findings[0].level is not Level.PROBLEM
    gpu_info = _in_child(hardware.query_gpus, timeout_s)
    if isinstance(gpu_info, str):
        findings.append(problem("GPU", f"asking the driver for its GPUs {gpu_info}", _RERUN))
        gpu_info = hardware.GpuInfo()
    else:
        findings += hardware.check(gpu_info)
    facts = software.versions() | {"compile-once": software.own_version()}
    facts |= {"libc": " ".join(platform.libc_ver()), "GPUs": gpu_info.summary()}
    if has_triton:
        findings += _check_tools(gpu_info, facts)
    findings += [*_check_patches(timeout_s), *details.check_auto()]
    caches, triton_dir = folders.check_caches(settings, with_triton=has_triton)
    findings += [*caches, *folders.check_other_caches(), *folders.check_shared_memory()]
    if has_triton:
        gpus = sorted({gpu_name(gpu.arch) for gpu in gpu_info.gpus})
        findings += [_check_archive(each, settings, gpus, timeout_s) for each in archive_addresses(settings)[:1]]
        only_reading = dataclasses.replace(settings, archive_read_only=True)
        findings += [_check_archive(str(each), only_reading, gpus, timeout_s) for each in settings.base_archives]
    if has_triton and triton_dir:
        from . import trial_kernel

        outcome = _in_child(lambda: trial_kernel.run(triton_dir, gpu_info.own_index()), timeout_s)
        if isinstance(outcome, str):
            outcome = problem(trial_kernel.TOPIC, f"a kernel {outcome}", _RERUN)
        findings.append(outcome)
    return NodeReport(rank, socket.gethostname(), facts, findings, details.for_bug_report(settings))


def _check_archive(address: str, settings: Settings, gpus: list[str], timeout_s: float) -> Finding:
    found = _in_child(lambda: archive.check(address, settings, versions.stack_id(), gpus), timeout_s)
    if isinstance(found, str):
        return warning(archive.TOPIC, f"reading {without_password(address)} {found}", "Check its mount or endpoint.")
    return found


def _check_triton() -> Finding:
    if not versions.triton_installed():
        cure = "Install the Triton that your torch asks for. torch's CUDA and ROCm builds bring it."
        return warning("Triton", "it is not installed, so only other compilers' kernels are shared", cure)
    try:
        reason = versions.why_unsupported()
    except Exception as error:
        return problem("Triton", f"it cannot be imported ({describe(error)})", "Reinstall it.")
    if reason:
        return warning("Triton", f"{reason}, so each rank compiles for itself", "Use one of the tested versions.")
    cure = "Activate compile-once before the first kernel, which guards every fork, or start workers with spawn."
    if versions.triton_version() < (3, 6):
        when = "any compile" if versions.triton_version() < (3, 2) else "a failed compile"
        return warning("fork", f"with this Triton, a worker that is forked after {when} can crash or hang", cure)
    return ok("fork", "this Triton has no known fork hazard")


def _check_patches(timeout_s: float) -> list[Finding]:
    def find_missing() -> list[str]:
        from torch._inductor import config

        config.compile_threads = 1  # Older versions start their workers as they are imported.
        missing = patch_targets.all_missing()
        if not patch_targets.is_torch_newer():
            return [patch_targets.describe_missing(*each) for each in missing]
        lost = patch_targets.lost_on_newer_torch(patch.purpose for patch, _ in missing)
        return [patch_targets.describe_newer_torch(lost)]

    missing = _in_child(find_missing, timeout_s)
    if isinstance(missing, str):
        return [warning("patches", f"importing what is patched {missing}", "Reinstall the package that failed.")]
    findings = [warning("patches", text, patch_targets.CURE) for text in missing]
    return findings or [ok("patches", "the installed versions have all that compile-once patches")]


def _check_tools(gpu_info: hardware.GpuInfo, facts: dict[str, str]) -> list[Finding]:
    from ..compilers import tools

    findings = tools.for_launchers()
    if not gpu_info.has_hardware:  # A container gets libcuda only with a GPU, so its absence is just a warning.
        findings = [
            warning(each.topic, each.text, each.cure) if each.topic == "libcuda" and each.cure else each
            for each in findings
        ]
    if "ROCm" not in facts and not versions.why_unsupported():
        archs = sorted({gpu.arch for gpu in gpu_info.gpus if isinstance(gpu.arch, int)})
        findings += dict.fromkeys(map(tools.check_ptxas, archs)) or [tools.check_ptxas(None)]
        path = tools.ptxas_path(max(archs, default=None))
        facts["ptxas"] = (path and toolchain.ptxas_release(path)) or "none"
        findings += hardware.check_toolkits(facts["CUDA"], facts["ptxas"], software.driver_cuda_version(), gpu_info)
    return findings


def _in_child(action: Callable[[], _T], timeout_s: float) -> _T | str:
    """Returns the action's result, or a phrase that says how it failed."""
    forks = multiprocessing.get_context("fork")
    reader, writer = forks.Pipe(duplex=False)

    def work() -> None:
        try:
            writer.send(action())
        except Exception as error:
            writer.send(f"failed with {describe(error)}")

    child = forks.Process(target=work, daemon=True)
    child.start()
    writer.close()
    try:
        result: _T | str = reader.recv() if reader.poll(timeout_s) else f"did not end in {timeout_s:g} s"
    except EOFError:
        child.join(timeout_s)
        result = f"crashed its process, with exit code {child.exitcode}"
    finally:
        reader.close()
        child.kill()
        child.join(1)  # One that is stuck inside the driver cannot be killed.
    return result
