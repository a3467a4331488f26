"""compile-once as a Composer algorithm.

composer -n 2 examples/composer_trainer.py
python examples/composer_trainer.py
"""

import torch
from composer import Trainer
from composer.models import ComposerClassifier
from composer.utils import dist, reproducibility
from torch.utils.data import DataLoader

from compile_once.callbacks.composer import CompileOnce
from toy_model import MODE, ToyModel, dataset


def loader(seed: int) -> DataLoader:
    data = dataset(seed=seed)
    return DataLoader(data, batch_size=32, sampler=dist.get_sampler(data), num_workers=1)


def main() -> None:
    algorithms = [CompileOnce()]  # Before the model, so that kernels in its constructor are covered too.
    reproducibility.seed_all(0)
    model = ComposerClassifier(ToyModel(), num_classes=2)
    trainer = Trainer(
        model=model,
        algorithms=algorithms,
        train_dataloader=loader(seed=0),
        eval_dataloader=loader(seed=1),
        optimizers=torch.optim.SGD(model.parameters(), lr=0.1),
        max_duration="1ep",
        precision="fp32",
        progress_bar=False,
    )
    trainer.fit()
    loss = trainer.state.eval_metrics["eval"]["CrossEntropy"].compute()
    if dist.get_global_rank() == 0:
        print(f"{MODE}\neval loss {loss:.6f}")
    trainer.close()


if __name__ == "__main__":
    main()
