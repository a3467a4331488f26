"""CuTe DSL reads a kernel's source from its file."""

import cutlass
from cutlass import cute
from cutlass._mlir.dialects import llvm


@cute.kernel
def scale_kernel(x: cute.Tensor, factor: cutlass.Constexpr, is_broken: cutlass.Constexpr):
    index, _, _ = cute.arch.thread_idx()
    x[index] = x[index] * factor
    if cutlass.const_expr(is_broken):
        llvm.inline_asm(None, [], "no.such.instruction;", "", has_side_effects=True)


@cute.jit
def scale(x: cute.Tensor, factor: cutlass.Constexpr, is_broken: cutlass.Constexpr):
    scale_kernel(x, factor, is_broken).launch(grid=(1, 1, 1), block=(128, 1, 1))


@cute.jit
def scale_on_host(x: cute.Tensor, factor: cutlass.Constexpr):
    for index in range(8):
        x[index] = x[index] * factor


def compiled(factor, is_broken=False, options=""):
    x = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (128,))
    return cute.compile(scale, x, factor, is_broken, options=f"--enable-tvm-ffi {options}")
