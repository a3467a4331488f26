"""Shares the output of CuTe DSL's passes, for FlashAttention-4, QuACK and its other users. Each rank still traces."""

import contextlib
import importlib
import io
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from .. import patch_table
from ..entries import EntryKey, EntryKind, Files
from ..patches import Patches
from ..utils.files import digest_of
from . import kernels, verify
from .context import sharing_context

_GUARD = ("sharing a kernel of CuTe DSL", "this rank compiles it")
_FILE = "module.mlirbc"
# With these the passes print, or write or read files that the name does not cover.
_NEEDS_THE_PASSES = re.compile(r"/|dump|print|path|link-libraries|diagnostic|remark|timing|verbose|[ '\"=,]-v\b")
_DIAGNOSTICS = ("warnings_filter", "remark_output", "collect_compiler_diagnostics", "warnings_as_errors")
_CACHE_SWITCHES = ("CUTE_DSL_NO_CACHE", "CUTE_DSL_DISABLE_FILE_CACHING")
_HELION_PREFIX = "helion_cute_autotune_"  # Of the temporary cache in which Helion discards its candidates.


def install(patches: Patches) -> None:
    patches.apply(patch_table.CUTE_PASSES, _run_passes)


def _run_passes(original: Callable[..., Any], compiler: Any, module: Any, pipeline: str, *args: Any, **kw: Any) -> Any:
    key = None
    if context := sharing_context():
        with context.faults.guard(*_GUARD):
            key = _entry_key(module, pipeline, args, kw) if _is_plain(compiler, pipeline, kw) else None
    if not (context and key):
        return original(compiler, module, pipeline, *args, **kw)

    # The hook adds checks of the arguments that are in no name, so each rank runs it on the shared result.
    hook, compiler._post_compile_hook = compiler._post_compile_hook, None
    with contextlib.ExitStack() as scope:
        scope.callback(setattr, compiler, "_post_compile_hook", hook)
        kernel, lowered = kernels.SharedKernel(context, key, scope, _to_compare), None
        with context.faults.guard(*_GUARD):
            if entry := kernel.find():
                lowered = _ir().Module.parse(entry.files[_FILE])
        if lowered is None:
            original(compiler, module, pipeline, *args, **kw)
            kernel.publish(lambda: {_FILE: _bytecode(module)})
        else:
            _replace_contents(module, lowered)
    if hook:
        hook(module)
    return module


def _is_plain(compiler: Any, pipeline: str, options: dict[str, Any]) -> bool:
    if type(compiler).__module__ != patch_table.CUTE_PASSES.targets[0].module:
        return False
    if "cubin-format" not in pipeline or _NEEDS_THE_PASSES.search(pipeline):
        return False
    if any(map(options.get, _DIAGNOSTICS)) or _ir()._GlobalDebug.flag:
        return False
    is_cache_off = any(
        os.environ.get(name, "").strip().lower() in ("1", "true", "on", "yes") for name in _CACHE_SWITCHES
    )
    return not is_cache_off and not os.path.basename(os.environ.get("CUTE_DSL_CACHE_DIR", "")).startswith(
        _HELION_PREFIX
    )


def _entry_key(module: Any, pipeline: str, args: tuple[Any, ...], options: dict[str, Any]) -> EntryKey:
    """The passes, libNVVM and ptxas are all in one library, of which there is one for each major version of CUDA."""
    library = str(sys.modules["cutlass._mlir._mlir_libs._cutlass_ir"].__file__)
    version = sys.modules["cutlass"].__version__, os.path.basename(library), os.path.getsize(library)
    traced = digest_of(_bytecode(module))
    return kernels.entry_key(EntryKind.CUTE, _name_of(module), traced, pipeline, args, sorted(options.items()), version)


def _name_of(module: Any) -> str:
    """The host function's name, without the arguments' types that follow it."""
    functions = [each for each in module.body.operations if each.operation.name == "func.func"]
    name = functions[-1].attributes["sym_name"].value if functions else "without a name"
    return str(re.sub(r"^cutlass_(__call___)?|_(object_at|Tensor|Fake|Ptr).*", "", name))


def _bytecode(module: Any) -> bytes:
    module.operation.write_bytecode(buffer := io.BytesIO())
    return buffer.getvalue()


def _replace_contents(module: Any, other: Any) -> None:
    """In place, as the passes do. The callers keep the module that they passed."""
    for operation in reversed(list(module.body.operations)):
        operation.operation.erase()
    for operation in list(other.body.operations):
        module.body.append(operation)
    attributes, wanted = module.operation.attributes, other.operation.attributes
    for name in [attributes[index].name for index in range(len(attributes))]:
        del attributes[name]
    for index in range(len(wanted)):
        attributes[wanted[index].name] = wanted[index].attr


def _to_compare(own: Files, received: Files) -> tuple[verify.Parts, verify.Parts]:
    def parts(files: Files) -> verify.Parts:
        return {"lowered module": str(_ir().Module.parse(files[_FILE])).splitlines()}

    return parts(own), parts(received)


def _ir() -> Any:
    return importlib.import_module("cutlass._mlir.ir")
