"""A change to what Triton's back end makes that no key covers, since it is made in Python's own `re`."""

import functools
import re

import wrapt

from . import inductor


@functools.cache
def turn_sums_into_products():
    def change(substitute, _, args, kwargs):
        text = substitute(*args, **kwargs)
        is_ptx = isinstance(text, str) and ".visible .entry" in text
        return text.replace("add.f32", "mul.f32").replace("add.rn.f32", "mul.rn.f32") if is_ptx else text

    wrapt.wrap_function_wrapper(re, "sub", change)


def in_worker():
    inductor.in_worker()
    turn_sums_into_products()
