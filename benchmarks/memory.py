"""The memory and time that the callbacks take with a million rows and 1,000 classes. Linux only."""

import re
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_imbalance as li
from benchmarks import workloads
from benchmarks.overhead import TinyMLP
from benchmarks.timing import in_own_process, timed

ROWS, CLASSES = 1_000_000, 1000


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def two_epochs(method):
    """Give a function that trains, and returns the growth of the process and the seconds."""
    train, val = (
        DataLoader(TensorDataset(torch.randn(size, 32), workloads.long_tailed_labels(size, CLASSES)), 256, shuffle)
        for size, shuffle in ((ROWS, True), (ROWS // 10, False))
    )
    (module := TinyMLP()).layers[-1] = nn.Linear(64, CLASSES)
    callbacks = {"plain": [], "SABI": [li.SABI(warmup_epochs=1, window=10)], "Rebalance": [li.Rebalance()]}[method]
    trainer = workloads.quiet_trainer(*callbacks, max_epochs=2, limit_val_batches=1.0, precision="32-true")

    def measure():
        before, seconds = megabytes("VmRSS"), timed(lambda: trainer.fit(module, train, val))()
        return megabytes("VmHWM") - before, seconds

    return measure


def run(options):
    found = {}
    for method in ("plain", "SABI", "Rebalance"):
        with in_own_process(two_epochs, method) as measure:
            found[method] = measure()
    plain_growth, plain_seconds = found.pop("plain")
    for method, (growth, seconds) in found.items():
        what = f"Growth in two epochs with {method}, 1M rows, 1,000 classes"
        ratio = f"{seconds / plain_seconds:.2f}x the time, in one turn"
        yield f"| {what} | plain shuffling | {ratio} | {growth:,.0f} MB | {plain_growth:,.0f} MB |"
