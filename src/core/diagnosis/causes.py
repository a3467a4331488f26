"""The likely cause of a failure, and its cure. Measured limits are trusted over the text of the error."""

import re
from typing import NamedTuple

from ..utils.text import format_size
from .failure import Failure, Stage

_MAX_PROGRAMS = (2**31 - 1, 65_535, 65_535)
_ALWAYS_GRANTED_BYTES = 48 << 10  # More shared memory than this has to be asked of the driver.
_SHRINK_CURE = "Lower its block sizes or num_stages, or let job.choose() fall back to another implementation."
_STICKY_ERRORS = (
    "illegal memory access|illegal instruction|misaligned address|device-side assert|unspecified launch failure|"
    "hardware stack error|invalid program counter|uncorrectable ECC error|launch timed out"
)


class Cause(NamedTuple):
    """A cause and its cure, as they appear in a note."""

    text: str
    cure: str


CONTEXT_LOST = Cause(
    "this kernel, or one before it, faulted on the GPU. The CUDA context is lost: every later call will fail",
    "Restart the process. CUDA_LAUNCH_BLOCKING=1 or compute-sanitizer finds the kernel; check its masks and strides.",
)

BY_TEXT = {
    _STICKY_ERRORS: CONTEXT_LOST,
    "out of resource: shared memory": Cause("the kernel needs more shared memory than this GPU has", _SHRINK_CURE),
    "out of resource: tensor memory": Cause("the kernel needs more tensor memory than this GPU has", _SHRINK_CURE),
    "out of resource: threads|too many resources requested": Cause(
        "the kernel's threads need more registers than a block has", "Lower num_warps, or its block sizes."
    ),
    "no kernel image is available|device kernel image is invalid|unsupported toolchain": Cause(
        "the binary is for another GPU, or comes from a CUDA that is newer than the driver",
        "Upgrade the driver, or install torch and Triton for the driver's CUDA. `compile-once doctor` compares them.",
    ),
    "cannot be accessed from Triton": Cause(
        "a tensor argument is not on this GPU", "Move it there, or call torch.cuda.set_device() on this rank."
    ),
    "out of memory": Cause(
        "the GPU has no memory left for the kernel's code or its spilled registers",
        "Lower the batch size, or call torch.cuda.empty_cache() before the kernel's first launch.",
    ),
    "0 active drivers": Cause(
        "torch sees no GPU", "Run `compile-once doctor`, which checks the driver and the build of torch."
    ),
    "Cannot re-initialize CUDA|initialization error": Cause(
        "this process was forked after CUDA had started",
        "Launch kernels in the rank and not in its workers, or start the workers with the spawn method.",
    ),
    "libcuda.so.1: cannot open shared object": Cause(
        "the loader does not find libcuda.so.1", "Add the folder of NVIDIA's driver to LD_LIBRARY_PATH."
    ),
    "Register allocation failed|Insufficient registers": Cause(
        "the kernel needs more registers than it is allowed", "Raise maxnreg, or lower num_warps or its block sizes."
    ),
    "not supported in this architecture|not supported on CUDA arch|requires .target sm_": Cause(
        "the kernel uses a type or an instruction that this GPU lacks",
        "Use another dtype, or let job.choose() fall back to another implementation.",
    ),
}

_BY_STAGE = {
    Stage.COMPILE: Cause(
        "the kernel's source does not compile with these arguments",
        "Correct what the error points at. If the kernel works elsewhere, compare the versions of Triton.",
    ),
    Stage.BUILD: Cause(
        "the launcher could not be built or loaded, though the compiler and the headers are there",
        "The compiler's own message is above the traceback. Check that TMPDIR has room and is not mounted noexec.",
    ),
}
_NO_CLUE = Cause("none that is known", "Run `compile-once doctor` on this node, and rerun with CUDA_LAUNCH_BLOCKING=1.")


def is_sticky_error(message: str) -> bool:
    """Whether CUDA fails every call after this error, for the rest of the process."""
    return bool(re.search(_STICKY_ERRORS, message))


def cause_of(failure: Failure) -> Cause:
    if is_sticky_error(failure.message):
        return CONTEXT_LOST
    for tool in failure.broken_tools:
        return Cause(tool.text, tool.cure)
    by_text = (cause for pattern, cause in BY_TEXT.items() if re.search(pattern, failure.message))
    return _over_limit(failure) or next(by_text, None) or _bad_launch(failure) or _BY_STAGE.get(failure.stage, _NO_CLUE)


def _over_limit(failure: Failure) -> Cause | None:
    needs, has = failure.needs, failure.has
    if needs.shared_bytes and has.shared_bytes and needs.shared_bytes > has.shared_bytes:
        needed, limit = format_size(needs.shared_bytes), format_size(has.shared_bytes)
        return Cause(f"the kernel needs {needed} of shared memory, and this GPU has {limit}", _SHRINK_CURE)
    if needs.threads and has.threads and needs.threads > has.threads:
        amounts = f"{needs.threads} threads a block, and this GPU allows it {has.threads}"
        return Cause(f"the kernel needs {amounts}", "Lower num_warps.")
    if needs.arch and has.arch and needs.arch != has.arch:
        cure = "Call torch.cuda.set_device() before the first launch, and unset TRITON_OVERRIDE_ARCH."
        return Cause(f"the kernel was compiled for {needs.arch}, and this GPU is {has.arch}", cure)
    return None


def _bad_launch(failure: Failure) -> Cause | None:
    """The driver answers "invalid argument" to every launch that it refuses, so the reason has to be worked out."""
    if not re.search("invalid argument|invalid configuration", failure.message):
        return None
    for axis, (programs, limit) in enumerate(zip(failure.grid, _MAX_PROGRAMS, strict=False)):
        if not 0 <= programs <= limit:
            cure = "Put the largest dimension on axis 0, or split the batch."
            return Cause(f"the grid has {programs} programs on axis {axis}, where CUDA allows 0 to {limit}", cure)
    if (shared := failure.needs.shared_bytes or 0) > _ALWAYS_GRANTED_BYTES:
        return Cause(f"the driver refused the kernel's {format_size(shared)} of shared memory", _SHRINK_CURE)
    cure = "Lower num_warps, num_ctas or the block sizes, or let job.choose() fall back to another implementation."
    return Cause("the driver refused the size of the kernel's blocks or clusters, or one of its arguments", cure)
