"""The time that SABI adds to an epoch, its update included."""

import copy

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import workloads
from benchmarks.timing import compare
from lightning_imbalance import SABI


class TinyMLP(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def added_by(callback, what, module, loader, turns, **settings):
    ours = workloads.epoch_timer(copy.deepcopy(module), loader, callback, **settings)
    theirs = workloads.epoch_timer(module, loader, **settings)
    return compare(what, "plain shuffling", ours, theirs, turns, show="added")


def added_by_sabi(name, *args, **settings):
    return added_by(SABI(warmup_epochs=1, window=10), f"An epoch with SABI, {name}", *args, **settings)


def tiny_loader():
    return DataLoader(
        TensorDataset(torch.randn(20_000, 32), workloads.long_tailed_labels(20_000, 10)), 64, shuffle=True
    )


def run(options):
    yield added_by_sabi("a tiny MLP", TinyMLP(), tiny_loader(), 21, precision="32-true")
    model, data = workloads.task("googlenews-t", options.googlenews)
    yield added_by_sabi("MiniLM", model, workloads.sample_loader(data, 12), 11)
    yield added_by_sabi("ResNet-18", *workloads.image_task(3), 11)
