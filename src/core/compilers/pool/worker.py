"""What a compile worker does: it runs Triton's stages from TTIR on, and sends each one's output to the rank.

::

    rank                               worker
                              ◀──      its process id, from the server
    Setup                     ──▶
                              ◀──      None, or why it would not compile as the rank does
    (module's text, metadata) ──▶
                              ◀──      StageResult for each stage, or a text if one fails

The rank stops a compile by hanging up.
"""

import os
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from . import ttgir
from .ttgir import Needs

Knobs = dict[str, dict[str, object]]
_LOWEST_PRIORITY = 19
_EMPTY_KERNEL = "define ptx_kernel void @empty() { ret void }"


@dataclass(frozen=True)
class Setup:
    """All that shapes a compile, apart from the kernel."""

    target: Any
    options: dict[str, Any]
    stage_arguments: tuple[Any, ...]  # What `add_stages` takes after the options.
    stages: list[str]  # Those that the worker is to run.
    fingerprint: str
    variables: dict[str, str]
    knobs: Knobs
    reads_needs: bool
    is_background: bool


@dataclass(frozen=True)
class StageResult:
    """The output of one stage, with Triton's metadata as that stage left it."""

    output: str | bytes
    metadata: dict[str, Any]
    needs: Needs | None


def fingerprint(backend: Any, options: Any) -> str:
    """Equal in two processes only if they have the same backend, assembler and options."""
    return repr((source_file(backend), backend.hash(), options.hash()))


def source_file(backend: Any) -> str:
    return str(type(backend).parse_options.__code__.co_filename)


def knob_groups() -> dict[str, Any]:
    knobs = sys.modules.get("triton.knobs")
    return {name: group for name, group in vars(knobs).items() if isinstance(group, knobs.base_knobs)} if knobs else {}


def prepare(connection: Connection) -> None:
    """Do once, before any fork, what every worker would repeat: import Triton and ask `ptxas` for its version.

    Making PTX sets options of LLVM for the rest of a process, and on Triton 3.2 and 3.3 they shape every later kernel:
    pointers to shared memory then have 32 bits. Each worker compiles only once, so an empty kernel sets them here.
    """
    from triton._C.libtriton import llvm
    from triton.compiler import compiler

    with connection:
        target, options = connection.recv()
    backend = compiler.make_backend(target)
    backend.hash()
    if target.backend == "cuda":
        llvm.init_targets()
        backend.make_ptx(_EMPTY_KERNEL, {}, backend.parse_options(options), target.arch)


def serve(connection: Connection) -> None:
    from triton.compiler import compiler

    setup: Setup = connection.recv()
    os.environ.clear()
    os.environ.update(setup.variables)
    for name, group in knob_groups().items():
        vars(group).update(setup.knobs[name])
    backend = compiler.make_backend(setup.target)
    options = backend.parse_options(setup.options)
    if fingerprint(backend, options) != setup.fingerprint:  # torch.compile may have chosen another ptxas since.
        for value in type(backend).parse_options.__globals__.values():
            getattr(value, "cache_clear", lambda: None)()
        backend = compiler.make_backend(setup.target)
        if (own := fingerprint(backend, options)) != setup.fingerprint:
            connection.send(f"its compiler is {own}, and the rank's is {setup.fingerprint}")
            return
    connection.send(None)
    if setup.is_background:
        os.nice(_LOWEST_PRIORITY)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, *setup.stage_arguments)
    text, metadata = connection.recv()
    try:
        module = ttgir.parse(text, backend)
        for name in setup.stages:
            module = stages[name](module, metadata)
            output = module if isinstance(module, bytes) else str(module)
            needs = ttgir.needs_of(str(output), backend, options) if setup.reads_needs and name == "ttgir" else None
            connection.send(StageResult(output, metadata, needs))
    except Exception as error:
        connection.send(f"{type(error).__name__}: {error}")
