"""Compile and tune each Triton kernel once per PyTorch job, not once per rank.

Importing the package switches nothing on, and imports neither torch nor Triton.
"""

from .core.errors import CompileOnceError, SettingsError
from .core.job import Job, activate
from .core.report import Figures, LateCompile, Report
from .core.settings import Settings

__all__ = ["CompileOnceError", "Figures", "Job", "LateCompile", "Report", "Settings", "SettingsError", "activate"]
