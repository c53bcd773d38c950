"""Scoring a pool with DDSUD, against the encoder alone on batches that are already on the device."""

import lightning.pytorch as pl
import torch

from benchmarks import workloads
from benchmarks.timing import compare, timed
from lightning_imbalance import DDSUD
from lightning_imbalance.active.pool import Pool
from lightning_imbalance.active.query import Query
from lightning_imbalance.callbacks.coordinator import run_of
from lightning_imbalance.core.modes import evaluating
from lightning_imbalance.integration.fit_loop import to_device


class Measure(pl.Callback):
    def __init__(self, loop):
        self.loop = loop

    def on_train_start(self, trainer, model):
        run = run_of(trainer)
        loader, pool = run.loading.planned, Pool(run.plan.available, self.loop.budget, self.loop.picks)
        rows = pool.unlabelled()[pool.tokens[pool.unlabelled()].argsort(descending=True)].split(2 * loader.batch_size)
        batches = [
            to_device(trainer, loader.collate_fn([loader.dataset[row] for row in part.tolist()])) for part in rows
        ]

        def bare():
            with evaluating(model), trainer.precision_plugin.val_step_context():
                for batch in batches:
                    model.encoder(batch)

        query = Query(trainer, run.plan, run.score, number=1)
        ours = timed(lambda: query.rank(pool, self.loop.strategy))
        what = "Scoring a pool with DDSUD, 5% labelled"
        self.row = compare(what, "the encoder's forward pass over the pool", ours, timed(bare), 5, "time")


def run(options):
    torch.manual_seed(0)
    model, data = workloads.task("ctas", options.ctas)
    measure = Measure(loop := DDSUD())
    workloads.quiet_trainer(loop, measure, max_epochs=1, max_steps=1).fit(model, workloads.sample_loader(data, 20))
    yield measure.row
