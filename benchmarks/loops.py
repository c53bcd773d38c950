"""The balanced accuracy of each route to rebalancing, on the same generated data, and the plain sampler's speed."""

from statistics import mean, stdev

import lightning.pytorch as pl
import torch
from torch.nn import functional as F
from torch.utils import data

import lightning_imbalance as li
from benchmarks import workloads
from benchmarks.timing import compare, timed

COUNTS, EPOCHS = torch.tensor([3000, 600, 120, 40]), 4


def examples(counts):
    y = torch.repeat_interleave(counts)[torch.randperm(int(counts.sum()))]
    return data.TensorDataset(torch.randn(len(y), 8) + 2 * F.one_hot(y, 8), y)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))

    def training_step(self, batch, batch_idx):
        x, y = batch[0] if isinstance(batch[0], list) else batch
        return F.cross_entropy(self.net(x), y)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[row] for row in torch.randperm(len(self.rows)).tolist())


class SortedInChunks(data.BatchSampler):
    """Groups by an input that says nothing about the class, as length buckets do."""

    def __iter__(self):
        for chunk in torch.tensor(list(self.sampler)).split(10 * self.batch_size):
            yield from (own.tolist() for own in chunk[self.keys[chunk].argsort()].split(self.batch_size))


def grouped(train):
    (sampler := SortedInChunks(data.RandomSampler(train), 32, False)).keys = train.tensors[0][:, -1]
    return data.DataLoader(train, batch_sampler=sampler)


def in_trainer(make, **options):
    def fit(model, train, val):
        trainer = workloads.quiet_trainer(
            li.Rebalance("balanced_accuracy", **options), max_epochs=EPOCHS, limit_val_batches=1.0
        )
        trainer.fit(model, make(train), val)

    return fit


def plain_loop(model, train, val):
    loader, optimizer = data.DataLoader(train, 32, sampler=li.RebalancedSampler(train)), model.configure_optimizers()
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            model.training_step(batch, 0).backward()
            optimizer.step()
    li.nn.WithDecisionRule(model.net, 4).fit(val, COUNTS, objective="balanced_accuracy", power=0.5).fold()


ROUTES = {
    "An ordinary loader": in_trainer(lambda train: data.DataLoader(train, 32, shuffle=True)),
    "A batch sampler": in_trainer(grouped),
    "A stream": in_trainer(lambda train: data.DataLoader(Stream(train), 32)),
    "One of two loaders": in_trainer(lambda train: [data.DataLoader(train, 32)] * 2, loader=0),
    "A plain loop": plain_loop,
}


def balanced_accuracy(fit, seed):
    torch.manual_seed(seed)
    train, val, (x, y) = examples(COUNTS), examples(COUNTS // 2), examples(torch.full((4,), 2000)).tensors
    fit(model := Model(), train, data.DataLoader(val, 2000))
    return float((model.cpu().net(x).argmax(1) == y).float().mean())


def run(options):
    for name, fit in ROUTES.items():
        scores = [balanced_accuracy(fit, seed) for seed in (40, 41, 42)]
        yield f"| {name} | | balanced accuracy {mean(scores):.3f} ± {stdev(scores):.3f} | | |"
    ours = li.RebalancedSampler(workloads.long_tailed_labels(1_000_000, 1000))
    theirs = data.WeightedRandomSampler(ours.weights, len(ours))
    draws = (timed(lambda own=own: list(own)) for own in (ours, theirs))
    yield compare("`RebalancedSampler`, an epoch of 1M examples", "`WeightedRandomSampler`", *draws)
