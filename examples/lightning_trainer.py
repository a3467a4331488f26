"""compile-once as a Lightning callback.

python examples/lightning_trainer.py fit --config examples/lightning_cli.yaml
python examples/lightning_trainer.py
"""

import sys

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.cli import LightningCLI
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from compile_once.callbacks.lightning import CompileOnce
from toy_model import MODE, ON_GPU, ToyModel, dataset


class Classifier(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = ToyModel()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("eval_loss", cross_entropy(self.model(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(dataset(seed=0), batch_size=32, num_workers=1)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(dataset(seed=1), batch_size=32, num_workers=1)


def main() -> None:
    seed_everything(0)
    trainer = Trainer(
        strategy="ddp",
        devices="auto" if ON_GPU else 2,
        callbacks=[CompileOnce()],
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Classifier())
    trainer.print(f"{MODE}\neval loss {trainer.callback_metrics['eval_loss']:.6f}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        LightningCLI(Classifier)
    else:
        main()
