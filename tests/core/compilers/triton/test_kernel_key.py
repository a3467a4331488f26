"""A kernel's name covers all that shapes it. What stock compiles on an empty cache is the right binary."""

import importlib
import os
import shutil
import sys
import textwrap
import threading

import pytest
import torch
import triton

import compile_once
from rig import kernels
from rig.stack import TRITON, needs_triton_3

SETTINGS = """
import dataclasses, enum, os, triton, triton.language as tl

NUMBER = int(os.environ["NUMBER"])
CONSTANT = tl.constexpr(NUMBER)
DTYPE = tl.float16 if NUMBER % 2 else tl.bfloat16
TABLE = {"number": NUMBER}
PAIR = (0, NUMBER)
function = tl.exp if NUMBER % 2 else tl.log


class Sizes:
    NUMBER = NUMBER


class Mode(enum.Enum):
    CHOSEN = NUMBER


@dataclasses.dataclass(frozen=True)
class Config:
    name: str = "same"
    quiet: int = dataclasses.field(default=NUMBER, repr=False)

    @property
    def derived(self):
        return NUMBER


@triton.jit
def reads_global():
    return CONSTANT


@triton.jit
def with_default(value: tl.constexpr = CONSTANT):
    return value


if NUMBER % 2:

    @triton.jit
    def by_version():
        return 1

else:

    @triton.jit
    def by_version():
        return 2


WRAPPED = tl.constexpr(by_version)


@tl.core.builtin
def own_builtin(_builder=None, _semantic=None):
    return tl.constexpr(NUMBER)


@getattr(triton, "constexpr_function", triton.jit)
def imports_a_constant():
    from settings import TABLE

    return TABLE["number"]


@getattr(triton, "constexpr_function", triton.jit)
def asks_the_environment():
    from os import getenv

    return int(getenv("NUMBER"))
"""

# How a kernel can reach a value: the expression, and its argument `GIVEN`.
WAYS = {
    "global": ("CONSTANT", "0"),
    "module": ("settings.CONSTANT", "0"),
    "plain number in a module": ("settings.NUMBER", "0"),
    "class in a module": ("settings.Sizes.NUMBER", "0"),
    "dictionary": ("settings.TABLE['number']", "0"),
    "tuple": ("settings.PAIR[1]", "0"),
    "getattr": ("getattr(settings, 'NUMBER')", "0"),
    "dtype": ("tl.load(out).to(DTYPE).to(tl.float32)", "0"),
    "function under another name": ("function(tl.load(out))", "0"),
    "helper's global": ("settings.reads_global()", "0"),
    "helper's default": ("settings.with_default()", "0"),
    "helper inside a call": ("by_version()", "0"),
    "helper in a constant": ("WRAPPED()", "0"),
    "helper as an argument": ("GIVEN()", "settings.reads_global"),
    "module as an argument": ("GIVEN.NUMBER", "settings"),
    "field that is not shown": ("GIVEN.quiet", "settings.Config()"),
    "property": ("GIVEN.derived", "settings.Config()"),
    "user's builtin": ("settings.own_builtin()", "0"),
    "import in a constexpr function": ("settings.imports_a_constant()", "0"),
    "environment": ("settings.asks_the_environment()", "0"),
    "closure": ("enclosed", "0"),
}

KERNEL = """
def make_{index}(enclosed=settings.CONSTANT):
    @triton.jit
    def way_{index}(out, GIVEN: tl.constexpr):
        tl.store(out, {expression})

    return way_{index}, {given}

"""


def write_program(folder):
    header = "import triton, triton.language as tl, settings\n"
    header += "from settings import CONSTANT, DTYPE, WRAPPED, by_version, function\n"
    bodies = (
        KERNEL.format(index=index, expression=way, given=given) for index, (way, given) in enumerate(WAYS.values())
    )
    (folder / "settings.py").write_text(SETTINGS)
    (folder / "ways.py").write_text(header + "".join(bodies))


def load(rank, name, number):
    os.environ["NUMBER"] = str(number)
    sys.path.insert(0, str(rank.folder))
    sys.dont_write_bytecode = True
    return importlib.import_module(name)


def binaries(rank, number):
    """For each way that this Triton allows."""
    ways, found = load(rank, "ways", number), {}
    for index, name in enumerate(WAYS):
        kernel, given = getattr(ways, f"make_{index}")()
        try:
            found[name] = kernel[(1,)](torch.ones(1), given).asm["cubin"]
        except (triton.CompilationError, TypeError, AssertionError):
            continue
    return found


def test_each_rank_and_each_later_job_runs_its_own_constant_however_the_kernel_reaches_it(cluster):
    def job(first_number, **settings):
        def scenario(rank):
            with compile_once.activate(leader_grace_s=0, **settings):
                rank.init_group()
                if rank.index:  # It finds all of rank 0's kernels published.
                    rank.wait_for("compiled")
                found = binaries(rank, first_number + rank.index)
                rank.signal("compiled")
                rank.meet("done")
            return found

        return scenario

    write_program(cluster.folder)
    stock = cluster.run(job(1001, disable=True), ranks=2, nodes=2)
    assert len(stock[0]) >= 9 and [way for way in stock[0] if stock[0][way] == stock[1][way]] == []
    ours = cluster.run(job(1001), ranks=2, nodes=2)
    assert [way for rank in (0, 1) for way in stock[rank] if ours[rank][way] != stock[rank][way]] == []

    # The constant is edited to rank 1's, and node 0 still has its old kernels. Equal constants are shared.
    edited = cluster.run(job(1002), ranks=2, nodes=2)
    assert [way for way in stock[1] if edited[0][way] != stock[1][way]] == []
    unshared = f"way_{list(WAYS).index('environment')}"  # What a library's function gives cannot be known.
    assert {each.name for each in edited.compiles if each.rank == 0} <= {unshared}


PLAIN = """
import torch, triton, triton.language as tl
from triton.language import exp, float32

value = torch.ones(3)
LIMIT = tl.constexpr(5)


@triton.jit
def helper(x, factor: tl.constexpr = 2):
    return x * factor


@triton.jit
def plain(out, DTYPE: tl.constexpr, SHAPE: tl.constexpr):
    value = tl.load(out + tl.arange(0, 16)).to(float32)
    value = helper(value)
    tl.store(out, tl.sum(exp(value), 0).to(DTYPE) + tl.cdiv(7, SHAPE) + float("inf"))


@triton.jit
def limited(x):
    return x + LIMIT


@triton.jit
def first(out):
    tl.store(out, limited(1))


@triton.jit
def second(out):
    tl.store(out, limited(2))
"""


@needs_triton_3  # Triton 2.3's own names differ in every process.
def test_a_kernel_with_no_such_constant_has_tritons_own_name(cluster):
    def scenario(rank, **settings):
        with compile_once.activate(**settings):
            load(rank, "plain", 0).plain[(1,)](torch.ones(16), triton.language.float16, 2)
            kernels.launch(0)
            kernels.normalise[(1,)](torch.ones(64), 1)
        return {path.parent.name for path in rank.cache.rglob("*.cubin")}

    (cluster.folder / "plain.py").write_text(PLAIN)
    stock = cluster.run(lambda rank: scenario(rank, disable=True))[0]
    shutil.rmtree(cluster.folder / "node0")
    assert cluster.run(scenario)[0] == stock and len(stock) == 3


@pytest.mark.skipif(TRITON < (3, 5), reason="only since Triton 3.5 does a key have globals")
def test_a_name_does_not_depend_on_what_was_compiled_before(cluster):
    def scenario(rank, **settings):
        plain = load(rank, "plain", 0)
        with compile_once.activate(leader_grace_s=0, **settings):
            rank.init_group()
            order = [plain.first, plain.second][:: -1 if rank.index else 1]
            names = {kernel.__name__: kernel[(1,)](torch.ones(1)).hash for kernel in order}
            rank.meet("done")
        return names

    (cluster.folder / "plain.py").write_text(PLAIN)
    stock = cluster.run(lambda rank: scenario(rank, disable=True), ranks=2, nodes=2)
    assert stock.agree() == (TRITON > (3, 7))
    ours = cluster.run(scenario, ranks=2, nodes=2)
    ours.assert_compiled_once(2)
    assert ours.values == [{"first": stock[0]["first"], "second": stock[1]["second"]}] * 2


@pytest.mark.skipif(TRITON < (3, 5), reason="needs tl.target_info")
@pytest.mark.parametrize("can_switch", [True, False])
def test_a_candidate_is_compiled_for_the_ranks_own_gpu(cluster, can_switch):
    source = """
        import triton, triton.language as tl

        @triton.jit
        def by_gpu(out, BLOCK: tl.constexpr):
            tl.store(out, 0x1111AAA1 if tl.target_info.cuda_capability_geq(9) else 0x2222BBB2)
    """

    def scenario(rank):
        from triton.backends.compiler import GPUTarget

        thread = threading.local()  # As in CUDA, each thread starts on device 0, which is the older GPU.
        thread.device = 1
        rank.gpu.get_current_device = lambda: getattr(thread, "device", 0)
        rank.gpu.get_current_target = lambda: GPUTarget("cuda", (80, 90)[rank.gpu.get_current_device()], 32)
        if can_switch:
            rank.gpu.set_current_device = lambda device: setattr(thread, "device", device)
        else:
            rank.gpu.set_current_device = lambda device: None
        threads = set()
        rank.before_each_compile(lambda: threads.add(threading.current_thread().name))
        with compile_once.activate():
            tuner = triton.autotune(kernels.configs((32, 64)), [])(load(rank, "by_gpu", 0).by_gpu)
            return tuner[(1,)](torch.ones(1, dtype=torch.int32)).asm["cubin"], threads

    (cluster.folder / "by_gpu.py").write_text(textwrap.dedent(source))
    binary, threads = cluster.run(scenario)[0]
    assert (0x1111AAA1).to_bytes(4, "little") in binary
    assert (threads == {"compile-once-compile"}) == can_switch


@needs_triton_3
def test_ir_that_a_file_replaces_is_found_under_its_stock_name_and_reaches_no_other_job(cluster):
    def scenario(rank, **settings):
        with compile_once.activate(**settings):
            kernel, given = load(rank, "ways", 1001).make_1()
            return kernel[(1,)](torch.ones(1, dtype=torch.int32), given).asm["cubin"]

    write_program(cluster.folder)
    folders = dict.fromkeys(("TRITON_DUMP_DIR", "TRITON_OVERRIDE_DIR"), str(cluster.folder / "ir"))
    folders["HOME"] = str(cluster.folder)  # Before Triton 3.2 only this places them.
    plain = cluster.run(lambda rank: scenario(rank, disable=True), env=folders | {"TRITON_KERNEL_DUMP": "1"})[0]
    shutil.rmtree(cluster.folder / "node0")
    if (cluster.folder / ".triton/dump").exists():
        (cluster.folder / ".triton/dump").rename(cluster.folder / ".triton/override")
    (ttir,) = cluster.folder.rglob("way_1.ttir")
    for other in set(ttir.parent.iterdir()) - {ttir}:
        other.unlink()
    ttir.write_text(ttir.read_text().replace("1001", "2002"))
    assert cluster.run(scenario, env=folders | {"TRITON_KERNEL_OVERRIDE": "1"})[0] != plain
    assert cluster.run(scenario, env=folders)[0] == plain
