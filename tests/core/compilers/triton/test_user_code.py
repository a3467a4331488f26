"""A compile that runs the user's code gives stock's binary, and a patched back end's binaries stay apart."""

import functools
import importlib
import os
import sys
import textwrap
import threading

import psutil
import pytest
import torch
import triton

import compile_once
from rig import kernels
from rig.graph_jobs import check_output, job_of, needs_graph_hooks, on_new_nodes
from rig.stack import TRITON, needs_triton_3

pytestmark = needs_triton_3
DEFAULTS = {"COMPILE_ONCE_STRICT": "0"}


def backend():
    return triton.backends.backends["nvidia"].compiler


def with_products(ptx):
    return ptx.replace("add.f32", "mul.f32").replace("add.rn.f32", "mul.rn.f32")


def patch_a_binding():
    from triton._C.libtriton import llvm

    translate = llvm.translate_to_asm
    llvm.translate_to_asm = lambda *args, **kwargs: with_products(translate(*args, **kwargs))


def set_stage(name, function):
    setattr(backend(), name, staticmethod(function) if TRITON < (3, 3) else function)


def patch_a_stage():
    make_ptx = backend().make_ptx
    set_stage("make_ptx", functools.wraps(make_ptx)(lambda *args: with_products(make_ptx(*args))))


def patch_the_last_stage():
    make_cubin = backend().make_cubin
    set_stage("make_cubin", lambda *args: make_cubin(*args[:-4], with_products(args[-4]), *args[-3:]))


def tune():
    tuner = kernels.tuned(kernels.configs((32, 64)))
    kernels.launch_tuned(tuner)


@pytest.mark.parametrize(
    "patch, when", [(patch_a_binding, "after"), (patch_a_stage, "before"), (patch_the_last_stage, "after")]
)
def test_a_patched_back_end_gives_stocks_binaries_and_no_other_job_gets_them(cluster, patch, when):
    def job(is_patched, **settings):
        def scenario(rank):
            if is_patched and when == "before":
                patch()
            with compile_once.activate(quick_tuning=False, **settings):
                if is_patched and when == "after":
                    patch()
                rank.init_group()
                rank.gpu.milliseconds = lambda launch: launch.BLOCK
                tune()
                rank.meet("done")
            return set(rank.gpu.loaded)

        return scenario

    archive = cluster.folder / "archive"
    stock = on_new_nodes(cluster, job(True, disable=True), env=DEFAULTS)[0]
    patched = on_new_nodes(cluster, job(True, archive=archive), ranks=2, env=DEFAULTS)
    assert patched[1] and patched[0] | patched[1] == stock
    assert not patched.warnings
    patched.assert_compiled_once(2)
    unpatched = on_new_nodes(cluster, job(False, archive=archive), env=DEFAULTS)[0]
    assert unpatched and unpatched.isdisjoint(stock)
    assert on_new_nodes(cluster, job(True, archive=archive), env=DEFAULTS)[0] <= stock


@pytest.mark.parametrize("read", [lambda: torch.distributed.get_rank(), lambda: int(os.environ["LOCAL_RANK"])])
def test_a_patch_that_reads_the_rank_gives_each_rank_its_own_binary(cluster, read):
    def job(**settings):
        def scenario(rank):
            make_ptx, os.environ["LOCAL_RANK"] = backend().make_ptx, str(rank.index)

            def by_rank(*args):
                return with_products(make_ptx(*args)) if read() else make_ptx(*args)

            set_stage("make_ptx", by_rank)
            with compile_once.activate(quick_tuning=False, **settings):
                rank.init_group()
                kernels.launch_tuned(kernels.tuned(kernels.configs((32,))))
                rank.meet("done")
            return set(rank.gpu.loaded)

        return list(on_new_nodes(cluster, scenario, ranks=2, env=DEFAULTS))

    stock = job(disable=True)
    assert job() == stock and stock[0] != stock[1]


@pytest.mark.any_stack
def test_a_variable_that_a_patch_reads_counts_with_its_value_at_each_compile(cluster):
    def job(changes):
        def scenario(rank):
            make_ptx = backend().make_ptx
            set_stage("make_ptx", lambda *args: (with_products if os.getenv("PRODUCTS") else str)(make_ptx(*args)))
            with compile_once.activate(archive=rank.folder / "archive"):
                kernels.launch(1)
                os.environ.update(changes)
                kernels.launch(0)
            return list(rank.gpu.loaded)[-1]

        return scenario

    stock = on_new_nodes(cluster, job({}), env={"COMPILE_ONCE_DISABLE": "1"})[0]
    assert on_new_nodes(cluster, job({"PRODUCTS": "1"}), env=DEFAULTS)[0] != stock
    assert on_new_nodes(cluster, job({}), env=DEFAULTS)[0] == stock


@needs_graph_hooks
@pytest.mark.inductor_imported
@pytest.mark.any_stack
@pytest.mark.parametrize("patch", [patch_a_stage, patch_the_last_stage])
def test_a_graph_does_not_bring_patched_binaries_to_another_job(cluster, patch):
    def job(is_patched):
        def work(rank):
            if is_patched:
                patch()
            check_output(lambda x: x + 1.5)

        return job_of(work, archive=cluster.folder / "archive")

    patched = on_new_nodes(cluster, job(True), env=DEFAULTS)
    unpatched = on_new_nodes(cluster, job(False), env=DEFAULTS)
    assert "Triton's back end" in patched[0][1].not_shared[0]
    assert unpatched[0][0] == ["forward"] and unpatched.compiles


def test_each_kind_of_change_is_found_and_has_a_key_of_its_own(cluster):
    def scenario(rank):
        from unittest import mock

        from triton._C.libtriton import ir, passes

        from compile_once.core.compilers.triton import backend_changes

        module = backend().parse_options.__globals__
        subclass = type("Own", (backend(),), {"make_ttir": lambda *args: None})
        registered = type(triton.backends.backends["nvidia"])(subclass, triton.backends.backends["nvidia"].driver)

        def skipping(name):
            return lambda *args: name

        changes = [
            mock.patch.object(passes.common, "add_cse", skipping("one")),
            mock.patch.object(passes.common, "add_cse", skipping("another")),
            mock.patch.object(passes.common, "add_cse", passes.common.add_licm),
            mock.patch.object(passes.common, "add_cse"),
            mock.patch.object(passes, "ttgpuir"),
            mock.patch.object(ir.pass_manager, "run", skipping("run")),
            mock.patch.object(backend(), "make_ttgir", staticmethod(skipping("stage"))),
            mock.patch.object(module["CUDAOptions"], "__post_init__", skipping("options")),
            mock.patch.dict(module, ptx_get_version=skipping("helper")),
            mock.patch.dict(module, passes=mock.Mock()),
            mock.patch.dict(triton.backends.backends, nvidia=registered),
        ]
        with compile_once.activate():
            changes.append(
                mock.patch.object(backend(), "add_stages", functools.wraps(backend().add_stages)(skipping("")))
            )
            digests = [backend_changes.digest()]
            for change in changes:
                change.start()
                digests.append(backend_changes.digest())
                change.stop()
            return digests, backend_changes.digest()

    digests, afterwards = cluster.run(scenario, env=DEFAULTS)[0]
    assert digests[0] == afterwards == "" and len(set(digests)) == len(digests)


def test_a_patch_that_counts_its_calls_keeps_its_key_in_a_later_activation(cluster):
    def scenario(rank):
        calls, add_stages = [], backend().add_stages
        backend().add_stages = lambda *args: calls.append(1) or add_stages(*args)
        for _ in range(2):
            with compile_once.activate():
                triton.jit(kernels.scale.fn)[(1,)](torch.ones(32), 32, TAG=0, BLOCK=32)

    cluster.run(scenario, env=DEFAULTS).assert_compiled_once(1)


def test_a_wrapper_that_only_counts_leaves_the_workers_and_tritons_own_key(cluster):
    def scenario(rank):
        with compile_once.activate(disable=rank.index == 0):
            tune()
            return {path.parent.name for path in rank.cache.rglob("*.cubin")}, len(psutil.Process().children())

    (stock_keys, _), (keys, servers) = cluster.run(scenario, ranks=2, nodes=2, env=DEFAULTS)
    assert keys == stock_keys and len(keys) == 2 and servers == 1


KERNELS = """
    import contextvars, threading
    import triton, triton.language as tl

    VARIABLE = contextvars.ContextVar("value", default=0x1111AAA1)

    class Local(threading.local):
        scale = 0x1111AAA1

    class Settings:
        @property
        def scale(self):
            return VARIABLE.get()

    LOCAL, SETTINGS = Local(), Settings()

    @triton.constexpr_function
    def read():
        return VARIABLE.get()

    @triton.constexpr_function
    def doubled(number):
        return 2 * triton.next_power_of_2(number)

    @triton.jit
    def by_arithmetic(out, BLOCK: tl.constexpr):
        tl.store(out, doubled(BLOCK))

    @triton.jit
    def by_function(out, BLOCK: tl.constexpr):
        tl.store(out, read())

    @triton.jit
    def by_local(out, LOCAL: tl.constexpr, BLOCK: tl.constexpr):
        tl.store(out, LOCAL.scale)

    @triton.jit
    def by_property(out, SETTINGS: tl.constexpr, BLOCK: tl.constexpr):
        tl.store(out, SETTINGS.scale)
"""


@pytest.mark.skipif(TRITON < (3, 5), reason="needs constexpr_function")
def test_a_constant_that_depends_on_the_thread_has_the_callers_value_and_arithmetic_stays_in_the_pool(cluster):
    def scenario(rank):
        sys.path.insert(0, str(rank.folder))
        module, threads = importlib.import_module("by_thread"), []
        rank.before_each_compile(lambda: threads.append(threading.current_thread().name))
        module.LOCAL.scale = 0x2222BBB2
        module.VARIABLE.set(0x2222BBB2)
        calls = [(module.by_function,), (module.by_local, module.LOCAL), (module.by_property, module.SETTINGS)]
        with compile_once.activate():
            out = torch.ones(1, dtype=torch.int32)
            tuners = [(triton.autotune(kernels.configs((32, 64)), [])(kernel), more) for kernel, *more in calls]
            binaries = [tuner[(1,)](out, *more).asm["cubin"] for tuner, more in tuners]
            triton.autotune(kernels.configs((32, 64)), [])(module.by_arithmetic)[(1,)](out)
            return binaries, threads

    (cluster.folder / "by_thread.py").write_text(textwrap.dedent(KERNELS))
    outcome = cluster.run(scenario, env=DEFAULTS)
    binaries, threads = outcome[0]
    assert all((0x2222BBB2).to_bytes(4, "little") in binary for binary in binaries)
    assert threads == ["MainThread"] * 6 + ["compile-once-compile"] * 2
