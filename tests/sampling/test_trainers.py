"""Every sampling callback works with the Trainer's settings."""

import random

import numpy as np
import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder, WeightAveraging
from lightning.pytorch.tuner import Tuner
from torch.utils.data import TensorDataset

import lightning_imbalance as li
from tests import tiny
from tests.sampling.toys import EPOCHS, METHODS, Toy, assert_followed, examples, fit, loader, network, rows_drawn


@pytest.mark.parametrize(
    ("settings", "draws"),
    [
        ({"accumulate_grad_batches": 3}, 61),
        ({"precision": "bf16-mixed"}, 61),
        ({"precision": "16-true"}, 61),
        ({"limit_train_batches": 5}, 40),
        ({"limit_train_batches": 0.5}, 32),
        ({"val_check_interval": 3}, 61),
        ({"check_val_every_n_epoch": 2}, 61),
        ({"max_epochs": -1, "max_steps": 8 * EPOCHS}, 61),
    ],
    ids=str,
)
def test_trainer_settings(method, settings, draws):
    fit(METHODS[method](), module := Toy(), **settings)
    assert_followed(method, module.seen, draws=draws)


def test_weight_averaging(method):
    fit([WeightAveraging(), *METHODS[method]()], module := Toy())
    assert_followed(method, module.seen)


def test_fabric_is_refused(method):
    with pytest.raises(li.ImbalanceError, match="needs a Trainer"):
        Fabric(accelerator="cpu", callbacks=METHODS[method]()).setup(network())


def test_early_stopping(method):
    stopper = EarlyStopping("val_loss", mode="max", min_delta=99, patience=EPOCHS - 1)
    trainer = fit([stopper, *METHODS[method]()], module := Toy(), max_epochs=EPOCHS + (method != "recency-bias"))
    assert trainer.should_stop
    assert_followed(method, module.seen)


@pytest.mark.filterwarnings("error:The warm-up")
def test_fast_dev_run(method):
    fit(METHODS[method](), module := Toy(), fast_dev_run=True)
    assert len(module.seen[0]) == 8


def test_the_learning_rate_finder(method):
    module, trainer = Toy(), tiny.trainer(*METHODS[method](), max_epochs=EPOCHS)
    Tuner(trainer).lr_find(module, loader(), loader(), num_training=20, max_lr=0.5, update_attr=False)
    assert module.seen
    module.seen.clear()
    trainer.fit(module, loader(), loader())
    assert_followed(method, module.seen)


def test_the_learning_rate_finder_as_a_callback(method):
    class Finder(LearningRateFinder):
        def on_train_start(self, trainer, module):
            module.seen.clear()

    fit([Finder(num_training_steps=20, max_lr=0.5, update_attr=False), *METHODS[method]()], module := Toy())
    assert_followed(method, module.seen)


def test_a_second_fit_carries_on(method):
    trainer = fit(METHODS[method](), module := Toy(), max_epochs=2)
    trainer.validate(module, loader(), verbose=False)
    trainer.fit_loop.max_epochs = EPOCHS
    trainer.fit(module, loader(), loader())
    assert_followed(method, module.seen)


def test_a_second_fit_on_other_data_starts_afresh(method):
    trainer = fit(METHODS[method](), module := Toy())
    module.seen.clear()
    x, y = examples((9, 30, 4), seed=1)
    trainer.fit_loop.max_epochs = 2 * EPOCHS
    trainer.fit(module, loader(TensorDataset(x, y)), loader())
    assert_followed(method, {epoch - EPOCHS: seen for epoch, seen in module.seen.items()}, y, range(43))


def test_callbacks_start_afresh_in_another_trainer(method):
    fit(callbacks := METHODS[method]())
    fit(callbacks, module := Toy())
    assert_followed(method, module.seen)


def test_the_global_seed_decides_the_run_and_is_not_taken_over(method):
    def run(seed):
        torch.manual_seed(seed)
        np.random.seed(5)
        random.seed(5)
        fit(METHODS[method](), module := Toy(), max_epochs=3)
        return rows_drawn(module.seen), float(torch.rand(())), (np.random.rand(), random.random())

    first, again, other = run(1), run(1), run(2)
    assert first == again
    assert first[0] != other[0] and first[1] != other[1]
    assert first[0][0] != first[0][1]
    assert first[2] == (np.random.RandomState(5).rand(), random.Random(5).random())
