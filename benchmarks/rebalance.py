"""The time that Rebalance takes: in each epoch, at each validation, and for its head."""

import numpy as np
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import f1_score
from torch.utils.data import DataLoader, Subset

from benchmarks import workloads
from benchmarks.overhead import TinyMLP, added_by, tiny_loader
from benchmarks.timing import compare, timed
from lightning_imbalance import Rebalance
from lightning_imbalance.functional.class_means import class_mean_head
from lightning_imbalance.functional.offsets import tune_offset
from lightning_imbalance.functional.priors import log_prior


def epoch(name, module, loader, turns, **settings):
    settings["validation"] = DataLoader(Subset(loader.dataset, range(len(loader.dataset) // 4)), loader.batch_size)
    return added_by(Rebalance(), f"A later epoch with Rebalance, {name}", module, loader, turns, **settings)


def tuning(size, classes):
    logits, labels = torch.randn(size, classes), workloads.long_tailed_labels(size, classes)
    prior = log_prior(torch.bincount(labels, minlength=classes))

    def grid_search():
        return [f1_score(labels, (logits - tau * prior).argmax(1), average="macro") for tau in np.linspace(-1, 3, 41)]

    ours = timed(lambda: tune_offset(logits, labels, torch.zeros(classes), prior, "macro_f1"))
    what = f"Tuning and cross-fitting tau, {size:,} examples, {classes:,} classes"
    return compare(what, "one grid search with scikit-learn", ours, timed(grid_search), 3)


def head(width, classes):
    features, labels = torch.randn(4096, width), torch.arange(4096) % classes
    theirs = timed(lambda: LinearDiscriminantAnalysis("lsqr", shrinkage=0.3).fit(features.numpy(), labels.numpy()))
    ours = timed(lambda: class_mean_head(features, labels, classes))
    return compare(f"Fitting the head, {width} features, {classes} classes", "scikit-learn's LDA", ours, theirs, 3)


def run(options):
    yield epoch("a tiny MLP", TinyMLP(), tiny_loader(), 21, precision="32-true")
    yield epoch("ResNet-18, 5,120 images", *workloads.image_task(40), 3)
    yield from (tuning(2_000, 10), tuning(20_000, 100))
    yield from (head(384, 10), head(768, 150))
