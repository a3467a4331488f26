"""Identifies a process, so that another on the same host can tell whether it has ended."""

import functools
import hashlib
import os

import psutil

from . import resources
from .signals import suppress


def own_id() -> str:
    return f"{_namespace()}:{os.getpid()}" if _namespace() else ""


def has_ended(process_id: str) -> bool:
    """False for a process of another host or container, of which nothing can be known here."""
    namespace, _, pid = process_id.partition(":")
    if namespace != _namespace() or not pid.isdecimal():
        return False
    with suppress(psutil.Error, OverflowError):
        try:
            return bool(psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return True
    return False


@functools.cache
def _namespace() -> str:
    """Equal for processes that see the same process ids. Empty if `/proc` shows those of another namespace."""
    with suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()):
            return hashlib.sha256(f"{resources.host_id()}/{os.readlink('/proc/self/ns/pid')}".encode()).hexdigest()[:12]
    return ""
