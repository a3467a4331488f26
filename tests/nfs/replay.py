"""Compiles each kernel for real once, and from then on replays what each stage made.

The guest has one slow CPU. Real compiles would take turns on it, where on a cluster they overlap. Triton's front end,
its keys and all its cache code still run for real.
"""

import functools
import random
import time

from triton.backends import backends

from compile_once.core.compilers.triton import backend_changes

STAGE_S = (0.01, 0.03)

compiled = []  # The key of each kernel that has been through the last stage in this process.
_recorded = {}
_pauses = random.SystemRandom()


def install():
    for backend in backends.values():
        backend.compiler.add_stages = _replaying(backend.compiler.add_stages)
    backend_changes._changes = lambda: iter(())  # The binaries are the installed back end's, so they keep its keys.


def _replaying(original):
    def add_stages(backend, stages, *args):
        original(backend, stages, *args)
        stages.update({name: functools.partial(_run, name, stage) for name, stage in stages.items()})

    return add_stages


def _run(name, stage, module, metadata):
    if name in ("cubin", "hsaco"):
        compiled.append(metadata["hash"])
    if (key := (metadata["hash"], name)) in _recorded:
        time.sleep(_pauses.uniform(*STAGE_S))
        output, learnt = _recorded[key]
        metadata.update(learnt)
        return output
    output = stage(module, metadata)
    _recorded[key] = output if isinstance(output, bytes) else str(output), dict(metadata)
    return output
