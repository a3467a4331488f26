"""Counts compiles at the compiler, with no help from compile-once. Used by the demo, the tests and the benchmarks.

Each run of a backend's last stage appends a line to the file that the variable COMPILE_LOG names.
"""

import functools
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import wrapt

VARIABLE = "COMPILE_LOG"


class Compile(NamedTuple):
    name: str
    key: str
    rank: int
    in_worker: bool


def read(path: Path) -> list[Compile]:
    return [Compile(*json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []


def install(rank: int, in_worker: Callable[[], object] | None = None) -> None:
    """Count in this process and in Inductor's workers. Each worker first calls `in_worker`, which must pickle."""
    os.environ[f"{VARIABLE}_RANK"] = f"{rank} {os.getpid()}"
    _hook_backends()

    def submit(original: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return original(_run_in_worker, in_worker, *args, **kwargs)

    def reach_workers(module: Any) -> None:
        wrapt.wrap_function_wrapper(module, "SubprocPool.submit", submit)

    wrapt.register_post_import_hook(reach_workers, "torch._inductor.compile_worker.subproc_pool")


def around_last_stage(hook: Callable[..., bytes]) -> None:
    """Route the stage that makes a binary through `hook(stage, instance, args, kwargs)`, in every backend."""
    from triton.compiler import compiler

    backends = [each.compiler for each in getattr(compiler, "backends", {}).values()] or [compiler.CUDABackend]
    for backend in backends:
        for stage in {"make_cubin", "make_hsaco"} & vars(backend).keys():
            wrapt.wrap_function_wrapper(backend, stage, hook)


@functools.cache
def _hook_backends() -> None:
    wrapt.register_post_import_hook(lambda _: around_last_stage(_record), "triton")


def _record(stage: Callable[..., bytes], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    code, metadata, options = args[:3]
    # Triton 2.3 passes neither name nor key along, so they are taken from the code and the options.
    name = metadata.get("name") or code.split(".entry ")[1].split("(")[0]
    key = metadata.get("hash") or _digest(code, options)
    rank, pid = map(int, os.environ[f"{VARIABLE}_RANK"].split())
    with open(os.environ[VARIABLE], "a") as log:
        log.write(json.dumps([name, key, rank, pid != os.getpid()]) + "\n")
    return stage(*args, **kwargs)


def _digest(code: str, options: Any) -> str:
    return hashlib.sha256(f"{code}{options.hash()}".encode()).hexdigest()


def _run_in_worker(prepare: Callable[[], object] | None, job: Callable[..., Any], *args: Any) -> Any:
    _hook_backends()
    if prepare:
        prepare()
    return job(*args)
