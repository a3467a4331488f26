"""Compile and tune each Triton kernel once per PyTorch job, not once per rank.

Importing the package switches nothing on. Each name is imported at its first use, since `_startup.py` must be quick.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .core.errors import CompileOnceError, SettingsError
    from .core.job import Job, activate
    from .core.report import Figures, JobInfo, LateCompile, Report, Start
    from .core.settings import Settings

    __version__: str

__all__ = [
    "CompileOnceError",
    "Figures",
    "Job",
    "JobInfo",
    "LateCompile",
    "Report",
    "Settings",
    "SettingsError",
    "Start",
    "activate",
]

if not TYPE_CHECKING:  # A type checker would take every misspelt name for one of these.

    def __getattr__(name: str) -> object:
        if name == "__version__":
            from .core.diagnosis.software import own_version

            return own_version()
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .core import errors, job, report, settings

        return next(vars(module)[name] for module in (errors, report, settings, job) if name in vars(module))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
