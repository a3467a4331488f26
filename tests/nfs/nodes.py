"""The nodes that guest.sh made, and their mounts."""

import ctypes
import os
import subprocess
from pathlib import Path

from .plan import MOUNT_OPTIONS, NODES

MOUNT = Path("/run/nfs")
EXPORT = Path("/run/export")
LOCAL = Path("/run/local")
SERVER = "10.0.0.1"
FIRST_NODE = "10.0.0.10"
_NAMESPACES = {"net": "--net", "uts": "--uts", "mnt": "--mount"}


def enter(node):
    for kind in _NAMESPACES:
        descriptor = os.open(f"/run/nodes/{node}/{kind}", os.O_RDONLY)
        assert ctypes.CDLL(None).setns(descriptor, 0) == 0
        os.close(descriptor)


def mount_everywhere(version):
    source = f"{SERVER}:{EXPORT if version == '3' else '/'}"
    script = f"! mountpoint -q {MOUNT} || umount {MOUNT}; mount.nfs {source} {MOUNT} -o {MOUNT_OPTIONS[version]}"
    # Making a file waits out the server's grace period.
    script += f" && touch {MOUNT}/up && grep -q ' {MOUNT} nfs.*vers={version},' /proc/mounts"
    for node in range(NODES):
        flags = [f"{flag}=/run/nodes/{node}/{kind}" for kind, flag in _NAMESPACES.items()]
        subprocess.run(["nsenter", *flags, "sh", "-c", script], check=True)
