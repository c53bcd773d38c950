"""A run with every kind of randomness, to break off and take up again."""

import random
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint

from tests.sampling.toys import METHODS, Items, Toy, fit, loader, rows_drawn


def augmented(x, y):
    noise = torch.randn(4) + np.random.randn() + random.random()
    return torch.cat([x[:1], x[1:] + 0.1 * noise]), y


class Scheduled(Toy):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


class SavesEverywhere(Callback):
    """Saves at every kind of moment at which ModelCheckpoint can."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            trainer.save_checkpoint(self.folder / f"step-{trainer.current_epoch}-{batch_idx}.ckpt")

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            batch_idx = trainer.fit_loop.epoch_loop.batch_idx
            trainer.save_checkpoint(self.folder / f"validation-{trainer.current_epoch}-{batch_idx}.ckpt")


def savers(folder):
    return [
        SavesEverywhere(folder),
        ModelCheckpoint(folder, "end-{epoch}", save_top_k=-1, auto_insert_metric_name=False),
    ]


def run(method, *extra, seed=0, workers=0, options=None, averages=False, **settings):
    """Give the rows drawn, and everything that the run ended with."""
    torch.manual_seed(seed)
    adaptive = {"warmup_epochs": None} if method in ("sabi", "sab", "parts") else {}
    callbacks = METHODS[method](**adaptive, **(options or {}))
    module = Scheduled()
    train = loader(Items(augmented), shuffle=True, num_workers=workers, persistent_workers=workers > 1)
    fit(
        [*[EMAWeightAveraging(decay=0.8)] * averages, *callbacks, *extra],
        module,
        train,
        **{"max_epochs": 6, **settings},
    )
    states = [callback.state_dict() for callback in callbacks]
    return rows_drawn(module.seen), {"weights": module.state_dict(), "callbacks": states}


def assert_same_ending(resumed, unbroken):
    (rows, ending), (all_rows, expected) = resumed, unbroken
    flat, all_flat = ([(epoch, row) for epoch in drawn for row in drawn[epoch]] for drawn in (rows, all_rows))
    assert flat and flat == all_flat[-len(flat) :]
    assert plain(ending) == plain(expected)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return (
        value.tolist()
        if isinstance(value, torch.Tensor)
        else list(map(plain, value))
        if isinstance(value, list)
        else value
    )
