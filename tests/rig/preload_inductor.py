"""As `preload`, with Inductor too. Importing it and hashing torch's source take each rank several seconds."""

import gc
import importlib
import os
from unittest import mock

importlib.import_module("rig.preload")
with mock.patch.dict(os.environ, TORCH_WARM_POOL="0"):
    for name in ("compile_fx", "codegen.triton", "fx_passes.joint_graph", "fx_passes.post_grad", "fx_passes.pre_grad"):
        importlib.import_module(f"torch._inductor.{name}")
    importlib.import_module("torch._inductor.codecache").torch_key()
gc.freeze()
