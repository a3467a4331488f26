"""Three NCCL ranks on one GPU, which they share by posing as three hosts."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist


def run_on_three_hosts(cluster, scenario, backend="nccl", **options):
    variables = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
    # After a timeout NCCL's watchdog would otherwise wait a minute for a dump.
    variables |= {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}
    return cluster.run(scenario, ranks=3, nodes=3, stand_in=backend == "gloo", env=variables, **options)


def init_group(rank, backend, timeout_s, **options):
    os.environ["NCCL_HOSTID"] = f"node{rank.node}"  # NCCL refuses two ranks of one host on one GPU.
    rank.export_variables()
    os.environ["LOCAL_RANK"] = "0"
    device = torch.device("cuda", 0) if backend == "nccl" else torch.device("cpu")
    torch.ones(8, 8, device=device).matrix_power(2)  # Starts CUDA, before any timeout runs.
    rank.meet("init")
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout_s), **options)
    return device
