"""A training script with no word of compile-once in it.

COMPILE_ONCE_AUTO=1 torchrun --standalone --nproc-per-node 2 examples/plain_ddp.py
"""

import os

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from toy_model import ON_GPU, ToyModel, dataset


def train() -> None:
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if ON_GPU else torch.device("cpu")
    if ON_GPU:
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    model: torch.nn.Module = ToyModel().to(device)
    if dist.is_initialized():
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in DataLoader(dataset(), batch_size=32, num_workers=1):
        optimizer.zero_grad()
        loss = cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
    print(f"last loss {loss.item():.6f}\n", end="")


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if ON_GPU else "gloo")
    train()
    if dist.is_initialized():
        dist.destroy_process_group()
