"""A change to Triton's back end that no key covers."""

import functools
import sys

import wrapt

from . import inductor


@functools.cache
def turn_sums_into_products():
    def change(stage, _, args, kwargs):
        return stage(*args, **kwargs).replace("add.f32", "mul.f32").replace("add.rn.f32", "mul.rn.f32")

    wrapt.wrap_function_wrapper(sys.modules["triton.backends"].backends["nvidia"].compiler, "make_ptx", change)


def in_worker():
    inductor.in_worker()
    turn_sums_into_products()
