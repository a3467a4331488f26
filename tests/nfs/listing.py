"""Checks that a node sees a pack as soon as another has written it, though it had just found the archive missing."""

import multiprocessing
from pathlib import Path

from compile_once.core.archive.storage import open_storage

from . import nodes

FOLDER = "v1/stack/kernels"
# What there is at the start. NFS remembers that the next name on the path is missing.
EXISTING = ("", "home", "home/archive", f"home/archive/{FOLDER}")


def on_node(node, action, *args):
    with multiprocessing.get_context("fork").Pool(1, nodes.enter, [node]) as pool:
        return pool.apply(action, args)


def list_packs(archive):
    return [file.name for file in open_storage(archive).list(FOLDER)]


def is_missing(archive):
    return bool(open_storage(archive).missing())


def add_pack(archive, name):
    open_storage(archive).put(Path(__file__), f"{FOLDER}/{name}")


def find_problems(version):
    for number, existing in enumerate(EXISTING):
        top = nodes.MOUNT / f"listing-{version}-{number}"
        on_node(0, Path.mkdir, top / existing, 0o755, True)
        archive = str(top / "home" / "archive")
        for node in (1, 2, 3):
            on_node(node, list_packs, archive)
        on_node(0, add_pack, archive, "first")
        if on_node(1, list_packs, archive) != ["first"] or on_node(2, is_missing, archive):
            yield f"NFSv{version}: a node does not see the archive that another has made below {top / existing}"
        on_node(3, add_pack, archive, "second")
