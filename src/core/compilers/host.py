"""What shapes a C++ build besides its source and command line: the compiler, the processor and the headers."""

import functools
import os
import platform
import re
import shlex
import subprocess
from collections.abc import Collection
from pathlib import Path

_PROCESSOR = re.compile(r"^(?:vendor_id|cpu family|model|flags|Features|CPU implementer|CPU part|cpu|isa)\s*:.*", re.M)
_HEADER_PATHS = ("CPATH", "CPLUS_INCLUDE_PATH")
_SEARCH_PATHS = (*_HEADER_PATHS, "LIBRARY_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX")
# The group is empty for any form but `<a/relative/path.h>`.
_INCLUDE = re.compile(r"(?:#\s*(?:include|embed)|__has_include)(?:_next)?\b[\s(]*(?:<((?:[\w-]+/)*[\w.-]+)>)?")
# The usual headers of the standard libraries, and those of the system that Python's, torch's and TileLang's include.
_C_NAMES = "assert ctype errno fenv float inttypes limits locale math signal stdarg stddef stdint stdio stdlib string"
_OTHER_NAMES = """
    algorithm any array atomic bit bitset chrono complex condition_variable ctime deque exception filesystem
    forward_list fstream functional initializer_list iomanip iostream iterator limits list map memory mutex new numeric
    optional ostream queue random ranges set shared_mutex sstream stdexcept string string_view thread tuple type_traits
    typeindex unordered_map unordered_set utility variant vector version dlfcn.h linux/futex.h omp.h pthread.h
    semaphore.h stdbool.h sys/stat.h sys/syscall.h sys/time.h time.h unistd.h wchar.h
"""
_SYSTEM_HEADERS = (
    *(header for name in _C_NAMES.split() for header in (f"{name}.h", f"c{name}")),
    *_OTHER_NAMES.split(),
    *{"x86_64": ["immintrin.h", "x86intrin.h"], "aarch64": ["arm_neon.h"]}.get(platform.machine(), []),
)


def identity(compiler: str) -> tuple[object, ...]:
    """`compiler` is a command, such as `g++` or `ccache clang++`."""
    return _version(compiler, os.environ.get("PATH")), _processor(), [os.environ.get(name) for name in _SEARCH_PATHS]


def has_only_known_headers(source: str, compiler: str, folders: Collection[str], names: Collection[str]) -> bool:
    """Whether each header is the system's, in the package's `folders`, or among `names`. No key has a header's content.

    The command must give the package's headers by `-I`, which comes before the folders of the variables.
    """
    for header in set(_INCLUDE.findall(source)).difference(_SYSTEM_HEADERS, names):
        if not any(os.path.isfile(os.path.join(folder, header)) for folder in folders):
            return False
    paths = tuple(map(os.environ.get, _HEADER_PATHS))
    return not any(paths) or _reads_the_systems_headers(compiler, os.environ.get("PATH"), paths)


@functools.cache
def _reads_the_systems_headers(compiler: str, path: str | None, header_paths: tuple[str | None, ...]) -> bool:
    """Whether the compiler reads the same files for them with the variables as without."""
    command = [*shlex.split(compiler), "-x", "c++", "-std=c++2a", "-M", "-MG", "-"]
    source = "".join(f"#include <{header}>\n" for header in _SYSTEM_HEADERS).encode()
    unset = {name: value for name, value in os.environ.items() if name not in _HEADER_PATHS}
    run = functools.partial(subprocess.run, command, input=source, capture_output=True, check=False)
    found = run()
    return found.returncode == 0 and found.stdout == run(env=unset).stdout


@functools.cache
def _version(compiler: str, path: str | None) -> bytes:
    command = [*shlex.split(compiler), "--version"]
    return subprocess.run(command, capture_output=True, check=False, env=os.environ | {"LC_ALL": "C"}).stdout


@functools.cache
def _processor() -> list[str]:
    return sorted(set(_PROCESSOR.findall(Path("/proc/cpuinfo").read_text())))
