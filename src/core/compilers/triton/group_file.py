"""The file in which stock Triton lists a kernel's files.

Inductor bundles a kernel's whole folder into a cached graph, which `save_cache_artifacts()` may carry between a stock
process and one of ours. So the folder of a generated kernel has this file too, outside its manifest.
"""

import json

from ...cache.entry import Files
from ...cache.node_cache import Entry
from ...cache.stock_cache import GROUP_PREFIX
from ...utils.files import write_atomic
from ...utils.signals import suppress


def write(entry: Entry, metadata_name: str) -> None:
    path, data = entry.folder / f"{GROUP_PREFIX}{metadata_name}", json.dumps({"child_paths": entry.paths()}).encode()
    with suppress(OSError):  # Without it a stock process compiles the kernel.
        if not path.exists() or path.read_bytes() != data:
            write_atomic(path, data)


def limited_to(folder: Files, files: Files) -> Files:
    """The group file of a folder, if it has one, listing no more than `files`."""
    listings = {name: json.loads(data)["child_paths"] for name, data in folder.items() if name.startswith(GROUP_PREFIX)}
    kept = {name: {file: path for file, path in paths.items() if file in files} for name, paths in listings.items()}
    return {name: json.dumps({"child_paths": paths}).encode() for name, paths in kept.items()}


def kernel_in(folder: Files) -> Files | None:
    """The files of a kernel that stock Triton cached. `None` if any that its group file lists is missing or empty."""
    with suppress(ValueError, KeyError, TypeError):
        (listing,) = (name for name in folder if name.startswith(GROUP_PREFIX))
        files = {name: folder[name] for name in json.loads(folder[listing])["child_paths"]}
        if listing.removeprefix(GROUP_PREFIX) in files and len(files) > 1 and all(files.values()):
            return files
    return None
