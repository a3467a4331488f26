"""Leaves Triton's cache to torch where torch has moved it on purpose: in `fresh_cache()`, and for `precompile`.

This is recognised from the folder's name where possible, because Inductor's workers are told only the folder.
"""

import os
import re
import sys
from collections.abc import Callable
from typing import Any

from .. import patch_table
from ..patches import Patches
from .versions import CACHE_VARIABLE, INDUCTOR_VARIABLE

_PRECOMPILE_PREFIX = "torch_precompile_triton_"
_PRECOMPILE_MARK = ".runtime_cache_bundle"


def install(patches: Patches, user_manager: Callable[[], type | None]) -> None:
    def hiding_our_manager(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """torch refuses any manager but Triton's own. In torch's folders ours delegates to that one anyway."""
        with Patches() as temporary:
            manager = user_manager() or sys.modules["triton.runtime.cache"].FileCacheManager
            overrides = vars(sys.modules["triton.knobs"].cache)
            if "manager_class" not in overrides:
                overrides["manager_class"] = manager
                temporary.on_undo(lambda: overrides.pop("manager_class", None))
            return original(*args, **kwargs)

    patches.apply(patch_table.PRECOMPILE, hiding_our_manager)


def has_taken_over(our_folder: str) -> bool:
    """Whether torch has moved Triton's cache, or the program has by setting `triton.knobs.cache.dir`."""
    knobs = sys.modules.get("triton.knobs")
    if chosen := vars(knobs.cache).get("dir") if knobs else None:
        return bool(chosen != our_folder)
    if (folder := os.environ.get(CACHE_VARIABLE, our_folder)) == our_folder:
        return False
    is_precompiling = os.path.basename(folder).startswith(_PRECOMPILE_PREFIX)
    return is_fresh() or is_precompiling or os.path.exists(os.path.join(folder, _PRECOMPILE_MARK))


def is_fresh() -> bool:
    """Inside `fresh_cache()` Inductor's folder is a new temporary one, with Triton's in it."""
    parent, name = os.path.split(os.environ.get(CACHE_VARIABLE, ""))
    is_in_inductor_dir = name == "triton" and parent == os.environ.get(INDUCTOR_VARIABLE)
    return is_in_inductor_dir and bool(re.fullmatch(r"tmp\w{8}", os.path.basename(parent)))
