"""Shows one real GPU as several devices, through `several_devices.c`."""

import subprocess
from pathlib import Path


def build(folder, devices):
    """Returns the variables under which a process sees that many. Its contexts are noted in `folder / "contexts"`."""
    library, contexts = folder / "several_devices.so", folder / "contexts"
    command = ["gcc", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", Path(__file__).with_suffix(".c"), "-ldl"]
    subprocess.run([*command, "-o", library], check=True)
    contexts.mkdir()
    variables = {"LD_PRELOAD": str(library), "TEST_DEVICES": str(devices), "TEST_CONTEXTS": str(contexts)}
    return variables | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
