"""The warm-up, the second pass, and what is logged."""

import math
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.nn import functional as F
from torch.utils.data import default_collate

import lightning_imbalance as li
from tests import reference
from tests.sampling.test_modules import CallsInnerModel
from tests.sampling.toys import METHODS, Toy, X, Y, assert_followed, fit, loader


class Scripted(Toy):
    """Logs the given validation loss at each epoch's end, and nonsense at any other time."""

    def __init__(self, losses, name="val_loss"):
        super().__init__()
        self.losses, self.name = losses, name

    def validation_step(self, batch, batch_idx):
        at_end = self.global_step and self.global_step % 8 == 0
        self.log(self.name, self.losses[self.current_epoch] if at_end else 100.0 * self.global_step)


@pytest.mark.parametrize(
    ("losses", "options", "settings", "length"),
    [
        ([5, 3, 2, 1, 1, 1], {}, {}, 3),
        ([5, 4.9, 4, 2, 2.5, 1], {}, {}, 5),
        ([5, 4.9, 4, 2, 2.5, 1], {}, {"val_check_interval": 2}, 5),
        ([5, 4.9, 4, 2, 2.5, 1], {"max_warmup_epochs": 4}, {}, 4),
        ([5, 4.9, 4, 2, 2.5, 1], {"max_warmup_fraction": 0.5}, {}, 3),
        ([5, math.nan, 4, 2, 1.5, 1], {}, {}, 5),
        ([0, 5, 0, 3, 0, 2, 0], {}, {"check_val_every_n_epoch": 2}, 6),
    ],
)
def test_the_warmup_follows_each_epochs_last_validation(losses, options, settings, length):
    fit([sabi := li.SABI(**options)], module := Scripted(list(map(float, losses))), max_epochs=len(losses), **settings)
    assert sabi.warmup.length == len(sabi.history.predictions) == length
    assert_followed("sabi", module.seen, warmup=length, epochs=len(losses))


@pytest.mark.parametrize("name", ["val/loss", "valid_loss", "validation_loss", "Loss/val"])
def test_usual_names_for_the_validation_loss(name):
    fit([sabi := li.SABI()], Scripted([5.0, 3, 2, 1, 1], name))
    assert sabi.warmup.losses == [5, 3, 2]


@pytest.mark.parametrize(("kind", "best_epoch", "epochs"), [(li.SABI, 3, 7), (li.SAB, 1, 5)])
def test_losses_after_the_warmup_do_not_compete_with_those_under_another_prior(kind, best_epoch, epochs):
    best, stopper = ModelCheckpoint("saved", monitor="val_loss"), EarlyStopping("val_loss", patience=3)
    trainer = fit([kind(warmup_epochs=2), best, stopper], Scripted([2.0, 1, 4, 3, 5, 6, 7, 8]), max_epochs=8)
    [saved] = Path("saved").iterdir()
    assert torch.load(saved)["epoch"] == best_epoch and trainer.current_epoch == epochs


def test_a_window_sets_the_slots_kept():
    fit([sabi := li.SABI(window=4, warmup_epochs=2)], max_epochs=6)
    assert sabi.history.predictions.shape == (4, 61) and sabi.history.predictions.dtype == torch.int16


@pytest.mark.parametrize(("make", "epochs"), [(li.SABI, 3), (li.RecencyBias, 5), (li.ActiveBias, 5)])
def test_a_run_too_short_to_leave_warmup_says_so(make, epochs, said):
    with pytest.warns(UserWarning, match="every epoch will be plainly shuffled"):
        fit([make()], max_epochs=epochs)
    assert "ended within the warm-up" in said()


class EvaluatesEverything(Callback):
    def __init__(self):
        self.predictions = []

    def on_train_epoch_end(self, trainer, module):
        assert module.training
        self.predictions.append(module.eval()(X).argmax(1))
        module.train()


@pytest.mark.parametrize("kind", [Toy, CallsInnerModel])
def test_refresh_sees_every_example_without_dropout_or_mixup(kind):
    def mixup(items):
        x, y = default_collate(items)
        return (x + x.flip(0)) / 2, (F.one_hot(y, 3) + F.one_hot(y.flip(0), 3)) / 2

    class Mixes(kind):
        validated = 0

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.logits_of(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.validated += 1

    with pytest.raises(li.ImbalanceError, match='source="refresh"'):
        fit([li.SABI()], Mixes(), loader(collate_fn=mixup), loader())
    sabi, spy = li.SABI(source="refresh", warmup_epochs=3), EvaluatesEverything()
    fit([sabi, spy], module := Mixes(), loader(collate_fn=mixup), loader(), num_sanity_val_steps=0)
    assert sabi.history.predictions.tolist() == torch.stack(spy.predictions[-3:]).tolist()
    assert module.validated == 5 * 8  # the second pass leaves the user's metrics alone


def test_what_is_logged(tmp_path):
    fit(METHODS["sabi"](), module := Toy(), logger=CSVLogger(tmp_path, "", ""))
    logged = pd.read_csv(tmp_path / "metrics.csv").dropna(subset="sampling/gini").set_index("epoch")
    assert logged["sampling/gini"].tolist() == pytest.approx([reference.gini([40, 15, 6])] * 5)
    assert logged["sampling/warmup"].tolist() == [1, 1, 0, 0, 0]
    assert logged["sampling/warmup_epochs"].dropna().to_dict() == {1: 2}
    entropy = logged["sampling/uncertainty"]
    expected = [reference.pressure(100, entropy[1], entropy[epoch], 61) for epoch in range(1, 5)]
    assert logged["sampling/pressure"].dropna().tolist() == pytest.approx(expected)
    for epoch, seen in module.seen.items():
        draws = Counter(int(Y[row]) for row, _, _ in seen)
        assert [logged[f"draws/{label}"][epoch] for label in range(3)] == [draws[label] for label in range(3)]


def test_a_module_is_told_the_counts_and_the_expected_draws():
    class Listens(Toy):
        def set_class_counts(self, counts, drawn):
            self.told = counts.tolist(), drawn.tolist()

    fit([li.WeightedSampling(power=1)], module := Listens(), max_epochs=1)
    assert module.told == ([40, 15, 6], pytest.approx([61 / 3] * 3))
