"""compile-once under Ray Train: python examples/ray_train.py"""

import os
import tempfile

import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, get_device

import compile_once


def train() -> None:
    with compile_once.activate() as job:  # In each worker, and before the model is built.
        from raw_ddp import train_and_evaluate

        print(f"eval loss {train_and_evaluate(job, get_device()):.6f}; {job.report().summary()}")


if __name__ == "__main__":
    ray.init(
        include_dashboard=False, runtime_env={"env_vars": {"PYTHONPATH": os.path.dirname(os.path.abspath(__file__))}}
    )
    with tempfile.TemporaryDirectory() as results:
        workers = ScalingConfig(num_workers=2, use_gpu=torch.cuda.device_count() >= 2)
        TorchTrainer(train, scaling_config=workers, run_config=RunConfig(storage_path=results)).fit()
