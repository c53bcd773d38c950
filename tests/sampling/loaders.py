"""Batch samplers and streams, as users write them."""

import random

import torch
from torch.utils import data

import lightning_imbalance as li
from lightning_imbalance.callbacks.coordinator import run_of
from tests.sampling import resuming
from tests.sampling.toys import METHODS, SIZE, Toy, X, Y, examples, fit

LENGTHS = torch.randint(1, 41, (SIZE,), generator=torch.Generator().manual_seed(0)).tolist()
DATASET = data.TensorDataset(X, Y)


class ByTokens:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        batch = []
        for row in self.sampler:
            if sum(LENGTHS[own] for own in [*batch, row]) > 150:
                yield batch
                batch = []
            batch.append(row)
        yield batch


class Buckets:
    def __init__(self, lengths):
        self.lengths = lengths

    def buckets(self):
        return [[row for row, own in enumerate(self.lengths) if (own - 1) // 10 == tens] for tens in range(4)]

    def __iter__(self):
        for rows in self.buckets():
            rows = random.sample(rows, len(rows))
            yield from (rows[start : start + 8] for start in range(0, len(rows), 8))


class BucketsInAdvance(Buckets):
    def __init__(self, lengths):
        super().__init__(lengths)
        self.made = super().buckets()

    def buckets(self):
        return self.made


def by_tokens():
    return data.DataLoader(DATASET, batch_sampler=ByTokens(data.RandomSampler(DATASET)))


class NotesBatches(Toy):
    def on_train_start(self):
        self.batches = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.batches.append(batch[0][:, 0].long().tolist())


def grouped_run(method, make, *extra, **settings):
    torch.manual_seed(0)
    callbacks, module = METHODS[method](), NotesBatches()
    fit([*callbacks, *extra], module, make(), **settings)
    return module.batches, resuming.plain([*(own.state_dict() for own in callbacks), dict(module.state_dict())])


class Stream(data.IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        worker, rank, ranks = data.get_worker_info(), 0, 1
        if torch.distributed.is_initialized():
            rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        rows = (
            range(rank, len(self.y), ranks)[worker.id :: worker.num_workers]
            if worker
            else range(rank, len(self.y), ranks)
        )
        return ((self.x[row], int(self.y[row])) for row in rows)


def streamed_run(workers=0, **settings):
    torch.manual_seed(0)
    train, val = (data.DataLoader(Stream(*examples((40, 15, 5), seed)), 6, num_workers=workers) for seed in (0, 1))
    trainer = fit([li.Rebalance()], module := Toy(), train, val, **{"max_epochs": 2, **settings})
    return run_of(trainer).plan.counts.tolist(), resuming.plain(dict(module.state_dict()))
