"""Checks where a job would keep its caches and its shared memory, and what killed jobs have left there."""

import shutil
from pathlib import Path

from ..cache import placement
from ..compilers.locations import INDUCTOR, TRITON
from ..diagnosis.findings import Finding, ok, problem, warning
from ..errors import CompileOnceError
from ..guards import extensions, jit_caches, shm
from ..settings import Settings
from ..utils.text import format_size, plural

_SET_CACHE_DIR = "Set COMPILE_ONCE_CACHE_DIR to a folder on a local disk."


def check_caches(settings: Settings, *, with_triton: bool) -> tuple[list[Finding], Path | None]:
    """Places each cache as a job would. Also returns Triton's folder, if there is one."""
    findings, triton_dir = [], None
    for cache in (INDUCTOR, TRITON) if with_triton else (INDUCTOR,):
        topic, wanted = f"{cache.name} cache", cache.wanted(settings)
        try:
            found = cache.place(settings)
        except CompileOnceError as error:
            findings.append(problem(topic, f"{wanted} cannot be used, and {error}", _SET_CACHE_DIR))
            continue
        findings.append(_check_place(topic, found))
        triton_dir = found.folder if cache is TRITON else triton_dir
    return findings, triton_dir


def check_other_caches() -> list[Finding]:
    findings = []
    for cache in jit_caches.installed():
        where = f"{cache.name}: {cache.folder}"
        cure = f"Set {cache.variable} to a folder on a local disk."
        if not cache.is_understood:
            text = f"{cache.name}: {cache.variable} is not one absolute path, so it is neither checked nor moved"
            findings.append(ok("other cache", text))
        elif reason := jit_caches.why_unusable(cache):
            moves = "" if cache.holds_downloads else ", so compile-once moves it"
            findings.append(warning("other cache", f"{where} {reason}{moves}", cure))
        elif cache is jit_caches.TILELANG and (network := placement.network_type(cache.folder)):
            findings.append(ok("other cache", f"{where} is on {network}, so its live cache moves to this node"))
        elif network := placement.network_type(cache.folder):
            cure = cure if cache.holds_downloads else f"{cure} COMPILE_ONCE_MOVE_JIT_CACHES=1 moves all such caches."
            findings.append(warning("other cache", f"{where} is on {network}, where builds can collide", cure))
        else:
            findings.append(ok("other cache", f"{where}, on {placement.file_system(cache.folder)}"))
    for lock in extensions.stale_locks():
        cure = "Delete the file. A job with compile-once active does that by itself, and one without it hangs."
        findings.append(warning("stale lock", f"{lock} was left by a build that is dead", cure))
    return findings


def check_shared_memory() -> list[Finding]:
    topic = str(shm.SHM)
    cure = "Give the container more: docker --shm-size 8g, or on Kubernetes an emptyDir with medium: Memory."
    if reason := placement.probe(shm.SHM, code=False) if shm.SHM.is_dir() else "does not exist":
        return [problem(topic, f"it {reason}, and DataLoader workers and NCCL need it", cure)]
    disk = shutil.disk_usage(shm.SHM)
    room = f"{format_size(disk.free)} free of {format_size(disk.total)}"
    is_small = disk.total and disk.free < placement.SHM_BYTES
    findings = [warning(topic, f"{room}: workers die of SIGBUS when it fills", cure) if is_small else ok(topic, room)]
    if unused := [path for each in shm.list_datasets() if each.use is shm.Use.UNUSED for path in each.paths]:
        text = f"{plural(len(unused), 'segment')} of mosaicml-streaming that no process uses"
        findings.append(warning("stale segments", text, "Run: compile-once shm clean"))
    return findings


def _check_place(topic: str, found: placement.Placement) -> Finding:
    disk = shutil.disk_usage(found.folder)
    where = f"{found.folder}, on {placement.file_system(found.folder)} with {format_size(disk.free)} free"
    if found.reason:
        cure = "None is needed while compile-once is active. COMPILE_ONCE_CACHE_DIR chooses another place."
        return warning(topic, f"{found.wanted} {found.reason}, so a job uses {where}", cure)
    if placement.network_type(found.folder):
        return warning(topic, f"{where}: nodes that share a live cache can fail with ESTALE", _SET_CACHE_DIR)
    if disk.total and disk.free < placement.MIN_FREE_BYTES:
        cure = "Make room, or set COMPILE_ONCE_CACHE_DIR."
        return warning(topic, f"{where}, which one model's kernels can fill", cure)
    return ok(topic, where)
