import random
from pathlib import Path

import pandas as pd
import pytest

from lightning_imbalance import ImbalanceError, TextDataModule
from lightning_imbalance.data.splits import Splitter, long_tailed
from tests import tiny


def frame(labels, **columns):
    return pd.DataFrame({"label": labels, "split": "train", "group": "", "content": "", **columns})


def test_splits_are_stratified_and_seeded():
    rows = frame(["a"] * 1000 + ["b"] * 100 + ["c"] * 3)
    split = Splitter(seed=1).split(rows)
    assert pd.crosstab(split["label"], split["split"])[["train", "val", "test"]].to_numpy().tolist() == [
        [720, 80, 200],
        [72, 8, 20],
        [1, 1, 1],
    ]
    assert split.equals(Splitter(seed=1).split(rows)) and not split.equals(Splitter(seed=2).split(rows))


@pytest.mark.parametrize("seed", range(10))
def test_ties_hold_and_every_class_is_trained_on(seed):
    rng = random.Random(seed)
    rows = frame(
        rng.choices("abcdefg", [100, 30, 10, 3, 1, 1, 1], k=300),
        group=[rng.choice(["", str(rng.randrange(150))]) for _ in range(300)],
        content=[str(rng.randrange(900)) for _ in range(300)],
    )
    split = Splitter(seed=seed).split(rows)
    assert len(split) == 300 and 0.1 < (split["split"] == "test").mean() < 0.3
    for column in ("group", "content"):
        assert split[split[column] != ""].groupby(column)["split"].nunique().max() == 1
    assert set(split[split["split"] == "train"]["label"]) == set(rows["label"])


def test_a_class_too_small_to_split_stays_in_training(said):
    split = Splitter().split(frame(["a"] * 20 + ["rare"] * 2))
    assert set(split[split["label"] == "rare"]["split"]) == {"train"}
    assert "Too small to split, so only in training: the class(es) 'rare'" in said()


def test_identical_texts_stay_together_and_conflicts_are_listed(said):
    rows = tiny.tickets()
    data = TextDataModule(tiny.write_table("a.csv", [*rows, *((f" {text.upper()}", "login") for text, _ in rows)]))
    assert data.rows.groupby("content")["split"].nunique().max() == 1
    assert len(data.conflicts) == 2 * (70 + 12) and "82 text(s) have conflicting labels" in said()


@pytest.fixture
def folder():
    rows = [(text, label, f"customer {index // 2}") for index, (text, label) in enumerate(tiny.tickets())]
    Path("data").mkdir()
    parts = {"train": rows[:71], "dev": [*rows[71:80], ("new", "unseen", "")], "test": [*rows[80:], (*rows[0][:2], "")]}
    for name, part in parts.items():
        tiny.write_table(f"data/{name}.csv", part, ("text", "label", "customer"))
    return "data"


def sizes(data):
    return [int((data.rows["split"] == split).sum()) for split in ("train", "val", "test")]


def test_given_splits_are_checked(folder, said):
    assert sizes(TextDataModule(folder, overlap="keep")) == [71, 10, 28]
    assert sizes(TextDataModule(folder)) == [70, 10, 28]
    assert sizes(TextDataModule(folder, group_column="customer")) == [69, 10, 28]
    assert "1 test row(s) share their input" in said() and "1 val row(s) share a group" in said()
    assert "Only in validation or test, so they cannot be learnt: the class(es) 'unseen'" in said()


def test_only_missing_splits_are_carved(folder):
    assert sizes(TextDataModule("data/train.csv", test_path="data/test.csv")) == pytest.approx([63, 7, 28], abs=1)
    assert sizes(TextDataModule("data/train.csv", val_path="data/dev.csv", test_fraction=0)) == [71, 10, 0]
    assert sum(sizes(TextDataModule(folder, resplit=True))) == 109


def test_a_split_column_is_followed():
    rows = [(*row, ["Train", "validation", "test"][index % 3]) for index, row in enumerate(tiny.tickets())]
    assert sizes(TextDataModule(tiny.write_table("a.csv", rows, ("text", "label", "split")))) == [36, 36, 35]


def test_an_unclear_folder_is_refused(folder):
    Path("data/train.jsonl").touch()
    with pytest.raises(ImbalanceError, match="several train files"):
        sizes(TextDataModule(folder))


@pytest.mark.parametrize(
    ("classes", "factor", "total"), [(10, 100, 12_406), (100, 100, 10_847), (10, 50, 13_996), (100, 10, 19_573)]
)
def test_cifar_lt_has_the_published_sizes(classes, factor, total):
    names = [f"class {index}" for index in range(classes)]
    rows = frame(names * (60_000 // classes), split=["train"] * 50_000 + ["test"] * 10_000)
    kept = long_tailed(rows, names, factor, Splitter())
    assert kept["split"].value_counts().to_dict() == {"train": total, "test": 10_000}
    assert kept[kept["split"] == "train"]["label"].value_counts()[names].is_monotonic_decreasing


def test_folds_are_stratified_grouped_and_test_each_row_once():
    rows = frame(
        ["a"] * 200 + ["b"] * 40, group=[str(index // 2) for index in range(240)], split=["train", "test"] * 120
    )
    folds = [Splitter(fold=(number, 4)).split(rows) for number in range(4)]
    assert (sum(fold["split"] == "test" for fold in folds) == 1).all()
    for fold in folds:
        assert fold[fold["split"] == "test"]["label"].value_counts().tolist() == [50, 10]
        assert fold.groupby("group")["split"].nunique().max() == 1 and set(fold["split"]) == {"train", "val", "test"}


def test_classes_of_two_examples_are_spread_over_all_folds():
    rows = frame([f"class {index // 2}" for index in range(40)])
    tested = [Splitter(fold=(number, 5)).split(rows)["split"] == "test" for number in range(5)]
    assert (sum(tested) == 1).all() and [own.sum() for own in tested] == [8] * 5
