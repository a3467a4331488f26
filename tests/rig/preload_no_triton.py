"""As `preload_inductor`, on a machine with no Triton, such as a laptop."""

import importlib
import sys

sys.modules["triton"] = None
for name in ("torch", "torch._inductor.compile_fx", "compile_once.core.activation", "pytest"):
    importlib.import_module(name)
