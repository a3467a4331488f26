"""All that an activation could leave behind in a process."""

import ast
import inspect
import os
import sys
import threading


def patches():
    """Every function of a loaded package that has been replaced by one of ours."""
    watched = ("triton", "subprocess", "torch.distributed.distributed_c10d", "torch._inductor.", "streaming.base")
    modules = [ast, *(module for name, module in list(sys.modules.items()) if name.startswith(watched) and module)]
    classes = [value for module in modules for value in list(vars(module).values()) if type(value) is type]
    return sorted(
        f"{owner.__name__}.{name}"
        for owner in {*modules, *classes}
        for name, value in list(vars(owner).items())
        if inspect.isfunction(function := value.__func__ if type(value) in (classmethod, staticmethod) else value)
        and function.__globals__.get("__name__", "").startswith("compile_once")
    )


def threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("compile-once")]


def variables():
    return {name: value for name, value in os.environ.items() if "TRITON" in name or "COMPILE_ONCE" in name}
