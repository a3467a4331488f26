"""One rank of a node on which rank N has `cuda:N`. Its argument names a program, and it saves its last loss."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import triton
from torch import nn

import compile_once
from rig import kernels

RANK = int(os.environ["LOCAL_RANK"])


class Tuned(nn.Module):
    """Doubles its input in place, with an autotuned kernel."""

    def __init__(self):
        super().__init__()
        self.tuner = kernels.tuned(restore_value=["x"])

    def forward(self, x):
        x = x.clone()
        self.tuner[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, x.numel(), TAG=0)
        return x


def main(program):
    os.environ["NCCL_HOSTID"] = f"node{RANK}"  # NCCL refuses two ranks of one host on one GPU.
    job = compile_once.activate()
    if program == "tuned":  # Triton launches on the current device. `torch.compile` needs no such call.
        torch.cuda.set_device(RANK)
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    layers = [nn.Linear(250, 510), nn.LayerNorm(510), nn.GELU(), nn.Linear(510, 1)]  # Sizes that Inductor may pad.
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*[Tuned()] * (program == "tuned"), *layers).to(RANK))
    run = model if program == "tuned" else torch.compile(model, mode=program)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(4096, 250).to(RANK)
    if program == "tuned":
        job.warm_up(lambda: run(batch).sum().backward(), model)
    for _ in range(4):
        optimizer.zero_grad()
        loss = run(batch).square().mean()
        loss.backward()
        optimizer.step()
    Path(f"loss{RANK}").write_text(str(loss.item()))
    job.close()
    dist.destroy_process_group()


main(sys.argv[1])
