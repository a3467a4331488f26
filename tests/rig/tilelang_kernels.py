"""TileLang reads a kernel's source from its file."""

import tilelang.language as T


def scale(factor, prelude=None):
    @T.prim_func
    def scaled(x: T.Tensor((128,), "float32"), y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128, prelude=prelude):
            for i in T.Parallel(128):
                y[i] = x[i] * factor

    return scaled


def scale_on_cpu(factor):
    @T.prim_func
    def scaled(x: T.Tensor((8,), "float32"), y: T.Tensor((8,), "float32")):
        for i in T.serial(8):
            y[i] = x[i] * factor

    return scaled


def scale_by_macro(prelude):
    """For the CPU. The prelude defines `FACTOR`."""
    prelude += '\nextern "C" float times_factor(float x) { return x * FACTOR; }\n'

    @T.prim_func
    def scaled(x: T.Tensor((8,), "float32"), y: T.Tensor((8,), "float32")):
        with T.Kernel(1, prelude=prelude):
            for i in T.serial(8):
                y[i] = T.call_extern("float32", "times_factor", x[i])

    return scaled
