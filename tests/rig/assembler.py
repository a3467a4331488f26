"""Counts compiles at `ptxas`, so that no stage of Triton is wrapped and all of them run in a worker process."""

import os
from pathlib import Path
from typing import NamedTuple

import triton


class Assembly(NamedTuple):
    rank: int
    caller: int
    niceness: int


def install(rank, before=":"):
    """`before` is shell code that runs in each assembly, with $PPID as its caller and $ptx as the kernel's file."""
    from triton.compiler import compiler

    for backend in compiler.backends.values():
        if hasattr(stage := vars(backend.compiler).get("make_cubin"), "__wrapped__"):
            backend.compiler.make_cubin = stage.__wrapped__
    tools = Path(triton.__file__).parent / "backends/nvidia/bin"
    for variable, tool in (("TRITON_PTXAS_PATH", "ptxas"), ("TRITON_PTXAS_BLACKWELL_PATH", "ptxas-blackwell")):
        if (tools / tool).exists():
            (script := rank.run / f"{tool}{rank.index}").write_text(
                f"""#!/bin/sh
cd {rank.run}
caller=$PPID
[ "$(cat /proc/$PPID/comm)" = sh ] && caller=$(cut -d' ' -f4 /proc/$PPID/stat)  # Triton 3.1 goes through a shell.
ptx=$(printf '%s\\n' "$@" | grep '[.]ptx$') && {{ echo {rank.index} $caller $(nice) >> assemblies; {before}; }}
exec {tools / tool} "$@"
"""
            )
            script.chmod(0o755)
            os.environ[variable] = str(script)


def assemblies(rank):
    path = rank.run / "assemblies"
    return [Assembly(*map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []


def until(name):
    """Shell code that waits for `rank.signal(name)`, for as long as the test's folder exists."""
    return f'while [ ! -e signal-{name} ] && [ -d "$PWD" ]; do sleep 0.05; done'
