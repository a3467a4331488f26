"""A training program that never names the library: unedited.py HOW, where HOW says what starts the ranks."""

import os
import sys

import torch
import torch.distributed as dist

import compile_log
import plain_ddp


def train(rank):
    compile_log.install(rank)
    plain_ddp.train()


def in_group(rank, world_size, address=None):
    dist.init_process_group("gloo", address, rank=rank, world_size=world_size)
    train(rank)
    dist.destroy_process_group()


def under_lightning():
    from lightning.pytorch import LightningModule, Trainer

    from toy_model import ToyModel, dataset

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = ToyModel()

        def training_step(self, batch):
            self.loss = torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])
            return self.loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    compile_log.install(int(os.environ.get("LOCAL_RANK", 0)))
    torch.manual_seed(0)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_steps": 2}
    loader = torch.utils.data.DataLoader(dataset(), batch_size=32)
    Trainer(accelerator="cpu", devices=2, strategy="ddp", **options).fit(module := Module(), loader)
    print(f"last loss {module.loss.item():.6f}\n", end="")


def under_ray():
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    ray.init(include_dashboard=False, num_cpus=4)
    work = lambda: train(dist.get_rank())
    config = RunConfig(storage_path=os.getcwd())
    TorchTrainer(work, scaling_config=ScalingConfig(num_workers=2), run_config=config).fit()


if __name__ == "__main__":
    match sys.argv[1]:
        case "alone":
            train(0)
        case "variables":
            in_group(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        case "srun":
            in_group(int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"]))
        case "spawn" | "fork":
            arguments = 2, f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}"
            torch.multiprocessing.start_processes(in_group, arguments, nprocs=2, start_method=sys.argv[1])
        case "lightning":
            under_lightning()
        case "ray":
            under_ray()
