"""Lets a `StreamingDataset` start beside other jobs, and after killed ones.

In stock streaming every rank picks the lowest free prefix for its segments, and the node's leader creates the first
segment a barrier later. Two jobs that start together pick the same one. Here the leader picks and creates in one
step, and tells the other ranks of its node.
"""

import functools
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import patch_table
from ..distributed import process_group
from ..patch_targets import warn_of_missing
from ..patches import Patches
from ..utils.faults import Faults
from ..utils.files import read_if_possible
from ..utils.log import log
from ..utils.text import plural
from . import shm

RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_PREFIX_MODULE = "streaming.base.shared.prefix"
_REQUIRED = ("SharedMemory", "SHM_TO_CLEAN", "_check_self", "_check_and_find_retrying", "_get_path", "_pack_locals")


def install(patches: Patches, faults: Faults) -> None:
    def patch_dataset(module: ModuleType, name: str) -> None:
        if lacking := [each for each in _REQUIRED if not hasattr(sys.modules.get(_PREFIX_MODULE), each)]:
            warn_of_missing(patch_table.STREAMING_PREFIX, patch_table.Target(f"{_PREFIX_MODULE}:{lacking[0]}"))
        else:
            patches.around(module, name, functools.partial(_get_prefix, faults))

    patches.with_targets(patch_table.STREAMING_PREFIX, patch_dataset)
    patches.apply(patch_table.STREAMING_CLEANING, functools.partial(_redirect_cleanup, faults))


def _redirect_cleanup(faults: Faults, local_rank: Callable[[], int]) -> int:
    """Make `clean_stale_shared_memory()` spare live segments: clean here, and tell it that no rank is the node's first.

    Scripts import that function by name, often before activation, so we patch the `get_local_rank` that it calls.
    """
    if sys._getframe(2).f_code.co_name != "clean_stale_shared_memory":
        return local_rank()
    if local_rank() == 0:
        _clean(faults)
    return -1


def _clean(faults: Faults) -> None:
    with faults.guard("removing unused streaming segments", "they stay"):
        if removed := shm.remove_unused():
            log.info("removed %s that no process was using", plural(len(removed), "streaming shared-memory segment"))


def _get_prefix(
    faults: Faults, original: Any, streams_local: list[str], streams_remote: list[Any], world: Any, retry: int = 100
) -> tuple[int, Any]:
    import torch.distributed as dist

    _warn_of_missing_variables(faults)
    in_group = process_group.group_rank() is not None
    if not (in_group or world.is_local_leader):
        return tuple(original(streams_local, streams_remote, world, retry))
    prefixes = sys.modules[_PREFIX_MODULE]
    prefixes._check_self(streams_local)
    store: Any = dist.distributed_c10d._get_default_store() if in_group else None
    key = f"compile_once/streaming/{world.node}"
    outcome: dict[str, Any] = {}
    earlier = shm.by_prefix()
    # These two barriers stand where stock streaming has its own two, so a rank without the library meets them too.
    if in_group:
        dist.barrier()
    if world.is_local_leader:
        try:
            prefix, segment = _reserve(faults, prefixes, streams_local, streams_remote, retry)
            outcome = {"prefix": prefix, "locals": streams_local}
        except ValueError as refusal:  # A live job downloads into the same folder. Every rank is to raise that.
            outcome = {"refusal": str(refusal)}
        if in_group:
            store.set(key, json.dumps(outcome))
    if in_group:
        dist.barrier()
    if not outcome and not store.check([key]):
        return _find_stock_leaders(prefixes, streams_local, earlier)
    outcome = outcome or json.loads(store.get(key))
    if "refusal" in outcome:
        raise ValueError(outcome["refusal"])
    if outcome["locals"] != streams_local:
        raise RuntimeError(f"This rank's `local` is {streams_local}, its node leader's {outcome['locals']}: use one.")
    if not world.is_local_leader:
        segment = prefixes.SharedMemory(prefixes._get_path(outcome["prefix"], "locals"), False)
    return outcome["prefix"], segment


def _reserve(faults: Faults, prefixes: Any, local: list[str], remote: list[Any], retry: int) -> tuple[int, Any]:
    with shm.lock():
        _clean(faults)
        lowest = max(prefixes._check_and_find_retrying(local, remote, name, retry) for name in prefixes.SHM_TO_CLEAN)
        taken = shm.by_prefix()
        for prefix in itertools.count(lowest):
            locks = (prefixes._get_path(prefix, name) for name in ("barrier_filelock", "cache_filelock"))
            if prefix in taken or any(os.path.exists(os.path.join(tempfile.gettempdir(), name)) for name in locks):
                continue
            data = prefixes._pack_locals(local, prefix)
            try:
                segment = prefixes.SharedMemory(prefixes._get_path(prefix, "locals"), True, len(data))
            except FileExistsError:  # A stock job, which does not take our lock, was quicker.
                continue
            segment.buf[: len(data)] = data
            return prefix, segment
    raise AssertionError("count() is endless")


def _find_stock_leaders(prefixes: Any, local: list[str], earlier: dict[int, list[Path]]) -> tuple[int, Any]:
    """A leader without the library posts no prefix. Its segment is the new one that names this dataset's folders."""
    for prefix in shm.by_prefix():
        path = shm.SHM / prefixes._get_path(prefix, "locals")
        is_new = path not in earlier.get(prefix, ())
        if is_new and read_if_possible(path) == prefixes._pack_locals(local, prefix):
            return prefix, prefixes.SharedMemory(path.name, False)
    raise RuntimeError(f"This rank's `local` is {local}, and its node leader has another: use one.")


def _warn_of_missing_variables(faults: Faults) -> None:
    missing = [name for name in RANK_VARIABLES if name not in os.environ]
    if missing and process_group.has_peers():
        faults.warn_once(
            "streaming variables",
            f"mosaicml-streaming finds its rank only in variables, and these are not set: {', '.join(missing)}. "
            "Ranks may each lead their node, and read the same samples. Set them before the dataset is built, "
            "or launch with torchrun or composer.",
        )
