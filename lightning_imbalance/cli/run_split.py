"""Gives a DataModule the split of the run that a checkpoint comes from."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_imbalance.data.base import SplitDataModule
from lightning_imbalance.data.label_sets import NO_SEPARATOR
from lightning_imbalance.errors import DataError
from lightning_imbalance.labelling.datamodules import PoolDataModule
from lightning_imbalance.reports.saved_run import SavedRun


def use_split_of(checkpoint: dict[str, Any], path: str | Path, data: Any) -> None:
    """Have ``data`` follow the checkpoint's split. One of version 0.1 has none, so check what its folder shows."""
    if not isinstance(data, SplitDataModule) or isinstance(data, PoolDataModule):  # a pool's ledger has its split
        return
    columns = getattr(data, "columns", None)
    if columns and not (
        columns.separator or columns.marks or checkpoint.get("hyper_parameters", {}).get("multi_label")
    ):
        data.columns = replace(columns, separator=NO_SEPARATOR)  # type: ignore[attr-defined]  # training has settled that
    states = (own for own in checkpoint.values() if isinstance(own, dict) and "split_format" in own)
    if (state := next(states, None)) is not None:
        data.load_state_dict(state)
        return
    data.splitter = replace(data.splitter, as_version_0_1=True)
    run = SavedRun(Path(path).parent)
    if data.only_evaluates or not run.is_whole or (tested := run.table("test_predictions")).empty:
        data.note("The checkpoint has no saved split, so it cannot be checked that these rows were not trained on.")
    elif (
        _names(tested) <= _names(data.rows[data.rows["split"] == "test"])
        and run.results()["train_counts"] == data.train_counts()
    ):
        data.note(
            "The checkpoint has no saved split. The test rows' ids and labels and the class sizes are those of its run."
        )
    else:
        raise DataError(
            f"The data has changed since the run in {run.path}, which saved no split, so training rows would be scored "
            "as test rows. Give the data as it was, or score other rows with --data.test_path."
        )


def _names(rows: pd.DataFrame) -> set[tuple[str, str]]:
    """Give each row's label, and its id without the file or folder, which may have moved."""
    labels = rows["tags"].map(lambda tags: " ".join(tag or "?" for tag in tags)) if "tags" in rows else rows["label"]
    return set(zip(rows["id"].astype(str).str.extract(r"([^:/\\]*)$")[0], labels, strict=True))
