"""Graphs and AOTAutograd's entries are found in the archive by name, whatever the script, rank or world size."""

import json
import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
import wrapt

import compile_once
from compile_once.core.archive.formats import old_graphs, pack
from compile_once.core.cache import entry
from compile_once.core.errors import DamagedEntryError
from compile_once.core.utils.files import digest_of
from rig import inductor, kernels, servers
from rig.graph_jobs import (
    NO_WORKERS,
    check_gradients,
    check_output,
    config,
    counters,
    in_turn,
    job_of,
    needs_early_backward,
    needs_graph_hooks,
    on_new_nodes,
)
from rig.namespaces import mount, mounted, needs_mounts, private_mounts
from rig.programs import SAMPLES
from rig.ranks import wait_until
from rig.stack import TORCH

pytestmark = [needs_graph_hooks, pytest.mark.inductor_imported]


def training(command=("train.py",), **settings):
    def scenario(rank):
        sys.argv[:] = command
        inductor.install(rank)
        with compile_once.activate(**settings) as job:
            if rank.world > 1:
                rank.init_group()
            with job.barrier("step"):
                weight = torch.ones(128, 2048, requires_grad=True)
                torch.compile(lambda x: (x * 2).tanh().sum(1))(weight).sum().backward()
        hits = counters("aot_autograd")["autograd_cache_hit"], counters("inductor")["fxgraph_cache_hit"]
        return hits, counters("inductor")["fxgraph_cache_miss"], len(rank.gpu.timed), inductor.winners()

    return scenario


def packs_in(archive):
    return sorted(archive.rglob("*.pack"))


def entries_in(archive):
    packs = [pack.Pack.of_file(path, str(path.parent.relative_to(archive))) for path in packs_in(archive)]
    return [(name, each.files(name)) for each in packs for name in each.spans]


def test_another_script_on_more_ranks_and_new_nodes_traces_lowers_compiles_and_tunes_nothing(cluster):
    archive = cluster.folder / "archive"
    first = on_new_nodes(cluster, training(archive=archive), ranks=2)
    written = packs_in(archive)
    assert first[0][1] + first[1][1] == 2 and first[0][2] + first[1][2]  # Graphs lowered, and configs timed.
    assert sum(name.startswith("graph-") for name, _ in entries_in(archive)) == 3

    second = on_new_nodes(cluster, training(["finetune.py", "--resume"], archive=archive), ranks=3)
    assert not second.compiles and not first.warnings + second.warnings
    assert [value[:3] for value in second] == [((1, 2), 0, 0)] * 3
    assert second[0][3] == second[2][3] == first[0][3]
    assert packs_in(archive) == written


@pytest.mark.any_stack
def test_a_later_job_loads_only_the_winners_of_a_graphs_kernels(cluster):
    def scenario(rank):
        winners = training(archive=cluster.folder / "archive")(rank)[3]
        return winners, len(rank.gpu.loaded)

    (winners, loaded), (later_winners, later_loaded) = (on_new_nodes(cluster, scenario)[0] for _ in range(2))
    assert later_winners == winners and later_loaded == len(winners) < loaded


def test_the_config_of_a_users_kernel_is_not_archived_with_its_graph(cluster):
    """Its timing may need every rank, so a rank whose graph is archived must not skip it."""

    def work(rank):
        inductor.allow_users_kernels()
        tuner = kernels.tuned(kernels.configs((32, 64)))
        torch.compile(lambda x: tuner[(1,)](x, 32, TAG=0), fullgraph=True)(torch.ones(32))
        assert list(rank.cache.rglob("*.best_config"))

    on_new_nodes(cluster, job_of(work, archive=cluster.folder / "archive"))
    files = {file for _, entry_files in entries_in(cluster.folder / "archive") for file in entry_files}
    assert "graph" in files and "best_configs.json" not in files


@pytest.mark.any_stack
def test_the_sample_of_a_graphs_configs_opens_and_a_path_outside_inductors_folder_is_refused():
    from compile_once.core.compilers.inductor.graphs import best_configs

    data = (SAMPLES / "best-configs-v1.json").read_bytes()
    ((path, text),) = best_configs.parse(data).items()
    assert "num_warps" in json.loads(text)
    with pytest.raises(DamagedEntryError):
        best_configs.parse(data.replace(path.encode(), f"../{path}".encode()))


@needs_early_backward
def test_no_backward_is_lowered_early_while_the_archive_has_the_forward(cluster):
    def work(rank):
        config().max_autotune = True  # The second rank to come then begins with the backward.
        torch.compile(lambda x: x.sin().cos())(torch.ones(8, requires_grad=True))

    job = job_of(work, archive=cluster.folder / "archive")
    assert on_new_nodes(cluster, job)[0][0] == ["forward"]
    assert [lowered for lowered, _ in on_new_nodes(cluster, job, ranks=2)] == [[], []]


@pytest.mark.any_stack
def test_graphs_that_only_another_node_made_are_archived_though_its_rank_leaves_first(cluster):
    def scenario(rank):
        inductor.install(rank)
        with compile_once.activate(archive=cluster.folder / "archive"):
            rank.init_group()
            if rank.index:
                torch.compile(lambda x: x @ x)(torch.ones(4, 4))
            else:
                rank.wait_for("left")
        rank.signal("left")
        return counters("aot_autograd")["autograd_cache_hit"]

    assert [on_new_nodes(cluster, scenario, ranks=2)[1] for _ in range(2)] == [0, 1]


def projecting(version):
    """Each operator's backward multiplies by `version`, which it gets in another way."""

    def work(rank):
        def helper(gradient):
            return gradient * version

        backwards = {
            "closure": lambda _, gradient: gradient * version,
            "helper": lambda _, gradient: helper(gradient),
            "variable": lambda _, gradient: gradient * float(os.environ["SLOPE"]),
            "rank": lambda _, gradient: gradient * (dist.get_rank() + 4),
            "unchanged": lambda _, gradient: gradient * 7,
        }
        os.environ["SLOPE"] = str(version)
        for name, backward in backwards.items():
            schema = "(Tensor x) -> Tensor"
            custom = torch.library.custom_op(f"edited::{name}", lambda x: x + 0, mutates_args=(), schema=schema)
            custom.register_fake(torch.empty_like)
            custom.register_autograd(backward)
            x, hits = torch.ones(4, requires_grad=True), counters("aot_autograd")["autograd_cache_hit"]
            in_turn(rank, name, lambda: torch.compile(lambda x: custom(x))(x).backward(torch.ones(4)))  # noqa: B023
            assert x.grad.tolist() == [{"rank": rank.index + 4, "unchanged": 7}.get(name, version)] * 4
            rank.lowered += [f"{name} was not traced"] * (counters("aot_autograd")["autograd_cache_hit"] - hits)

    return work


def test_an_edited_backward_runs_as_edited_and_one_that_is_not_is_not_traced_again(cluster):
    jobs = [job_of(projecting(version), archive=cluster.folder / "archive") for version in (2, 3)]
    _, second = [on_new_nodes(cluster, job, ranks=2) for job in jobs]
    lowered, figures = second[0]
    assert lowered == ["backward"] * 3 + ["rank was not traced", "unchanged was not traced"]
    (reason,) = figures.not_archived
    assert "edited.variable" in reason and "it uses os" in reason
    assert f"a later job traces graphs again, as {reason}" in second.log and not figures.not_shared


@pytest.mark.any_stack
def test_an_edited_tensor_class_is_traced_again(cluster):
    def job(scale):
        def work(rank):
            class Scaled(torch.Tensor):
                @staticmethod
                def __new__(cls, inner):
                    return torch.Tensor._make_wrapper_subclass(cls, inner.shape)

                def __init__(self, inner):
                    self.inner = inner

                def __repr__(self):
                    return "Scaled"

                def __tensor_flatten__(self):
                    return ["inner"], None

                @staticmethod
                def __tensor_unflatten__(parts, *_):
                    return Scaled(parts["inner"])

                @classmethod
                def __torch_dispatch__(cls, operator, kinds, args, kwargs=None):
                    result = operator(args[0].inner, *args[1:], **kwargs or {})
                    return result * scale if operator is torch.ops.aten.neg.default else Scaled(result)

            Scaled.__module__, Scaled.__qualname__, sys.modules["__main__"].Scaled = "__main__", "Scaled", Scaled
            assert torch.compile(lambda x: -x)(Scaled(torch.ones(2))).tolist() == [-scale] * 2
            rank.lowered += ["not traced"] * counters("aot_autograd")["autograd_cache_hit"]

        return job_of(work, archive=cluster.folder / "archive")

    assert [on_new_nodes(cluster, job(scale))[0][0] for scale in (2, 3, 2)] == [
        ["forward"],
        ["forward"],
        ["not traced"],
    ]


@pytest.mark.any_stack
def test_each_rank_gets_the_tracing_of_its_own_shard(cluster):
    def work(rank):
        from torch.distributed.tensor import DTensor, Replicate, Shard

        whole = DTensor.from_local(torch.arange(4.0), dist.device_mesh.init_device_mesh("cpu", (2,)), [Replicate()])
        shard = lambda: torch.compile(lambda x: (x * 2).redistribute(placements=[Shard(0)]))(whole).to_local()
        assert in_turn(rank, "shard", shard).tolist() == [[0, 2], [4, 6]][rank.index]

    job = job_of(work, archive=cluster.folder / "archive")
    assert [[lowered for lowered, _ in on_new_nodes(cluster, job, ranks=2)] for _ in range(2)][1] == [[], []]


def test_a_later_job_may_retain_a_graph_that_the_first_did_not(cluster):
    jobs = [job_of(lambda _, n=n: check_gradients(passes=n), archive=cluster.folder / "archive") for n in (1, 2)]
    assert [on_new_nodes(cluster, job)[0][0] for job in jobs] == [["forward", "backward"], []]


@pytest.mark.any_stack
def test_a_rank_without_the_library_delays_no_one(cluster):
    def scenario(rank):
        settings = {"archive": cluster.folder / "archive", "archive_timeout_s": 1000, "disable": rank.index == 0}
        return job_of(lambda _: torch.compile(lambda x: x @ x)(torch.ones(4, 4)), **settings)(rank)[0]

    assert cluster.run(scenario, ranks=2, nodes=2, env=NO_WORKERS, timeout_s=100).values == [["forward"]] * 2


def test_no_variables_value_is_in_the_archive(cluster):
    secrets = {"PYTORCH_MIRROR_TOKEN": "first\nsecret-one", "TORCH_COMPILE_CACHE_KEY_TAG": "secret-two"}

    def work(rank):
        config("compiler").cache_key_tag = os.environ["TORCH_COMPILE_CACHE_KEY_TAG"]
        torch._logging._internal.LOG_TRACE_HANDLER.root_dir = str(rank.run / "trace")
        torch._logging._internal.trace_log.addHandler(torch._logging._internal.LOG_TRACE_HANDLER)
        check_gradients()

    on_new_nodes(cluster, job_of(work, disable=True), env=secrets)
    on_stock = b"".join(path.read_bytes() for path in cluster.folder.glob("node0/inductor/fxgraph/*/*/*"))
    assert TORCH < (2, 11) or (b"secret-one" in on_stock and b"secret-two" in on_stock)
    on_new_nodes(cluster, job_of(work, archive=cluster.folder / "archive"), env=secrets)
    entries = entries_in(cluster.folder / "archive")
    assert sum(name.startswith("graph-") for name, _ in entries) == 3
    assert not [name for name, files in entries if b"secret-" in b"".join(files.values())]


@pytest.mark.any_stack
def test_a_graph_is_uploaded_once_however_many_follow(cluster):
    def scenario(rank):
        inductor.install(rank)
        archive, seen = cluster.folder / "archive", set()
        with compile_once.activate(archive=archive) as job:
            for size in range(2, 8):
                with job.step("eval", size, first=True):
                    torch.compile(lambda x: x @ x, dynamic=False)(torch.ones(size, size))
                wait_until(lambda seen=seen: set(packs_in(archive)) - seen)
                seen |= set(packs_in(archive))
        return seen

    seen = cluster.run(scenario, env=NO_WORKERS)[0]
    names = [name for name, _ in entries_in(cluster.folder / "archive")]
    assert seen <= set(packs_in(cluster.folder / "archive")) and len(names) == len(set(names)) == 12


def archive_as_version_1(cluster, archive):
    """Packs what a stock job left on node 0 as version 1 did, for `train.py` on one rank."""
    from compile_once.core.compilers.versions import stack_id

    folder = f"v1/{stack_id()}/graphs/1/{old_graphs._command_digest(['train.py'])}-{pack.new_name()}"
    node = cluster.folder / "node0/inductor"
    paths = [path for kind in ("fxgraph", "aotautograd") for path in (node / kind).rglob("*") if path.is_file()]
    contents = {digest_of(path.read_bytes()): path for path in paths}
    listing = json.dumps({str(path.relative_to(node)): name for name, path in contents.items()}).encode()
    entries = {"rank-0": listing} | {name: path.read_bytes() for name, path in contents.items()}
    (archive / folder).mkdir(parents=True)
    encoded = ((name, entry.encode(name, {"data": data})) for name, data in entries.items())
    pack.write(archive / folder / f"{pack.new_name()}.r0.g2.pack", folder, encoded)


def key_of_version_1(original, _, args, kwargs):
    key, lines = original(*args, **kwargs)
    if args[2].get("is_backward"):
        donated = sorted(sys.modules["torch._inductor.utils"].get_donated_idxs() or ())
        key = key[0] + sys.modules["torch._inductor.codecache"].sha256_hash(
            f"{key} donated buffers: {donated}".encode()
        )
    return key, lines


def test_graphs_of_version_1_serve_their_own_script_if_plain_static_and_of_torchs_operators(cluster):
    def job(script, **settings):
        def work(rank):
            sys.argv[:] = [script, "--resume"]
            if settings.get("disable"):
                wrapt.wrap_function_wrapper("torch._inductor.codecache", "compiled_fx_graph_hash", key_of_version_1)
            custom = torch.library.custom_op(
                "old::copy", lambda x: x + 0, mutates_args=(), schema="(Tensor x) -> Tensor"
            )
            custom.register_fake(torch.empty_like)
            x = torch.ones(4, 4, requires_grad=True)
            cases = {
                "plain": lambda: torch.compile(lambda x: x @ x)(x).sum().backward(),
                "graphs alone": lambda: torch.compile(lambda x: x.t() @ x)(x).sum().backward(),
                "dynamic": lambda: torch.compile(lambda x: x @ x, dynamic=True)(x.detach()),
                "custom": lambda: torch.compile(lambda x: custom(x))(x.detach()),
                "not plain": lambda: torch.compile(lambda x: x @ x, options={"dce": True})(x.detach()),
            }
            for name, case in cases.items():
                rank.lowered.append(name)
                with config("_functorch").patch(enable_autograd_cache=name != "graphs alone"):
                    case()
            assert x.grad.tolist() == [[16] * 4] * 4

        return job_of(work, **settings)

    archive = cluster.folder / "archive"
    cold = on_new_nodes(cluster, job("train.py", disable=True))[0][0]
    archive_as_version_1(cluster, archive)
    assert on_new_nodes(cluster, job("other.py", archive=archive, archive_read_only=True))[0][0] == cold
    warm = on_new_nodes(cluster, job("train.py", archive=archive))
    assert warm[0][0] == ["plain", "graphs alone", *cold[6:]] and not warm.warnings
    # They may hold secrets, and are not copied under new names.
    assert sum(name.startswith("graph-") for name, _ in entries_in(archive)) == 4


def on_nfs(cluster, *compilers):
    """A job of one rank, for which these compilers' caches are on a network mount and so move to its own folder."""

    def job(new_node=False):
        def scenario(rank):
            psutil.disk_partitions = mounted((cluster.folder / "nfs", "nfs"))
            return job_of(lambda _: check_output())(rank)

        if new_node:
            shutil.rmtree(cluster.folder / "tmp")
        names = {"triton": "TRITON_CACHE_DIR", "inductor": "TORCHINDUCTOR_CACHE_DIR"}
        env = NO_WORKERS | {names[name]: str(cluster.folder / "nfs" / name) for name in compilers}
        outcome = on_new_nodes(cluster, scenario, env=env) if new_node else cluster.run(scenario, env=env)
        assert not outcome.warnings
        return bool(outcome[0][0]), bool(outcome.compiles)

    return job


@pytest.mark.any_stack
@pytest.mark.parametrize(("compiler", "lowers"), [("triton", True), ("inductor", False)])
def test_the_default_archive_holds_graphs_only_if_inductors_cache_was_on_the_mount(cluster, compiler, lowers):
    job = on_nfs(cluster, compiler)
    assert [job(), job(new_node=True)] == [(True, True), (lowers, False)]


@pytest.mark.any_stack
def test_deleting_a_cache_on_the_mount_ends_its_moved_copy_and_its_archive_and_not_the_others(cluster):
    job = on_nfs(cluster, "triton", "inductor")
    assert job() == (True, True)
    shutil.rmtree(cluster.folder / "nfs/inductor")
    assert job() == (True, False)
    shutil.rmtree(cluster.folder / "nfs/triton")
    assert job(new_node=True) == (False, False)  # As on stock, the graph brings its kernels.
    shutil.rmtree(cluster.folder / "nfs")
    assert job() == (True, True)


@pytest.mark.any_stack
@needs_mounts
@pytest.mark.parametrize("filled_by_stock", [True, False])
def test_a_read_only_inductor_cache_is_read(cluster, filled_by_stock):
    job = training()

    def in_an_image(rank):
        private_mounts()
        image = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).parent
        mount("--bind", image, image)
        mount("-o", "remount,bind,ro", image)
        return job(rank)

    assert cluster.run(training(disable=filled_by_stock), env=NO_WORKERS)[0][2]
    outcome = cluster.run(in_an_image, env=NO_WORKERS)
    assert outcome[0][:3] == ((1, 2), 0, 0) and not outcome.compiles
    assert "the graphs that it holds are still read" in outcome.log


@pytest.mark.any_stack
@servers.needs_redis
def test_inductors_redis_cache_keeps_working(cluster):
    with servers.redis(cluster.folder) as port:
        variables = {"TORCHINDUCTOR_REDIS_HOST": "127.0.0.1", "TORCHINDUCTOR_REDIS_PORT": str(port)}

        def scenario(rank):
            config().fx_graph_remote_cache = True
            return training()(rank)

        assert [on_new_nodes(cluster, scenario, env=variables)[0][1] for _ in range(2)] == [2, 0]
