"""Boots the guest and relays its verdict. The guest is an ordinary process, with no network and a read-only host."""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from .plan import MODES, MOUNT_OPTIONS, PASSED, TARGETS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TOOLS = ROOT / ".venvs" / "nfs"
PACKAGES = ("user-mode-linux", "nfs-kernel-server", "nfs-common", "rpcbind", "kmod", "libwrap0", "libtirpc3")
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
HOST_NEEDS = {"apt-get": "apt", "ip": "iproute2", "tc": "iproute2", "mkfs.ext4": "e2fsprogs", "nsenter": "util-linux"}
HOST_FILES = {"/etc/netconfig": "libtirpc-common", "/etc/rpc": "netbase"}
SILENCE_S = 900


def count(text):
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a number of jobs above 0, such as 4, not {text!r}")
    return int(text)


def parse():
    parser = argparse.ArgumentParser(prog="make test-nfs ARGS=", description=__doc__)
    for name, choices in [("versions", MOUNT_OPTIONS), ("targets", TARGETS), ("modes", MODES)]:
        parser.add_argument(f"--{name}", nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--jobs", type=count, help="jobs in each cell, for stock and for the library")
    return parser.parse_args()


def check_host():
    missing = {package for tool, package in HOST_NEEDS.items() if not shutil.which(tool, path=PATH)}
    missing |= {package for file, package in HOST_FILES.items() if not os.path.exists(file)}
    if missing:
        sys.exit(f"This needs Debian on x86-64 and: apt-get install {' '.join(sorted(missing))}")


def unpack_tools():
    """Unpacked and not installed, since installing would start an NFS server and rpcbind on the host."""
    if (TOOLS / ".ready").exists():
        return
    shutil.rmtree(TOOLS, ignore_errors=True)
    TOOLS.mkdir(parents=True)
    if subprocess.run(["apt-get", "download", "-qq", *PACKAGES], cwd=TOOLS).returncode:
        sys.exit(f"Could not download {', '.join(PACKAGES)}. Run apt-get update, on Debian 12.")
    for package in TOOLS.glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package, TOOLS], check=True)
        package.unlink()
    (TOOLS / "sbin/mount.nfs").chmod(0o755)  # It comes set-uid, which the host has no use for.
    for name in ("depmod", "modprobe"):
        (TOOLS / "bin" / name).symlink_to("kmod")
    (TOOLS / "usr/lib/modules").symlink_to("uml/modules")
    (kernel,) = os.listdir(TOOLS / "usr/lib/modules")
    subprocess.run([TOOLS / "bin/depmod", "--basedir", TOOLS / "usr", kernel], check=True)
    (TOOLS / ".ready").touch()


def write_init(folder, choices):
    """The kernel's command line cannot carry a path with spaces, so the paths go in a script."""
    paths = [ROOT / "tests", ROOT / "examples", *filter(None, sys.path)]
    variables = {"TOOLS": TOOLS, "PATH": PATH, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = ["/usr/bin/env", *(f"{name}={value}" for name, value in variables.items()), "bash", HERE / "guest.sh"]
    command += [sys.executable, "-u", "-m", "nfs.matrix", json.dumps(vars(choices))]
    (init := folder / "init").write_text(f"#!/bin/sh\nexec {shlex.join(map(str, command))}\n")
    init.chmod(0o755)
    return init


def boot(folder, choices):
    with (disk := folder / "disk").open("wb") as image:
        image.truncate(2 << 30)
    subprocess.run([shutil.which("mkfs.ext4", path=PATH), "-q", disk], check=True)
    command = [TOOLS / "usr/bin/linux.uml", "mem=6G", "root=/dev/root", "rootfstype=hostfs", "rootflags=/", "ro"]
    command += [f"ubd0={disk}", f"init={write_init(folder, choices)}", f"uml_dir={folder}"]
    command += ["con=null", "ssl=null", "con0=null,fd:1", "quiet"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # TMPDIR holds the guest's memory, in a file that has no name.
    env = os.environ | {"TMPDIR": "/dev/shm"}
    return subprocess.Popen(command, env=env, text=True, errors="replace", start_new_session=True, **pipes)


def relay(guest):
    """True if the guest said that the run passed. One that falls silent is ended."""

    def end():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(guest.pid, signal.SIGKILL)

    passed, line = False, "\n"
    try:
        while line:
            (alarm := threading.Timer(SILENCE_S, end)).start()
            try:
                line = guest.stdout.readline()
            finally:
                alarm.cancel()
            print(line.rstrip(), flush=True)
            passed |= line.strip() == PASSED
    finally:
        end()
        guest.wait()
    return passed


def main():
    choices = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    check_host()
    unpack_tools()
    with tempfile.TemporaryDirectory(prefix="nfs-", dir="/tmp") as folder:
        if not relay(boot(Path(folder), choices)):
            sys.exit("The NFS run failed.")


main()
