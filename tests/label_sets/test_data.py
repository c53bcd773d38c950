import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lightning_imbalance as li
from tests import tiny
from tests.label_sets.toys import tickets, write_tickets

TEXTS, SETS = map(list, zip(*tickets(), strict=True))
MARKS = {topic: [int(topic in own) for own in SETS] for topic in tiny.TOPICS}
FORMS = {
    "list.jsonl": ({"topics": SETS}, {}),
    "list.parquet": ({"labels": SETS}, {}),
    "joined.csv": ({"label": [" | ".join(reversed(own)) for own in SETS]}, {"label_separator": "|"}),
    "written.csv": ({"label": SETS}, {"label_separator": ","}),
    "columns.csv": (MARKS, {"label_columns": list(MARKS)}),
    "ticks.xlsx": (
        {name: ["x" * mark for mark in own] for name, own in MARKS.items()},
        {"label_columns": "billing, login, outage"},
    ),
    "vectors.jsonl": ({"labels": np.array([*MARKS.values()]).T.tolist()}, {"label_names": list(MARKS)}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(name):
    table, suffix = pd.DataFrame({"text": TEXTS, **FORMS[name][0]}), Path(name).suffix
    if suffix == ".jsonl":
        table.to_json(name, orient="records", lines=True)
    else:
        {".csv": table.to_csv, ".parquet": table.to_parquet, ".xlsx": table.to_excel}[suffix](name, index=False)
    data = li.TextDataModule(name, **FORMS[name][1])
    assert data.class_names == list(tiny.TOPICS) and list(map(list, data.rows["labels"])) == SETS
    assert data.rows["split"].equals(li.TextDataModule(write_tickets()).rows["split"])


@pytest.mark.parametrize("join", ["|".join, "; ".join, ",".join, " ".join, repr])
def test_joined_labels_are_asked_about(join):
    path = tiny.write_table("a.csv", [(text, join(own)) for text, own in tickets() if own])
    with pytest.raises(li.ImbalanceError, match=r"looks like several.*label_separator"):
        _ = li.TextDataModule(path).rows
    assert len(li.TextDataModule(path, label_separator="none").class_names) > 3


def test_names_that_only_hold_a_separator_are_classes():
    names = ["Sci/Tech", "very good", "very bad", "good", "bad", "Arts, crafts", "Arts, music", "R&D"]
    path = tiny.write_table("a.csv", zip(TEXTS, names * 20, strict=False))
    assert li.TextDataModule(path).class_names == sorted(names)


@pytest.mark.parametrize("cell", ["", "-1", "0.5"])
def test_an_undecided_mark_is_refused(cell):
    path = tiny.write_table("a.csv", [("x", 1, 0), ("y", cell, 1), ("z", 0, 1)], ("text", "a", "b"))
    with pytest.raises(li.ImbalanceError, match="line 3: column 'a' must say 0 or 1"):
        _ = li.TextDataModule(path, label_columns=["a", "b"]).rows


@pytest.mark.parametrize("seed", range(3))
def test_each_label_is_spread_over_the_splits_and_folds(seed):
    table = np.random.default_rng(seed).random((2000, 30)) < np.geomspace(0.3, 0.004, 30)
    records = [{"text": f"t{i}", "label": np.flatnonzero(row).tolist(), "by": i // 2} for i, row in enumerate(table)]
    Path("a.json").write_text(json.dumps(records))
    splits = li.TextDataModule("a.json", split_seed=seed).rows["split"]
    for split, share in {"test": 0.2, "val": 0.08}.items():
        counts = table[splits == split].sum(0)
        assert abs(counts - share * table.sum(0)).max() <= 2 and counts.min() > 0
        assert (splits == split).mean() == pytest.approx(share, abs=0.01)
    folds = [li.TextDataModule("a.json", group_column="by", fold=(k, 3)).rows["split"] == "test" for k in range(3)]
    assert (sum(folds) == 1).all() and (folds[0].to_numpy()[::2] == folds[0].to_numpy()[1::2]).all()
