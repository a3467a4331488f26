"""As `preload`, with TileLang and CuTe DSL too, which compile for a Hopper GPU that is not there."""

import gc
import importlib
import os
import tempfile
from unittest import mock

importlib.import_module("rig.preload")
os.environ.update(importlib.import_module("rig.other_compilers").FOR_HOPPER)
with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TILELANG_CACHE_DIR=folder):
    for name in ("tilelang", "tilelang.language", "cutlass.cute"):
        importlib.import_module(name)
    set_on_import = {name: value for name, value in os.environ.items() if name != "TILELANG_CACHE_DIR"}
os.environ.update(set_on_import)
gc.freeze()
