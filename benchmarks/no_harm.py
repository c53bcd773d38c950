"""Rebalance against plain training on tables, where a small model leaves it the most room to do harm."""

from itertools import pairwise
from statistics import mean, stdev

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_digits, make_classification
from sklearn.metrics import balanced_accuracy_score, f1_score
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import workloads
from lightning_imbalance import Rebalance

SEEDS = (40, 41, 42)
SCORES = {"macro_f1": lambda *pair: f1_score(*pair, average="macro"), "balanced_accuracy": balanced_accuracy_score}


class Table(pl.LightningModule):
    def __init__(self, *widths):
        super().__init__()
        layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
        self.net = nn.Sequential(*layers[:-1])

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def generated(shares, size):
    options = {"n_informative": 8, "n_classes": len(shares), "weights": shares, "flip_y": 0, "class_sep": 1.5}
    return make_classification(size, 20, random_state=0, **options)


def long_tailed_digits():
    x, y = load_digits(return_X_y=True)
    kept = torch.cat([(torch.tensor(y) == digit).nonzero()[: int(170 * 0.77**digit), 0] for digit in range(10)]).numpy()
    return x[kept], y[kept]


# Each table, the model's hidden widths, the batch size and the epochs.
TASKS = {
    "A linear model, 4 generated classes, 1:40": (lambda: generated([0.8, 0.12, 0.06, 0.02], 12_000), (), 64, 10),
    "A linear model, digits, 1:10": (long_tailed_digits, (), 16, 30),
    "An MLP, 2 generated classes, 1:500": (lambda: generated([0.998, 0.002], 150_000), (64, 64), 256, 8),
}


def splits(x, y):
    """Half for training, a fifth for validation, and the rest for testing."""
    x, y = torch.tensor(StandardScaler().fit_transform(x)).float(), torch.tensor(y)
    train, rest = train_test_split(torch.arange(len(y)), train_size=0.5, stratify=y, random_state=0)
    val, test = train_test_split(rest, train_size=0.4, stratify=y[rest], random_state=0)
    return [TensorDataset(x[rows], y[rows]) for rows in (train, val, test)]


def decisions(data, hidden, batch_size, epochs, seed, *callbacks):
    train, val, test = data
    torch.manual_seed(seed)
    model = Table(train.tensors[0].shape[1], *hidden, int(train.tensors[1].max()) + 1)
    trainer = workloads.quiet_trainer(*callbacks, max_epochs=epochs, precision="32-true", limit_val_batches=1.0)
    trainer.fit(model, DataLoader(train, batch_size, shuffle=True), DataLoader(val, 1024))
    return test.tensors[1], model.net(test.tensors[0]).argmax(1)


def run(options):
    for name, (make, *settings) in TASKS.items():
        data = splits(*make())
        plain = [decisions(data, *settings, seed) for seed in SEEDS]
        for objective, score in SCORES.items():
            ours = [decisions(data, *settings, seed, Rebalance(objective)) for seed in SEEDS]
            sides = ([score(*pair) for pair in side] for side in (ours, plain))
            cells = " | ".join(f"{mean(own):.3f} ± {stdev(own):.3f}" for own in sides)
            yield f"| {name} | plain training | test {objective} | {cells} |"
