"""compile-once in a raw DDP loop.

torchrun --standalone --nproc-per-node 2 examples/raw_ddp.py
python examples/raw_ddp.py
"""

import os

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import compile_once
from toy_model import MODE, ON_GPU, ToyModel, dataset


def set_up() -> torch.device:
    device = torch.device("cpu")
    if ON_GPU:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        has_own_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        dist.init_process_group("nccl" if has_own_gpu else "gloo")
    return device


def loader(seed: int) -> DataLoader:
    data = dataset(seed=seed)
    sampler = DistributedSampler(data) if dist.is_initialized() else None
    return DataLoader(data, batch_size=32, sampler=sampler, num_workers=1)


def train_and_evaluate(job: compile_once.Job, device: torch.device) -> float:
    torch.manual_seed(0)
    model: torch.nn.Module = ToyModel().to(device)
    if dist.is_initialized():
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    with job.barrier("train"):  # Rank 0 compiles, the others receive, and all leave together.
        for x, y in loader(seed=0):
            optimizer.zero_grad()
            cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()

    with job.barrier("eval"), torch.no_grad():
        losses = [cross_entropy(model(x.to(device)), y.to(device)) for x, y in loader(seed=1)]
    return torch.stack(losses).mean().item()


def main() -> None:
    with compile_once.activate() as job:
        loss = train_and_evaluate(job, set_up())
        if os.environ.get("RANK", "0") == "0":
            print(f"{MODE}\neval loss {loss:.6f}\n{job.report()}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
