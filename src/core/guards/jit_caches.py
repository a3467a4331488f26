"""The caches of other JIT compilers, which default to the home folder or a temporary one.

A cache that is moved starts empty on each node, so one is moved only if it is unusable, or if the user asks.
"""

import getpass
import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from ..cache import placement
from ..cache.placement import Placement
from ..errors import CompileOnceError
from ..patches import Patches
from ..settings import Settings
from ..utils.faults import Faults
from ..utils.log import log
from ..utils.signals import suppress

_PURPOSE = "jit"
_DOWNLOADS = "FLASHINFER_CUBIN_DIR"  # It keeps FlashInfer's downloads where they are, when its builds move.
_USER_CACHE = "$XDG_CACHE_HOME/"
_USER_TEMPORARY = "$TMPDIR/$USER/"


@dataclass(frozen=True)
class JitCache:
    """Where one compiler keeps its cache, and what it needs of that folder."""

    name: str
    variable: str
    default: str
    needs: str  # A package, or the platform that torch was built for.
    holds_code: bool = False  # The host maps its files, which a noexec mount forbids.
    writes_on_hit: bool = False
    holds_downloads: bool = False
    subfolder: str = ""  # What the tool appends to its variable.
    is_list: bool = False  # The variable lists folders that are all read. The first is also written.

    @property
    def folders(self) -> list[str]:
        """As the variable has them, or else the default."""
        chosen = os.environ.get(self.variable)
        if chosen is None:
            return [str(self._default_folder())]
        return chosen.split(os.pathsep) if self.is_list else [chosen]

    @property
    def folder(self) -> Path:
        """Where the cache is now. It starts with `~` for a user who has no home folder."""
        if self.variable in os.environ and (chosen := self.folders[0]):
            return Path(os.path.abspath(os.path.expanduser(chosen)), self.subfolder)
        return self._default_folder()

    def _default_folder(self) -> Path:
        if self.default.startswith(_USER_CACHE):
            return placement.user_cache() / self.default.removeprefix(_USER_CACHE)
        if self.default.startswith(_USER_TEMPORARY):
            user = "~"  # These tools fail for a user who has no name, as others do for one who has no home.
            with suppress(KeyError, OSError):
                user = os.path.join(os.environ.get("TMPDIR") or "/tmp", getpass.getuser())
            return Path(user, self.default.removeprefix(_USER_TEMPORARY))
        return Path(os.path.expanduser(self.default))

    @property
    def is_understood(self) -> bool:
        """Whether its variable is unset, or plainly names one folder. Each tool reads other values in its own way."""
        return self.variable not in os.environ or _is_one_folder(self.folders[0])

    @property
    def is_installed(self) -> bool:
        if self.needs in ("cuda", "hip"):
            import torch

            return bool(getattr(torch.version, self.needs))
        return _is_installed(self.needs)


EXTENSIONS = JitCache(
    "torch.utils.cpp_extension",
    "TORCH_EXTENSIONS_DIR",
    "$XDG_CACHE_HOME/torch_extensions",
    "torch",
    holds_code=True,
    writes_on_hit=True,
)
TILELANG = JitCache("TileLang", "TILELANG_CACHE_DIR", "~/.tilelang/cache", "tilelang", holds_code=True, is_list=True)
CACHES = (
    EXTENSIONS,
    JitCache("Jiterator", "PYTORCH_KERNEL_CACHE_PATH", "$XDG_CACHE_HOME/torch/kernels", "cuda"),
    JitCache("CUDA driver", "CUDA_CACHE_PATH", "~/.nv/ComputeCache", "cuda"),
    JitCache("MIOpen", "MIOPEN_CUSTOM_CACHE_DIR", "~/.cache/miopen", "hip", writes_on_hit=True),
    JitCache("MIOpen tuning", "MIOPEN_USER_DB_PATH", "~/.config/miopen", "hip", writes_on_hit=True),
    JitCache("ROCm comgr", "AMD_COMGR_CACHE_DIR", "$XDG_CACHE_HOME/comgr", "hip"),
    JitCache("CuPy", "CUPY_CACHE_DIR", "~/.cupy/kernel_cache", "cupy"),
    JitCache("DeepGEMM", "DG_JIT_CACHE_DIR", "~/.deep_gemm", "deep_gemm"),
    TILELANG,
    JitCache("CuTe DSL", "CUTE_DSL_CACHE_DIR", "$TMPDIR/$USER/cutlass_python_cache", "cutlass"),
    JitCache(
        "FlashAttention-4",
        "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR",
        "$TMPDIR/$USER/flash_attention_cute_dsl_cache",
        "flash_attn.cute",
        writes_on_hit=True,
    ),
    JitCache("QuACK", "QUACK_CACHE_DIR", "$TMPDIR/$USER/quack_cache", "cutlass", writes_on_hit=True),
    JitCache(
        "cuDNN frontend", "CUDNN_FRONTEND_COMPILED_CACHE", "$XDG_CACHE_HOME/cudnn_frontend/compiled_plans", "cudnn"
    ),
    JitCache("cuTile", "CUDA_TILE_CACHE_DIR", "$XDG_CACHE_HOME/cutile-python", "cuda.tile", writes_on_hit=True),
    JitCache("TVM FFI", "TVM_FFI_CACHE_DIR", "~/.cache/tvm-ffi", "tvm_ffi", holds_code=True, writes_on_hit=True),
    JitCache(
        "FlashInfer",
        "FLASHINFER_WORKSPACE_BASE",
        "~/.cache/flashinfer",
        "flashinfer",
        holds_code=True,
        writes_on_hit=True,
        holds_downloads=True,
        subfolder=".cache/flashinfer",
    ),
)


def installed() -> list[JitCache]:
    """The caches of the compilers that are installed, each with its `name`, `variable` and `folder`."""
    return [cache for cache in CACHES if cache.is_installed]


def why_unusable(cache: JitCache) -> str | None:
    """The reason, if there is one. The check creates no folder, and writes nothing to a network mount."""
    # A filled cache that cannot be written was built into an image, which may have no compiler to fill another.
    if not cache.writes_on_hit and not os.access(cache.folder, os.W_OK) and _is_filled(cache.folder):
        return None
    return placement.probe(cache.folder, code=cache.holds_code)


def install(settings: Settings, patches: Patches, faults: Faults) -> dict[str, Placement]:
    """Returns the caches that were moved, by name."""
    moved = {}
    for cache in CACHES:
        with faults.guard(f"placing the cache of {cache.name}", "it stays where it is"):
            if cache.is_installed and (found := _place(cache, settings)):
                _move(cache, found, patches)
                if found.reason:
                    moved[cache.name] = found
    if unusable := {name: found for name, found in moved.items() if found.unusable}:
        lines = (f"{name}'s cache {it.wanted} {it.reason}, so {it.folder} is used" for name, it in unusable.items())
        log.warning("%s", "; ".join(lines))
    return moved


def list_of(folders: list[str]) -> str:
    """`folders` begins with one of ours."""
    if os.pathsep in folders[0]:
        raise CompileOnceError(f"{folders[0]} could be read as a list of folders: set cache_dir to one with no colon")
    return os.pathsep.join(folders)


def _move(cache: JitCache, found: Placement, patches: Patches) -> None:
    still_read = cache.folders[0 if found.is_copy else 1 :] if cache.is_list else []
    if cache.holds_downloads and not os.environ.get(_DOWNLOADS) and not _is_installed("flashinfer_cubin"):
        patches.variable(_DOWNLOADS, str(found.wanted / "cubins"))
    patches.variable(cache.variable, list_of([str(found.folder), *still_read]))


def _place(cache: JitCache, settings: Settings) -> Placement | None:
    wanted = cache.folder
    if not cache.is_understood:
        return None
    if settings.move_jit_caches and settings.cache_dir and not wanted.is_relative_to(settings.cache_dir):
        return Placement(_new_folder(cache, settings), wanted, "is outside cache_dir")
    if cache.holds_downloads:  # A compute node may have no way to fetch them again.
        return None
    if {placement.private_name(), _PURPOSE} <= set(wanted.parts):
        # A parent moved it, perhaps on another node or for another torch, and has said why.
        return Placement(_new_folder(cache, settings), wanted)
    if settings.move_jit_caches and (network := placement.network_type(wanted)):
        return Placement(_new_folder(cache, settings), wanted, f"is on a network file system ({network})")
    if reason := why_unusable(cache):
        return Placement(_new_folder(cache, settings), wanted, reason, unusable=True)
    return None


def _new_folder(cache: JitCache, settings: Settings) -> Path:
    import torch

    if settings.cache_dir:
        home = placement.place(Path(settings.cache_dir, _PURPOSE), _PURPOSE, private=True).folder
    else:
        home = placement.local_folder(_PURPOSE)
    # Given a folder, torch and MIOpen leave out the subfolder that keeps the builds of different versions apart.
    folder = home / f"{sys.implementation.cache_tag}-torch-{torch.__version__}" / cache.variable.lower()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _is_installed(module: str) -> bool:
    """Imports nothing, not even the package of a submodule."""
    package, _, submodule = module.partition(".")
    if module in sys.modules:
        return sys.modules[module] is not None
    if package in sys.modules:  # One that was put there by hand may have no spec, and then looking for one raises.
        folders = getattr(sys.modules[package], "__path__", ())
    elif spec := importlib.util.find_spec(package):
        folders = spec.submodule_search_locations or ()
    else:
        return False
    return not submodule or any(os.path.isdir(os.path.join(folder, submodule)) for folder in folders)


def _is_one_folder(value: str) -> bool:
    """Not a list, a URL, a template, a word such as `off`, or `/dev/null`, which switches a cache off."""
    is_plain = value.startswith("/") and value == value.strip() and not re.search(r"[:;,$%{]", value)
    return is_plain and not value.startswith(os.devnull)


def _is_filled(folder: Path) -> bool:
    return any(files for _, _, files in os.walk(folder))
