"""The library's exceptions. A kernel's own errors are never wrapped in these."""


class CompileOnceError(RuntimeError):
    """A failure of the library itself. It is raised only under `strict=True`, or for misuse of the API."""


class SettingsError(CompileOnceError, ValueError):
    """A keyword or `COMPILE_ONCE_*` variable that cannot be used."""


class DamagedEntryError(CompileOnceError):
    """Bytes that do not match their checksums, or that break the entry format or its limits."""


class ScratchError(CompileOnceError):
    """The node's own disk has failed while a pack was prepared for the archive."""


class StoreLostError(CompileOnceError):
    """The job's store has gone, or has not answered in time."""
