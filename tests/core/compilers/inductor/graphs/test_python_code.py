"""The name of Python code changes with all that the code can reach, and with nothing else."""

import itertools
import subprocess
import sys
import textwrap
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rig.graph_jobs import needs_graph_hooks

pytestmark = needs_graph_hooks
PRELUDE = "import dataclasses, enum, functools, logging, math, os, sys, threading, types, torch, triton, numpy\n"
_modules = itertools.count()


def name_of(value):
    from compile_once.core.compilers.inductor.graphs.plain.python_code import PythonCode

    python = PythonCode()
    python.add(value, "the code")
    return python.digest()


def define(source, folder, value):
    """Runs a script from a file of its own, with `V` in its text replaced. Returns its `f`."""
    module = types.ModuleType(f"script{next(_modules)}")
    (path := folder / f"{module.__name__}.py").write_text(PRELUDE + textwrap.dedent(source).replace("V", str(value)))
    sys.modules[module.__name__] = module
    exec(compile(path.read_text(), path, "exec"), vars(module))
    return module.f


OPERATOR = """
    f = torch.library.custom_op("python::op", {body}, mutates_args=(), schema="(Tensor x) -> Tensor")
    f.register_fake({fake})
    f.register_autograd({backward}, setup_context={setup})
"""
PARTS = {"body": "lambda x: x * 1", "fake": "lambda x: x * 1", "backward": "lambda c, g: g * 1"}
PARTS["setup"] = "lambda ctx, inputs, output: setattr(ctx, 'n', 1)"

REACHED = {
    "constant": "def f(x): return x * V",
    "global": "SCALE = V\ndef f(x): return x * SCALE",
    "closure": "f = (lambda scale: lambda x: x * scale)(V)",
    "default": "def f(x, scale=V): return x * scale",
    "keyword default": "def f(x, *, scale=V): return x * scale",
    "helper": "def g(x): return x * V\ndef f(x): return g(x)",
    "inner function's global": "SCALE = V\ndef f(x): return [(lambda: SCALE)() for _ in x]",
    "module's attribute": "m = types.ModuleType('m'); m.scale = V\ndef f(x): return x * m.scale",
    "module as a value": "m = types.ModuleType('m'); m.scale = V\ndef f(x): return getattr(m, x)",
    "import inside": "sys.modules['late'] = m = types.ModuleType('late'); m.a = V\ndef f():\n from late import a",
    "object": "class C: pass\nc = C(); c.scale = V\ndef f(x): return x * c.scale",
    "state that pickle omits": "class C:\n def __getstate__(self): return {}\nc = C(); c.a = V\ndef f(): return c.a",
    "slots": "class C: __slots__ = ['a']\nc = C(); c.a = V\ndef f(): return c.a",
    "dataclass": "@dataclasses.dataclass(frozen=True)\nclass C: a: int = 0\nc = C(V)\ndef f(): return c.a",
    "enum": "class E(enum.Enum): A = V\ndef f(): return E.A.value",
    "base class": "class B:\n def m(self): return V\nclass f(B): pass",
    "static method": "class f(torch.autograd.Function):\n @staticmethod\n def backward(ctx, g): return g * V",
    "tensor class": "class f(torch.Tensor):\n @classmethod\n def __torch_dispatch__(cls, *_): return V",
    "property": "class f:\n @property\n def a(self): return V",
    "cached helper": "@functools.lru_cache\ndef g(): return V\ndef f(): return g()",
    "torch's decorator": "@torch.no_grad()\ndef f(): return V",
    "partial": "f = functools.partial(math.pow, V)",
    "set": "S = {'a', 'b', 'V'}\ndef f(x): return x in S",
    "table of functions": "T = {torch.ops.aten.add.Tensor: lambda: V}\ndef f(op): return T[op]()",
    "function's attribute": "def f(): return f.a\nf.a = V",
    "tensor": "T = torch.tensor([V])\ndef f(x): return x * T",
    "array": "A = numpy.array([V])\ndef f(x): return x * A",
    "recursion": "def g(): return f() + V\ndef f(): return g()",
    "logger": "log = logging.getLogger(__name__)\ndef f(): log.info('x'); return V",
    "triton kernel": "@triton.autotune([triton.Config({'B': V})], [])\n@triton.jit\ndef k(B): pass\ndef f(): k[1]()",
    **{f"operator's {part}": OPERATOR.format(**PARTS | {part: code.replace("1", "V")}) for part, code in PARTS.items()},
    "operator that is called": OPERATOR.format(**PARTS | {"body": "lambda x: x * V"})
    .replace("f.", "g.")
    .replace("f =", "g =")
    + "    def f(x): return torch.ops.python.op(x)",
}


@pytest.mark.parametrize("source", REACHED.values(), ids=REACHED)
def test_the_name_follows_the_value_and_not_the_file(source, tmp_path, monkeypatch):
    monkeypatch.setattr("triton.runtime.autotuner.driver", types.SimpleNamespace(active=pytest), raising=False)
    monkeypatch.setattr(pytest, "get_benchmarker", lambda: None, raising=False)
    first, other = (name_of(define(source, tmp_path, value)) for value in (2, 3))
    assert first == name_of(define("\n\n" + textwrap.dedent(source), tmp_path, 2)) != other


UNNAMED = {
    "def f(): return os.environ['SCALE']": "it uses os",
    "from os import getenv\ndef f(): return getenv('SCALE')": "it uses os",
    "def f():\n import time\n return time.time()": "it uses time",
    "def f(): return open('scale').read()": "it calls open",
    "def f():\n import not_imported_yet": "it imports not_imported_yet",
    "def f(x, name): return getattr(torch.ops.mine, name)(x)": "it looks operators up in",
    "L = threading.Lock()\ndef f(): return L": "a value that has no name",
    "T = torch.ones(5000)\ndef f(): return T": "a Tensor of shape",
    "L = [[0] * 1000] * 1000\ndef f(): return L": "more than 200000 values",
    "L = []; L.append(L)\ndef f(): return L": "a value that has no name",
    "lib = torch.library.Library('python', 'FRAGMENT'); lib.define('bare(Tensor x) -> Tensor')\n"
    "f = torch.ops.python.bare": "is not defined by torch.library.custom_op alone",
    textwrap.dedent(OPERATOR.format(**PARTS)).replace("::op", "::both")
    + "lib = torch.library.Library('python', 'IMPL'); lib.impl('both', lambda x: x, 'AutogradCPU')": "custom_op alone",
}


@pytest.mark.parametrize(("source", "reason"), UNNAMED.items(), ids=range(len(UNNAMED)))
def test_code_that_can_reach_something_unknown_has_no_name(source, reason, tmp_path):
    from compile_once.core.compilers.inductor.graphs.plain import NotPlain

    with pytest.raises(NotPlain, match=f"the code cannot be named: .*{reason}"):
        name_of(define(source, tmp_path, 2))


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(max_size=4)
    | st.binary(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=8,
)


@pytest.mark.any_stack
@given(VALUES, VALUES)
def test_closures_have_one_name_only_if_they_hold_the_same(one, other):
    holding = lambda value: lambda: value
    assert (name_of(holding(one)) == name_of(holding(other))) == (repr(one) == repr(other))


@pytest.mark.any_stack
def test_the_name_is_the_same_in_another_process():
    program = (
        "from compile_once.core.compilers.inductor.graphs.plain.python_code import PythonCode\n"
        "NAMES = {'a', 'b', 'c', 'd'}\n"
        "python = PythonCode()\n"
        "python.add(lambda x: x in NAMES or x in {'e', 'f', 'g', 'h'}, '')\n"
        "print(python.digest())"
    )
    run = lambda seed: subprocess.check_output([sys.executable, "-c", program], env={"PYTHONHASHSEED": seed})
    assert run("1") == run("2")
