"""Checks where a job would keep its caches and its shared memory, and what killed jobs have left there."""

import shutil
from pathlib import Path

from ..cache import jit_caches, placement
from ..compilers import versions
from ..errors import CompileOnceError
from ..guards import extensions, segments
from ..report import plural
from ..settings import Settings
from .findings import Finding, ok, problem, size, warning

_SET_CACHE_DIR = "Set COMPILE_ONCE_CACHE_DIR to a folder on a local disk."


def check_caches(settings: Settings, *, with_triton: bool) -> tuple[list[Finding], Path | None]:
    """Places each as a job does. Also gives the folder of Triton's, if there is one."""
    stocks = {"Inductor": versions.inductors_folder()} | ({"Triton": versions.tritons_folder()} if with_triton else {})
    findings, tritons, chosen = [], None, settings.cache_dir
    for name, stock in stocks.items():
        topic, wanted = f"{name} cache", Path(chosen, name.lower()) if chosen else stock
        try:
            found = placement.place(wanted, name.lower(), private=name == "Triton", allow_network=bool(chosen))
        except CompileOnceError as error:
            findings.append(problem(topic, f"{wanted} cannot be used, and {error}", _SET_CACHE_DIR))
            continue
        findings.append(_check_place(topic, found))
        tritons = found.folder if name == "Triton" else tritons
    return findings, tritons


def check_other_caches() -> list[Finding]:
    findings = []
    for cache in jit_caches.survey():
        where = f"{cache.name}: {cache.folder}"
        cure = f"Set {cache.variable} to a folder on a local disk."
        if reason := jit_caches.why_unusable(cache):
            moves = "" if cache.holds_downloads else ", so compile-once moves it"
            findings.append(warning("other cache", f"{where} {reason}{moves}", cure))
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
    topic = str(segments.SHM)
    cure = "Give the container more: docker --shm-size 8g, or on Kubernetes an emptyDir with medium: Memory."
    if reason := placement.why_unfit(segments.SHM, code=False) if segments.SHM.is_dir() else "does not exist":
        return [problem(topic, f"it {reason}, and DataLoader workers and NCCL need it", cure)]
    disk = shutil.disk_usage(segments.SHM)
    room = f"{size(disk.free)} free of {size(disk.total)}"
    is_small = disk.total and disk.free < placement.SHM_BYTES
    findings = [warning(topic, f"{room}: workers die of SIGBUS when it fills", cure) if is_small else ok(topic, room)]
    if unused := [path for each in segments.survey() if each.use is segments.Use.UNUSED for path in each.paths]:
        text = f"{plural(len(unused), 'segment')} of mosaicml-streaming that no process uses"
        findings.append(warning("stale segments", text, "Run: compile-once shm clean"))
    return findings


def _check_place(topic: str, found: placement.Place) -> Finding:
    disk = shutil.disk_usage(found.folder)
    where = f"{found.folder}, on {placement.file_system(found.folder)} with {size(disk.free)} free"
    if found.reason:
        cure = "None is needed while compile-once is active. COMPILE_ONCE_CACHE_DIR chooses another place."
        return warning(topic, f"{found.wanted} {found.reason}, so a job uses {where}", cure)
    if placement.network_type(found.folder):
        return warning(topic, f"{where}: nodes that share a live cache can fail with ESTALE", _SET_CACHE_DIR)
    if disk.total and disk.free < placement.ROOMY_BYTES:
        return warning(
            topic, f"{where}, which one model's kernels can fill", "Make room, or set COMPILE_ONCE_CACHE_DIR."
        )
    return ok(topic, where)
