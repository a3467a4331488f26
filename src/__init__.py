"""Compile and tune each Triton kernel once per PyTorch job, not once per rank.

Importing the package switches nothing on, and imports neither torch nor Triton.
"""

from .core.errors import CompileOnceError, SettingsError
from .core.job import Job, activate
from .core.report import Figures, LateCompile, Report, Start
from .core.settings import Settings

__all__ = [
    "CompileOnceError",
    "Figures",
    "Job",
    "LateCompile",
    "Report",
    "Settings",
    "SettingsError",
    "Start",
    "activate",
]


def __getattr__(name: str) -> str:
    """`__version__` is read when it is asked for, since reading a package's metadata is slow."""
    if name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .core.diagnosis.software import own_version

    return own_version()
