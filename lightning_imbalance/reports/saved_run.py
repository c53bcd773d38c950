"""Reads a run's folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_imbalance.errors import DataError
from lightning_imbalance.reports.spreadsheet import read_csv

RUN_FORMAT = 1
_MOST_COLUMNS = 50
_TEXT_COLUMNS = ("class", "id", "group", "input", "label", "prediction", "predictions", "words")


@dataclass
class SavedRun:
    """The files of one run."""

    path: Path

    @property
    def is_finished(self) -> bool:
        """Whether the results are there. They are written last."""
        return (self.path / "metrics.json").is_file()

    @property
    def is_whole(self) -> bool:
        """Whether the results are there, and can be read with their tables."""
        try:
            tables = [self._without_probabilities(path) for path in self.path.glob("*.csv") if path.stem != "metrics"]
            return bool(self.results()) and not any(table.columns.empty for table in tables)
        except DataError:
            raise
        except (OSError, ValueError, KeyError) as _:
            return False

    def results(self) -> dict[str, Any]:
        """Read ``metrics.json``."""
        results = json.loads((self.path / "metrics.json").read_bytes())
        if results["format"] > RUN_FORMAT:
            raise DataError(f"{self.path} is from a later version of lightning-imbalance. Upgrade it.")
        return results

    def table(self, name: str) -> pd.DataFrame:
        """Read one of the run's tables, such as "per_class". One that the run does not have is empty."""
        path = self.path / f"{name}.csv"
        return read_csv(path, _TEXT_COLUMNS) if path.is_file() else pd.DataFrame()

    def predictions(self) -> pd.DataFrame:
        """Read the test predictions, without a probability for each of many classes."""
        path = self.path / "test_predictions.csv"
        return self._without_probabilities(path) if path.is_file() else pd.DataFrame()

    @staticmethod
    def _without_probabilities(path: Path) -> pd.DataFrame:
        names = pd.read_csv(path, nrows=0).columns
        is_left = names.str.startswith("p(") & (len(names) > _MOST_COLUMNS)
        return read_csv(path, _TEXT_COLUMNS, usecols=list(names[~is_left]))

    def epochs(self) -> pd.DataFrame:
        """Give the last value of everything logged in each epoch, over all parts of a resumed run."""
        resumed = sorted(self.path.glob("resumed-*/metrics.csv"), key=lambda path: int(path.parent.name[8:]))
        logs = [_read_log(path) for path in [self.path / "metrics.csv", *resumed]]
        logged = pd.concat(logs)
        logged = logged[logged.filter(regex="^test/").isna().all(axis=1)]
        return logged.groupby("epoch").last().rename(index=int) if "epoch" in logged else pd.DataFrame()


def _read_log(path: Path) -> pd.DataFrame:
    """A log only feeds the curves, so one that is missing or damaged costs no more than its own part of them."""
    try:
        return pd.read_csv(path).select_dtypes("number")
    except (OSError, ValueError) as _:
        return pd.DataFrame()
