"""`job.warm_up` in a raw loop."""

import copy
import random
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import compile_once
from rig import kernels, training
from rig.ranks import wait_until
from rig.stack import TORCH, needs_triton_3

any_stack = pytest.mark.any_stack


class Restless(nn.Module):
    """Changes every kind of state that it has in each forward pass."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(4, 8, max_norm=0.1)
        self.norm = nn.BatchNorm1d(8)
        self.codebook = nn.Parameter(torch.ones(8), requires_grad=False)
        self.moved = nn.Parameter(torch.ones(8))
        self.register_buffer("grows", torch.zeros(0))
        self.register_buffer("rebound", torch.zeros(1))
        self.calls, self.history, self.total = 0, {"sizes": []}, torch.zeros(1)
        self.streams = [torch.Generator().manual_seed(1), np.random.default_rng(1), random.Random(1)]

    def forward(self, ids):
        self.codebook.data.mul_(0.9)
        self.moved.data = self.moved.data + 1
        self.grows.resize_(len(self.grows) + 1).fill_(1)
        self.rebound = self.rebound + 1
        self.total += 1
        self.calls += 1
        self.history["sizes"].append(len(ids))
        self.last = ids
        noise = torch.rand(1, generator=self.streams[0]) + self.streams[1].random() + self.streams[2].random()
        noise = noise + torch.rand(1) + np.random.rand() + random.random()
        return (self.norm(self.embedding(ids)) * self.codebook * self.moved * noise).square().sum()

    def state(self):
        tensors = [*self.state_dict().values(), self.total, *(p.grad for p in self.parameters() if p.grad is not None)]
        streams = self.streams[1].bit_generator.state, self.streams[2].getstate(), training.random_streams()
        digest = training.digest(*tensors, self.streams[0].get_state())
        return copy.deepcopy((digest, self.calls, self.history, sorted(vars(self)), streams))


def test_every_kind_of_state_comes_out_untouched(cluster):
    def scenario(rank):
        model, ids, scaler = Restless(), torch.arange(4), torch.amp.GradScaler("cpu")
        model.moved.grad = gradient = torch.full((8,), 3.0)
        before, scale = model.state(), scaler.state_dict()

        def step():
            scaler.scale(model(ids)).backward()
            ids.fill_(0)

        with compile_once.activate() as job:
            assert job.warm_up(step, model, ids, scaler)
        assert model.state() == before and model.moved.grad is gradient
        assert ids.tolist() == [0, 1, 2, 3] and scaler.state_dict() == scale
        step()
        assert model.state() != before

    assert not cluster.run(scenario).warnings


def test_the_second_pass_is_undone_like_the_first(cluster):
    class Counting(Restless):
        def get_extra_state(self):
            return self.count.tensor

        def set_extra_state(self, state):
            self.count.tensor = state

    def scenario(rank):
        model = Counting()
        model.count = types.SimpleNamespace(tensor=torch.zeros(1))
        model.grows = torch.zeros(3)
        before = model.state()
        with compile_once.activate() as job:
            rank.init_group()
            assert job.warm_up(lambda: (model.count.tensor.add_(1), model(torch.arange(4)).backward()), model)
            rank.meet("done")
        return model.state() == before

    assert cluster.run(scenario, ranks=2).values == [True, True]


def test_a_synced_extra_pass_changes_the_weights_and_ours_does_not(cluster):
    def scenario(rank):
        def train(warm_up):
            torch.manual_seed(0)
            model = DistributedDataParallel(nn.Sequential(*(nn.Linear(200, 200) for _ in range(4))), bucket_cap_mb=0.1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            x = torch.randn(8, 200, generator=torch.Generator().manual_seed(rank.index))
            step = lambda: model(x).square().mean().backward()
            warm_up(step, model)
            for _ in range(3):
                optimizer.zero_grad()
                step()
                optimizer.step()
            return training.digest(*model.parameters())

        with compile_once.activate() as job:
            rank.init_group()
            return train(lambda *_: None), train(lambda step, _: step()), train(job.warm_up)

    for plain, synced, ours in cluster.run(scenario, ranks=3):
        assert plain == ours != synced


@needs_triton_3
def test_the_first_pass_compiles_all_tuners_at_once_and_its_choices_go_nowhere(cluster):
    def scenario(rank):
        import threading

        rank.gpu.milliseconds = lambda launch: abs(launch.BLOCK - 256) + 1.0
        tuners, passes = [kernels.tuned(), kernels.tuned(key=[])], []
        # No candidate is let finish until the first pass has got through both tuners.
        rank.before_each_compile(lambda: threading.current_thread().daemon and wait_until(lambda: passes))

        def step():
            chosen = [kernels.launch_tuned(tuner, tag=tag) for tag, tuner in enumerate(tuners)]
            passes.append((chosen, len(list(rank.cache.rglob("winner.json")))))
            rank.meet(len(passes))

        with compile_once.activate() as job:
            rank.init_group()
            job.warm_up(step, nn.Identity())
            timed = len(rank.gpu.timed)
            step()
            assert len(rank.gpu.timed) == timed
        return passes

    outcome = cluster.run(scenario, ranks=2, nodes=2)
    outcome.assert_compiled_once(2 * len(kernels.BLOCKS))
    assert outcome.values == [[([32, 32], 0), ([256, 256], 2), ([256, 256], 2)]] * 2


@needs_triton_3
def test_an_error_in_the_step_is_raised_and_leaves_no_provisional_choice(cluster):
    def scenario(rank):
        model, tuner = Restless(), kernels.tuned()
        before = model.state()

        def step():
            model(torch.arange(4)).backward()
            kernels.launch_tuned(tuner)
            raise KeyError("theirs")

        with compile_once.activate() as job, pytest.raises(KeyError, match="theirs"):
            job.warm_up(step, model)
        return model.state() == before, tuner.cache

    assert cluster.run(scenario)[0] == (True, {})


def test_pipeline_stages_warm_up_side_by_side(cluster):
    def scenario(rank):
        rank.before_each_compile(lambda: rank.meet("all stages are compiling"))
        stage = nn.Linear(2, 2)
        with compile_once.activate(leader_grace_s=0.1) as job:
            rank.init_group()
            job.warm_up(lambda: (kernels.launch(rank.index), stage(torch.ones(2)).sum().backward()), stage)
            dist.barrier()

    assert cluster.run(scenario, ranks=3, nodes=3).compilers == {0: 1, 1: 1, 2: 1}


def test_what_cannot_be_undone_is_skipped_or_refused(cluster):
    def scenario(rank):
        hooked, plain = nn.Linear(2, 2), nn.Linear(2, 2)
        hooked.weight.register_post_accumulate_grad_hook(lambda weight: None)
        optimizer, before = torch.optim.SGD(plain.parameters(), lr=1), training.digest(plain.weight)
        with compile_once.activate() as job:
            assert not job.warm_up(pytest.fail, nn.LazyLinear(2))
            assert not job.warm_up(pytest.fail, hooked)
            with pytest.raises(compile_once.CompileOnceError, match=r"called SGD.step\(\)"):
                job.warm_up(lambda: (plain(torch.ones(2)).sum().backward(), optimizer.step()), plain)
            with pytest.raises(compile_once.CompileOnceError, match="expects a function with no arguments"):
                job.warm_up(plain)
        optimizer.step()
        assert training.digest(plain.weight) == before

    lazy, hooked = cluster.run(scenario).warnings
    assert "weight is lazy" in lazy and "weight has a hook" in hooked


class Fragile(nn.Linear):
    """Its state can be saved, and put back, only so many times."""

    def __init__(self, saves=100, restores=100):
        super().__init__(2, 2)
        self.left = {"saves": iter(range(saves)), "restores": iter(range(restores))}

    def get_extra_state(self):
        self._use("saves")

    def set_extra_state(self, state):
        self._use("restores")

    def _use(self, what):
        if next(self.left[what], None) is None:
            raise MemoryError(f"no more {what}")


def summed(value):
    dist.all_reduce(total := torch.tensor(value))
    return total.item()


@any_stack
@pytest.mark.parametrize(
    ("fault", "rehearsed"),
    [({"saves": 0}, [False, False]), ({"saves": 1}, [True, True]), ({"restores": 0}, [True, False])],
    ids=["no save", "one save", "no restore"],
)
def test_a_rank_that_cannot_keep_its_state_stays_in_step_with_the_others(cluster, fault, rehearsed):
    def scenario(rank):
        with compile_once.activate(strict=False) as job:
            rank.init_group()
            return job.warm_up(lambda: summed(1.0), Fragile(**fault if rank.index else {})), summed(10.0)

    outcome = cluster.run(scenario, ranks=2, timeout_s=60)
    assert outcome.values == [(each, 20) for each in rehearsed]
    assert ("on rank 1, the state cannot be saved (MemoryError" in outcome.log) == (not rehearsed[0])


@pytest.mark.skipif(TORCH < (2, 7), reason="FSDP needs a GPU in this torch")
def test_fsdp_trains_as_on_stock_if_one_rank_cannot_save_its_state(cluster):
    def scenario(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        def train(warm_up):
            torch.manual_seed(0)
            model = fully_shard(Fragile(saves=100 * (1 - rank.index)), mesh=init_device_mesh("cpu", (2,)))
            rehearsed = warm_up(lambda: model(torch.ones(2)).sum().backward(), model)
            model(torch.randn(2) + rank.index).sum().backward()
            return rehearsed, model.weight.grad.full_tensor().tolist()

        with compile_once.activate(strict=False) as job:
            rank.init_group()
            return train(lambda *_: False), train(job.warm_up)

    for stock, ours in cluster.run(scenario, ranks=2, timeout_s=60):
        assert ours == stock


@any_stack
@pytest.mark.parametrize("has_collectives", [False, True])
def test_a_late_rank_is_left_out_only_if_the_model_has_no_collectives(cluster, has_collectives):
    def scenario(rank):
        model = nn.Sequential(Fragile(saves=100 * (1 - rank.index)), *[nn.SyncBatchNorm(2)] * has_collectives)
        with compile_once.activate(strict=False, wait_timeout_s=1) as job:
            rank.init_group()
            if rank.index == 1:
                rank.wait_for("decided")
            rehearsed = job.warm_up(lambda: has_collectives and summed(1.0), model)
            rank.signal("decided")
            return rehearsed, summed(10.0)

    outcome = cluster.run(scenario, ranks=2, timeout_s=60)
    assert outcome.values == [(not has_collectives, 20), (False, 20)]
    assert ("rank 1 did not come in time" in outcome.log) == has_collectives


@any_stack
def test_a_late_rank_that_cannot_save_its_state_raises_if_the_others_need_it(cluster):
    def scenario(rank):
        with compile_once.activate(strict=False, wait_timeout_s=1, barrier_timeout_s=1) as job:
            rank.init_group()
            if rank.index == 1:
                rank.wait_for("begun")
            with pytest.raises(RuntimeError) as caught:
                job.warm_up(lambda: (rank.signal("begun"), summed(1.0)), Fragile(saves=100 * (1 - rank.index)))
        return str(caught.value)

    assert "Rank 1 cannot rehearse, as the state" in cluster.run(scenario, ranks=2, may_die=[0], timeout_s=60)[1]


@any_stack
def test_ranks_that_are_listed_warm_up_without_the_rest(cluster):
    def scenario(rank):
        with compile_once.activate(wait_timeout_s=3600) as job:
            rank.init_group()
            with pytest.raises(compile_once.CompileOnceError, match=r"ranks=\[7\] cannot be used"):
                job.warm_up(pytest.fail, nn.Identity(), ranks=[7])
            rehearsed = rank.index > 0 and job.warm_up(lambda: None, nn.SyncBatchNorm(2), ranks=[1, 2])
            rank.meet("done")
        return rehearsed

    assert cluster.run(scenario, ranks=3, timeout_s=60).values == [False, True, True]


def test_a_written_parameter_that_the_host_cannot_copy_is_named(cluster):
    def scenario(rank):
        from compile_once.core.utils import resources

        resources.free_memory = lambda: 0
        embedding = nn.Embedding(4, 8, max_norm=0.1)
        with compile_once.activate() as job:
            job.warm_up(lambda: embedding(torch.arange(4)), embedding)

    assert "changed the parameter weight" in cluster.run(scenario).log
