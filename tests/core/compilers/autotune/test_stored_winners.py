"""When a winner is reused, replaced and kept. Timings are made up."""

import shutil

import pytest
import torch
import triton

import compile_once
from rig import inductor, kernels, pointer_kernels
from rig.stack import TORCH, needs_triton_3

NO_WORKERS = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
SMALL, LARGE = 64, 1 << 20


def tuning_on(size, *, how="tensor", **settings):
    """The size is not in the tuner's key. Small blocks win on small work, and large ones on large."""

    def scenario(rank):
        n = size[rank.index] if isinstance(size, list) else size
        rank.gpu.milliseconds = lambda launch: launch.BLOCK if n < 1000 else 1000 / launch.BLOCK
        with compile_once.activate(leader_grace_s=60, **settings):
            rank.init_group()
            tuner = kernels.tuned(kernels.configs((32, 1024)), key=[])
            x = torch.ones(n if how == "tensor" else LARGE)
            tuner[lambda meta: (triton.cdiv(n, meta["BLOCK"]) if how == "grid" else 1,)](
                x, n if how == "integer" else 0, TAG=0
            )
            rank.meet("done")
        return tuner.best_config.kwargs["BLOCK"], bool(rank.gpu.timed)

    return scenario


@pytest.mark.any_stack
@needs_triton_3
@pytest.mark.parametrize("how", ["tensor", "grid", "integer"])
def test_a_winner_of_another_job_is_reused_only_for_work_of_like_size(cluster, how):
    runs = [cluster.run(tuning_on(size, how=how))[0] for size in (SMALL, LARGE, SMALL + 16, LARGE + 4096)]
    assert runs == [(32, True), (1024, True), (32, False), (1024, False)]


@pytest.mark.any_stack
def test_ranks_with_unlike_loads_have_a_winner_each_and_both_are_archived(cluster):
    archive = {"archive": cluster.folder / "archive"}
    assert cluster.run(tuning_on([LARGE, SMALL], **archive), ranks=2, nodes=2).values == [(1024, True), (32, True)]
    shutil.rmtree(cluster.folder / "node0")
    assert [cluster.run(tuning_on(size, **archive))[0] for size in (LARGE, SMALL)] == [(1024, False), (32, False)]
    assert not [pack for pack in archive["archive"].rglob("*.pack") if b"agreed-" in pack.read_bytes()]


@needs_triton_3
@pytest.mark.parametrize("how", ["tensor", "grid", "integer"])
def test_loads_are_judged_by_their_ratio_to_the_one_that_was_timed(cluster, how):
    """8,000 and 8,400 are in different classes of size, and so are 500,000 and 600,000."""
    outcome = cluster.run(tuning_on([8000, 8400, 31_000, 500_000, 600_000], how=how), ranks=5, nodes=2)
    has_timed = [timed for _, timed in outcome]
    assert has_timed[:3] == [True, False, False] and sum(has_timed[3:]) == 1


@needs_triton_3
def test_a_stored_winner_serves_a_peer_only_if_that_is_near_the_load_that_was_timed(cluster):
    cluster.run(tuning_on(2100))
    assert cluster.run(tuning_on([8000, 8300, 31_000]), ranks=3).values == [(1024, False), (1024, False), (1024, True)]


@needs_triton_3
def test_a_seed_an_offset_or_a_list_of_lengths_that_differs_by_rank_is_no_other_load(cluster):
    def scenario(rank):
        with compile_once.activate(leader_grace_s=60):
            rank.init_group()
            tuner = triton.autotune(kernels.configs((32, 64)), [])(pointer_kernels.noise)
            lengths = torch.ones(3 + 500 * rank.index, dtype=torch.int32)
            tuner[(1,)](torch.ones(LARGE), lengths, 4096 * rank.index + 16, (1 << 30) * rank.index + 16)
            rank.meet("done")
        return bool(rank.gpu.timed)

    assert cluster.run(scenario, ranks=2).values == [True, False]


@needs_triton_3
@pytest.mark.parametrize("ranks", [1, 2])
def test_clearing_a_tuners_cache_tunes_again_and_the_new_winner_is_kept(cluster, ranks):
    def scenario(rank, best_blocks):
        winners = []
        with compile_once.activate():
            if ranks > 1:
                rank.init_group()
            tuner = kernels.tuned(kernels.configs((32, 64)))
            for best in best_blocks:
                rank.gpu.milliseconds = lambda launch, best=best: 1 + (best != launch.BLOCK)
                tuner.cache.clear()
                winners.append(kernels.launch_tuned(tuner))
            rank.meet("done")
        return winners, len(rank.gpu.timed)

    outcome = cluster.run(lambda rank: scenario(rank, [32, 64, 32, 64]), ranks=ranks, nodes=ranks)
    assert [winners for winners, _ in outcome] == [[32, 64, 32, 64]] * ranks
    assert sum(timed for _, timed in outcome) == 4 * 2
    assert cluster.run(lambda rank: scenario(rank, [32]), ranks=ranks, nodes=ranks).values == [([64], 0)] * ranks


def test_a_stored_winner_that_no_longer_fits_is_replaced_by_an_agreed_one(cluster):
    def job(shared_memory):
        def scenario(rank):
            rank.gpu.shared_memory = shared_memory
            times = {64: 0.1, 32: 1.0 + rank.index, 16: 2.0 - rank.index}
            # Triton 2.3's launches are not recorded, and it times the candidates in order.
            rank.gpu.milliseconds = lambda launch: times[
                launch.BLOCK if launch else (16, 32, 64)[len(rank.gpu.timed) - 1]
            ]
            with compile_once.activate(leader_grace_s=60):
                rank.init_group()
                tuner = triton.autotune(kernels.configs((16, 32, 64)), [])(kernels.square)
                tuner[(1,)](torch.ones(64, 64), TAG=0)
                rank.meet("done")
            return tuner.best_config.kwargs["BLOCK"], bool(rank.gpu.timed)

        return cluster.run(scenario, ranks=2, nodes=2).values

    assert job(200 << 10) == [(64, True), (64, False)]
    assert job(9 << 10) == [(32, True), (32, False)]
    assert job(9 << 10) == [(32, False), (32, False)]
    assert job(200 << 10) == [(64, False), (64, False)]


@needs_triton_3
@pytest.mark.parametrize(
    ("ranks", "message", "is_kept"),
    [
        (1, "out of memory", False),
        (2, "out of memory", False),
        (2, "unknown error", False),
        (2, "invalid argument", True),
    ],
)
def test_a_winner_is_not_kept_if_a_candidate_failed_for_a_passing_reason(cluster, ranks, message, is_kept):
    def failing(rank):
        def effect(*_):
            if rank.gpu.launches[-1].BLOCK == 1024:
                raise RuntimeError(f"Triton Error [CUDA]: {message}")

        rank.gpu.effect = effect
        return tuning_on(LARGE, archive=rank.folder / "archive")(rank)

    assert [winner for winner, _ in cluster.run(failing, ranks=ranks, nodes=ranks)] == [32] * ranks
    healthy = cluster.run(tuning_on(LARGE, archive=cluster.folder / "archive"), ranks=ranks, nodes=ranks)
    assert [winner for winner, _ in healthy] == [32 if is_kept else 1024] * ranks


needs_inductor = pytest.mark.skipif(TORCH < (2, 7), reason="this Inductor makes no Triton kernels without a GPU")


@pytest.mark.inductor_imported
@needs_inductor
@pytest.mark.parametrize("on_every_rank", [False, True])
def test_a_users_kernel_in_a_graph_has_a_winner_for_each_constant(cluster, on_every_rank):
    def scenario(rank):
        inductor.install(rank)
        inductor.allow_users_kernels()
        tuner, ran = kernels.tuned(kernels.configs((32, 1024)), key=["n", "TAG"]), []

        def scaled(x, tag):
            tuner[(1,)](x, x.numel(), TAG=tag)

        with compile_once.activate(tune_on_every_rank="scale" if on_every_rank else None):
            rank.init_group()
            for tag, best in [(16, 32), (256, 1024)]:
                rank.gpu.milliseconds = lambda _, best=best: 1.0 + (rank.gpu.timed[-1][1].kwargs["BLOCK"] != best)
                torch.compile(scaled, dynamic=False, fullgraph=True)(torch.ones(4096), tag)
                ran.append(rank.gpu.launches[-1].BLOCK)
            rank.meet("done")
        return ran, len(rank.gpu.timed)

    outcome = cluster.run(scenario, ranks=2, nodes=2, env=NO_WORKERS)
    assert [ran for ran, _ in outcome] == [[32, 1024]] * 2
    assert sum(timed for _, timed in outcome) == (8 if on_every_rank else 4)  # Two configs for each of two constants.
    outcome.assert_compiled_once()


@needs_inductor
@pytest.mark.any_stack
def test_inductor_does_not_keep_a_winner_that_was_found_while_memory_was_short(cluster):
    def job(is_short):
        def scenario(rank):
            def effect(*_):
                if is_short and len(rank.gpu.timed) == 1:
                    raise RuntimeError("Triton Error [CUDA]: out of memory")

            inductor.install(rank)
            rank.gpu.effect, rank.gpu.milliseconds = effect, lambda _: kernels.launch(0) or 1.0  # A timing launches.
            with compile_once.activate():
                torch.compile(torch.exp)(torch.ones(8, 2048))
            return bool(rank.gpu.timed)

        return cluster.run(scenario, env=NO_WORKERS)[0]

    assert [job(True), job(False), job(False)] == [True, True, False]
