"""Gives a launch on the stand-in GPU its effect, by running the kernel's source in Triton's interpreter."""

import os
import pickle
import traceback

import torch
import triton


def launch(function, grid, args):
    """In a child, because the interpreter patches Triton's language, which real compiles go on using."""
    storages = [value.untyped_storage() for value in args if isinstance(value, torch.Tensor)]
    memories = [torch.empty(0, dtype=torch.uint8).set_(storage).numpy() for storage in storages]
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

            if not hasattr(InterpreterBuilder, "get_int1_ty"):  # Triton 3.3's cannot make the masks of Inductor.
                InterpreterBuilder.get_int1_ty = lambda _: triton.language.int1
            triton.JITFunction.__call__ = lambda helper, *args, **kwargs: InterpretedFunction(helper.fn)(
                *args, **kwargs
            )
            InterpretedFunction(function.fn).run(*args, grid=grid, warmup=False)
            with open(writing, "wb") as pipe:
                pickle.dump(memories, pipe)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        for memory, written in zip(memories, pickle.load(pipe), strict=True):
            memory[:] = written
    os.waitpid(child, 0)
