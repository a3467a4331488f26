"""What the host and the guest both know."""

from typing import NamedTuple


class Jobs(NamedTuple):
    stock: int
    library: int


NODES = 4
MOUNT_OPTIONS = {"3": "vers=3,nolock", "4.2": "vers=4.2"}
TARGETS = {"sm_90": ("cuda", 90), "gfx90a": ("hip", "gfx90a")}
MODES = {"eager": Jobs(stock=8, library=18), "inductor": Jobs(stock=6, library=8)}
PASSED = "The NFS run passed."
