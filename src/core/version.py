"""The library's own version."""

from importlib import metadata


def own_version() -> str:
    """A copy that is vendored, or only on `PYTHONPATH`, has no metadata to tell it."""
    try:
        return metadata.version("compile-once")
    except metadata.PackageNotFoundError:
        return "unknown"
