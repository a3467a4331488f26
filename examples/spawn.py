"""compile-once under `mp.spawn`: python examples/spawn.py"""

import os
import socket

import torch.distributed as dist
import torch.multiprocessing as mp

import compile_once

RANKS = 2


def train(rank: int, port: int) -> None:
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS, "MASTER_PORT": port}
    os.environ.update({name: str(number) for name, number in numbers.items()}, MASTER_ADDR="127.0.0.1")
    with compile_once.activate() as job:  # In each rank, and before the model is built.
        from raw_ddp import set_up, train_and_evaluate

        print(f"eval loss {train_and_evaluate(job, set_up()):.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    mp.spawn(train, args=(free_port,), nprocs=RANKS)
