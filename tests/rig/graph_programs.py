"""Ways to train under `torch.compile`, for three ranks. Each gives the rank's gradients, and has graphs of its own."""

from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WIDTH = 12


def device():
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else torch.device("cpu")


class Block(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False), scale
        self.to(device())

    def forward(self, x):
        return self.down(self.up(x).sin() * self.scale)


def batch(rows=4, seed=None):
    generator = torch.Generator().manual_seed(dist.get_rank() if seed is None else seed)
    return torch.randn(rows, WIDTH, generator=generator).to(device())


def gradients(model):
    return [getattr(each.grad, "_local_tensor", each.grad).cpu().clone() for each in model.parameters()]


def train(model, *batches, **options):
    compiled = torch.compile(model, **options)
    for each in batches or [batch()]:
        compiled(each).square().sum().backward()
    return gradients(model)


def ddp():
    return train(DistributedDataParallel(Block(1.0)))


def ddp_with_buckets():
    return train_in_buckets(Block(2.0), Block(3.0))


def train_in_buckets(first, second):
    """Each module has the weights of one `Block`, which fill a bucket."""

    class TwoBlocks(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x))

    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", size := 2 * WIDTH * WIDTH * 4):
        return train(DistributedDataParallel(TwoBlocks(first, second), bucket_cap_mb=size / 2**20))


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Sequential(torch.compile(Block(4.0))), mesh=_mesh())
    model(batch()).square().sum().backward()
    return gradients(model)


def tensor_parallel():
    from torch.distributed.tensor import parallel

    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    return train(parallel.parallelize_module(Block(5.0), _mesh(), plan), batch(seed=0))


def pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank, model = dist.get_rank(), Block(6.0)
    example = batch(2).requires_grad_(rank > 0), batch(2).requires_grad_()
    stage = PipelineStage(torch.compile(model), rank, 3, device(), *example)
    schedule = ScheduleGPipe(stage, 2, loss_fn=lambda output, _: output.square().sum())
    schedule.step(*[batch()] * (rank == 0), target=batch() if rank == 2 else None)
    return gradients(model)


def graph_break():
    class Broken(Block):
        def forward(self, x):
            x = self.up(x).sin() * self.scale
            torch._dynamo.graph_break()
            return self.down(x)

    return train(Broken(7.0))


def dynamic_shapes():
    torch._dynamo.mark_dynamic(x := batch(5 + dist.get_rank()), 0)
    return train(Block(8.0), x)


def recompile_on_one_rank():
    return train(Block(9.0), batch(), *[batch(7)] * (dist.get_rank() == 1), dynamic=False)


def retain_graph():
    """The last rank retains it, and must not run the others' backward graph, which overwrites what was saved."""
    model, retains = Block(10.0), dist.get_rank() == 2
    loss = torch.compile(lambda x: model(x).sin().sum())(batch())
    if retains:
        dist.barrier()
        loss.backward(retain_graph=True)
    loss.backward(retain_graph=retains)
    if not retains:
        dist.barrier()
    return gradients(model)


def cuda_graphs():
    model = Block(11.0)
    compiled = torch.compile(model, mode="reduce-overhead")
    for _ in range(3):  # A warm-up, the recording and a replay.
        model.zero_grad()
        compiled(batch()).square().sum().backward()
    return gradients(model)


def eval_after_training():
    found = train(model := Block(12.0))
    with torch.no_grad():
        return [*found, torch.compile(model.eval())(batch()).cpu()]


def _mesh():
    return dist.device_mesh.init_device_mesh(device().type, (dist.get_world_size(),))


ALL = [
    *(ddp, ddp_with_buckets, fsdp2, tensor_parallel, pipeline, graph_break, dynamic_shapes, recompile_on_one_rank),
    *(retain_graph, cuda_graphs, eval_after_training),
]
