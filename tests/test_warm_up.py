"""`job.warm_up` in a raw loop."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import compile_once
from rig import kernels, training
from rig.ranks import wait_until
from rig.stack import needs_triton_3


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
def test_scouting_compiles_all_tuners_at_once_and_its_choices_go_nowhere(cluster):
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


def test_a_written_parameter_that_the_host_cannot_copy_is_named(cluster):
    def scenario(rank):
        from compile_once.core import resources

        resources.free_memory = lambda: 0
        embedding = nn.Embedding(4, 8, max_norm=0.1)
        with compile_once.activate() as job:
            job.warm_up(lambda: embedding(torch.arange(4)), embedding)

    assert "changed the parameter weight" in cluster.run(scenario).log
