"""Leaves Triton's cache alone where it was moved on purpose: in `fresh_cache()`, for `precompile`, and by Helion.

Helion's search compiles thousands of candidates in a temporary folder, and compiles only the winner in the usual one.
This is recognised from the folder's name where possible, because Inductor's workers are told only the folder.
"""

import os
import re
import sys

from .versions import CACHE_VARIABLE, INDUCTOR_VARIABLE

_TEMPORARY_PREFIXES = ("torch_precompile_triton_", "helion_autotune_")
_PRECOMPILE_MARK = ".runtime_cache_bundle"


def has_taken_over(usual_folder: str) -> bool:
    """Whether torch or Helion has moved Triton's cache, or the program has by setting `triton.knobs.cache.dir`."""
    knobs = sys.modules.get("triton.knobs")
    chosen = vars(knobs.cache).get("dir") if knobs else None
    if chosen and chosen != usual_folder:
        return True
    folder = os.environ.get(CACHE_VARIABLE, usual_folder)
    if os.path.exists(os.path.join(folder, _PRECOMPILE_MARK)):
        return True
    return folder != usual_folder and (is_fresh() or os.path.basename(folder).startswith(_TEMPORARY_PREFIXES))


def is_fresh() -> bool:
    """Inside `fresh_cache()` Inductor's folder is a new temporary one, with Triton's in it."""
    parent, name = os.path.split(os.environ.get(CACHE_VARIABLE, ""))
    is_in_inductor_dir = name == "triton" and parent == os.environ.get(INDUCTOR_VARIABLE)
    return is_in_inductor_dir and bool(re.fullmatch(r"tmp\w{8}", os.path.basename(parent)))
