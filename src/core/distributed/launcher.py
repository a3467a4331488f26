"""Rank, size and address, from the variables of torchrun, Slurm and Lightning. No other module parses them."""

import os
import re

from ..errors import CompileOnceError
from .store import RankInfo

_SLURM_PORTS = range(20_000, 30_000)
_JOB_IDS = (
    *("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID", "AWS_BATCH_JOB_ID", "TRAINING_JOB_NAME"),
    *("AZUREML_RUN_ID", "CLOUD_ML_JOB_ID", "JOB_ID", "JOB_NAME", "RAY_JOB_ID", "TORCHELASTIC_RUN_ID"),
)


def guess_rank() -> int:
    """For use before there is a process group. Lightning's launcher sets only `LOCAL_RANK` and `NODE_RANK`."""
    # Under srun, torchrun's rank 0 can be on any of Slurm's nodes.
    names = ("RANK", "LOCAL_RANK") if _number("RANK", -1) >= 0 else ("SLURM_PROCID", "LOCAL_RANK", "NODE_RANK")
    return max(_number(name, 0) for name in names)


def local_rank() -> int:
    return _number("LOCAL_RANK", _number("SLURM_LOCALID", 0))


def local_world_size() -> int:
    return max(1, _number("LOCAL_WORLD_SIZE", 1))


def expected_world_size() -> int:
    return max(_number("WORLD_SIZE", 1), _number("SLURM_STEP_NUM_TASKS", 1))


def agent_store() -> RankInfo | None:
    """The store of torchrun's agent, which exists before `init_process_group` and outlives restarts."""
    numbers = [_number(name, -1) for name in ("MASTER_PORT", "RANK", "WORLD_SIZE")]
    host = os.environ.get("MASTER_ADDR")
    is_hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return RankInfo(host, *numbers) if is_hosted and host and min(numbers) >= 0 else None


def restarts_of_agent(rank_info: RankInfo) -> tuple[int, int] | None:
    """The number of this rank's torchrun agent and its count of restarts. `None` if the store is not the agents'."""
    agent, restarts = _number("GROUP_RANK", -1), _number("TORCHELASTIC_RESTART_COUNT", -1)
    return (agent, restarts) if min(agent, restarts) >= 0 and agent_store() == rank_info else None


def rendezvous() -> RankInfo | None:
    """Where the ranks can meet without a process group. `None` unless a launcher started this as one of several."""
    if rank_info := agent_store():
        return rank_info if rank_info.world_size > 1 else None
    names = ("RANK", "WORLD_SIZE") if "RANK" in os.environ else ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    rank, world_size = _number(names[0], 0), _number(names[1], 1)
    if world_size <= 1:
        return None
    host = os.environ.get("MASTER_ADDR") or first_host(os.environ.get("SLURM_STEP_NODELIST", ""))
    job = _number("SLURM_JOB_ID", 0)
    port = _number("MASTER_PORT", job and _SLURM_PORTS[(job + 997 * _number("SLURM_STEP_ID", 0)) % len(_SLURM_PORTS)])
    if not (host and 0 < port < 65_536 and rank < world_size):
        raise CompileOnceError(
            f"{names[0]}={rank} and {names[1]}={world_size} say that this is one of several ranks, but not where they "
            "meet. Set MASTER_ADDR and MASTER_PORT, and a rank below the size, or pass --alone."
        )
    return RankInfo(host, port, rank, world_size)


def is_rank() -> bool:
    """Whether a launcher has started this process as a rank."""
    return max(_number(name, -1) for name in ("RANK", "LOCAL_RANK")) >= 0 or expected_world_size() > 1


def is_first_on_node(rank: int) -> bool:
    return _number("LOCAL_RANK", _number("SLURM_LOCALID", rank)) == 0


def job_id() -> str | None:
    """The scheduler's name for the job. On Kubernetes with no other, that is the pod's."""
    names = _JOB_IDS + ("HOSTNAME",) * ("KUBERNETES_SERVICE_HOST" in os.environ)
    values = (os.environ.get(name, "").strip() for name in names)
    return next((value for value in values if value not in ("", "none")), None)


def first_host(node_list: str) -> str:
    """The first host of a Slurm list such as `gpu[03-07,11],cpu1`. A container seldom has `scontrol` to ask."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else default
