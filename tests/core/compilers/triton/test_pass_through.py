"""Which wrappers of a function are known to leave its result alone."""

import contextlib
import functools
import os
import time

import pytest
import wrapt

from compile_once.core.compilers.source.pass_through import passes_through

SEEN, COUNTS = [], {}


def original(code, metadata):
    return code


def other(code, metadata):
    return ""


@functools.wraps(original)
def timed(code, metadata):
    started = time.monotonic()
    try:
        binary = original(code, metadata=metadata)
    finally:
        SEEN.append((metadata["name"], os.environ.get("RANK"), time.monotonic() - started))
    return binary


def refusing(*args, inner=timed, **kwargs):
    if len(SEEN) > 3:
        raise RuntimeError("too many")
    return inner(*args, **kwargs)


def rewriting(code, metadata):
    code = code.lower()
    return original(code, metadata)


def changing_a_keyword(*args, **kwargs):
    kwargs["code"] = ""
    return original(*args, **kwargs)


def changing_the_result(*args):
    binary = original(*args)
    binary += "!"
    return binary


def replacing_one(code, metadata):
    if metadata["name"] == "special":
        return other(code, metadata)
    return original(code, metadata)


def setting_a_variable(*args):
    os.environ["PTXAS_OPTIONS"] = "-O0"
    return original(*args)


def falling_back(*args):
    try:
        return original(*args)
    except RuntimeError:
        return other(*args)


def under_a_lock(code, *args, **kwargs):
    with contextlib.nullcontext(), open(os.devnull, "a") as log:
        for part in args:
            log.write(f"{code} {[len(each) for each in part]}")
        COUNTS[code] += 1
        return original(code, *args, **kwargs)


OBSERVERS = [
    under_a_lock,
    eval("lambda *args: original(*args)"),  # It has no source.
    timed,
    staticmethod(refusing),
    lambda *args: (SEEN.append(1), original(*args))[1],
    lambda *args: SEEN.append(1) or timed(*args),
    wrapt.FunctionWrapper(timed, lambda inner, _, args, kwargs: inner(*args, **kwargs)),
]
CHANGERS = [
    rewriting,
    changing_a_keyword,
    changing_the_result,
    replacing_one,
    setting_a_variable,
    lambda *args: rewriting(*args),
    lambda code, metadata: original(code.lower(), metadata),
    lambda *args: (other(*args), original(*args))[0],
    lambda *args: other(*args) or original(*args),
    wrapt.FunctionWrapper(rewriting, lambda inner, _, args, kwargs: inner(*args, **kwargs)),
    lambda code, metadata: original("other code", metadata),
    lambda *args: original(*args).lower(),
    falling_back,
]


@pytest.mark.parametrize("wrapper", OBSERVERS + CHANGERS)
def test_only_a_wrapper_that_passes_everything_on_is_recognised(wrapper):
    assert passes_through(wrapper, lambda inner: inner is original) == any(wrapper is each for each in OBSERVERS)
