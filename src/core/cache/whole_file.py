"""Writes a file so that a reader finds its old content or its new one, and never a part."""

import uuid
from pathlib import Path

from ..signals import suppress


def write_whole(path: Path, data: bytes, *, staging: Path | None = None) -> None:
    """The draft is a hidden file beside `path`, or in `staging`, which must be on the same file system."""
    draft = (staging or path.parent) / f".{uuid.uuid4().hex}"
    try:
        draft.write_bytes(data)
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise
