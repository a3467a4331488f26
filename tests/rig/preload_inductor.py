"""As `preload`, with Inductor too. Importing it and hashing torch's source take each rank several seconds."""

import gc
import importlib
import os
from unittest import mock

importlib.import_module("rig.preload")
with mock.patch.dict(os.environ, TORCH_WARM_POOL="0"):
    importlib.import_module("torch._inductor.compile_fx")
    importlib.import_module("torch._inductor.codecache").torch_key()
gc.freeze()
