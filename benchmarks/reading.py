"""Reading and splitting a large table."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

import lightning_imbalance as li
from benchmarks import workloads
from benchmarks.timing import compare, timed


def reading(path, size):
    rng = np.random.default_rng(0)
    words = np.array([f"{'Word' if n % 9 else 'word'}{n}" for n in range(5000)])[rng.integers(5000, size=(size, 8))]
    labels = [f"class {label}" for label in workloads.long_tailed_labels(size, 100).tolist()]
    pd.DataFrame({"text": list(map(" ".join, words.tolist())), "label": labels}).to_csv(path, index=False)

    def theirs():
        rows = pd.read_csv(path)
        train_test_split(rows, test_size=0.2, stratify=rows["label"])

    ours = timed(lambda: li.TextDataModule(path).rows)
    return compare(
        f"Reading and splitting {size:,} rows", "pandas and scikit-learn", ours, timed(theirs), 3, "time", False
    )


def run(options):
    with tempfile.TemporaryDirectory() as scratch:
        yield reading(Path(scratch, "texts.csv"), 1_000_000)
