"""The data and models that the suites share: the recipes' own, on a sample of their data."""

import lightning.pytorch as pl
import pandas as pd
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

import lightning_imbalance as li
from benchmarks.timing import now
from lightning_imbalance.cli import recipes
from lightning_imbalance.cli.base import RecipeCLI
from lightning_imbalance.cli.hardware import has_native_bfloat16

PRECISION = "bf16-mixed" if has_native_bfloat16() else "32-true"


class _Parts(RecipeCLI):
    def instantiate_classes(self):
        self.config_init = self.build(self.config)


def task(name, path):
    """Give a recipe's module and DataModule."""
    built = _Parts("fit", None, recipes.expand(["--config", name, *(["--data.path", path] if path else [])])[0])
    model, data = built.config_init["model"], built.config_init["data"]
    data.tokenizer_name = model.hparams["encoder"]
    return model, data


def sample_loader(data, batches):
    """Load the first ``batches`` batches' worth of a random order of the training set."""
    dataset = data.dataset("train")
    rows = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))[: batches * data.batch_size]
    return DataLoader(Subset(dataset, rows.tolist()), data.batch_size, shuffle=True, collate_fn=dataset.collate)


def write_texts(data, size, path):
    """Write ``size`` titles, each made distinct by a word from another."""
    rows, others = (data.rows.sample(size, replace=True, random_state=seed) for seed in (0, 1))
    texts = rows["input"].to_numpy() + " " + others["input"].str.split().str[0].to_numpy()
    pd.DataFrame({"text": texts, "label": rows["label"].to_numpy()}).to_csv(path, index=False)
    return path


def long_tailed_labels(size, classes):
    return torch.multinomial(1 / torch.arange(1.0, classes + 1), size, replacement=True)


def image_task(batches):
    """ResNet-18 at 64 px on images of 28 px. The time does not depend on the pixels or the weights."""
    images = torch.randint(256, (128 * batches, 3, 28, 28), dtype=torch.uint8)
    loader = DataLoader(TensorDataset(images, long_tailed_labels(len(images), 7)), 128, shuffle=True)
    return li.ImageClassifier(list("abcdefg"), pretrained=False, image_size=64, schedule="constant"), loader


def quiet_trainer(*callbacks, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"enable_checkpointing": False, "devices": 1, "precision": PRECISION, "limit_val_batches": 0}
    return pl.Trainer(callbacks=list(callbacks), **{**quiet, **defaults, **settings})


class Stopwatch(pl.Callback):
    def on_train_start(self, trainer, module):
        self.started = now()

    def on_train_end(self, trainer, module):
        self.seconds = now() - self.started


def epoch_timer(module, loader, *callbacks, validation=None, **settings):
    """Give a function that trains for one more epoch and returns its seconds."""
    if validation is not None:
        settings |= {"limit_val_batches": 1.0, "num_sanity_val_steps": 0}
    trainer = quiet_trainer(stopwatch := Stopwatch(), *callbacks, max_epochs=0, **settings)

    def measure():
        trainer.fit_loop.max_epochs += 1
        trainer.fit(module, loader, validation)
        return stopwatch.seconds

    return measure
