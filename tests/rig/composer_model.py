"""A model and a loader for Composer's trainer."""

import torch
from composer.models import ComposerClassifier
from composer.utils import dist

from . import training


class Classifier(ComposerClassifier):
    def __init__(self, net=None):
        super().__init__(net or training.Net(), num_classes=2)
        self.order = []

    def forward(self, batch):
        self.order += batch[2].tolist()
        self.logger.log_metrics({"direct": batch[0].sum().item()})
        return self.module(batch[0])

    def loss(self, outputs, batch):
        return {"a": torch.nn.functional.cross_entropy(outputs, batch[1]), "b": outputs.square().mean()}

    def update_metric(self, batch, outputs, metric):
        metric.update(outputs, batch[1])


def loader(size=48, shuffle=False, **options):
    return training.loader(size, sampler=dist.get_sampler(training.Noisy(size), shuffle=shuffle), **options)
