"""The guard on `ast.parse`, which the compile threads call beside the program."""

import ast
import gc
import sys
import threading

import pytest

import compile_once

pytestmark = pytest.mark.any_stack


def parse_beside_another_thread(source):
    """A collection starts during the parse, and its finalizer lets another thread parse."""

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            (thread := threading.Thread(target=ast.parse, args=("x",))).start()
            thread.join()

    gc.collect(0)
    Garbage()
    try:
        return len(ast.parse(source).body)
    except (SystemError, SyntaxError) as error:
        return type(error).__name__


@pytest.mark.parametrize("library", [False, True])
def test_two_threads_can_parse_at_once_and_a_syntax_error_is_still_raised(cluster, library):
    def scenario(rank):
        with compile_once.activate(disable=not library):
            return [parse_beside_another_thread(source) for source in ("x = [1]\n" * 2000, "x = [")]

    fails = not library and (3, 11) <= sys.version_info < (3, 11, 8)
    assert cluster.run(scenario)[0] == ["SystemError" if fails else 2000, "SyntaxError"]
