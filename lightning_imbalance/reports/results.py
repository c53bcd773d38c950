"""All runs of a comparison, side by side."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from lightning_imbalance.reports.saved_run import SavedRun

SHOWN = ("accuracy", "balanced_accuracy", "macro_f1", "micro_f1", "macro_auroc", "macro_average_precision",
         "span_precision", "span_recall", "span_f1", "macro_span_f1", "sensitivity", "specificity", "ppv", "npv",
         "auprc", "log_loss", "calibration_error")  # fmt: skip


@dataclass
class Outcome:
    """One method on one replicate, which is a seed or a fold. A failed run has an ``error``."""

    method: str
    replicate: str
    run: SavedRun
    error: str | None = None


@dataclass
class Results:
    """The outcomes of a comparison, in the order of its methods."""

    title: str
    outcomes: list[Outcome]
    baseline: str

    @cached_property
    def finished(self) -> list[Outcome]:
        """The outcomes that have results."""
        return [outcome for outcome in self.outcomes if outcome.error is None]

    @cached_property
    def first(self) -> dict[str, Any]:
        """The first finished run's results, for what all runs share."""
        return self.finished[0].run.results() if self.finished else {}

    @property
    def monitor(self) -> str:
        """The score that picked the checkpoints, without its split."""
        return self.first["monitor"].removeprefix("val/")

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each run, with every single value among its results."""
        rows = []
        for outcome in self.outcomes:
            results = {} if outcome.error else outcome.run.results()
            values = {name: value for name, value in results.items() if not isinstance(value, dict | list)}
            rows.append({"method": outcome.method, "replicate": outcome.replicate, "error": outcome.error, **values})
        return pd.DataFrame(rows).drop(columns=["format", "monitor"], errors="ignore")

    def by_replicate(self, name: str) -> pd.DataFrame:
        """Give one value of every finished run, with a column for each method."""
        done = self.runs[self.runs["error"].isna()].reindex(columns=["method", "replicate", name])
        return done.pivot(index="replicate", columns="method", values=name)[done["method"].unique()].astype(float)

    def summary(self, names: list[str], digits: int = 3) -> pd.DataFrame:
        """Give each method's mean and standard deviation as text, for those of the values that the runs have."""
        columns = {}
        for name in names:
            if (values := self.by_replicate(name)).notna().any(axis=None):
                spread = values.std().map(lambda value: "" if pd.isna(value) else f" ± {value:.{digits}f}")
                columns[name] = (
                    values.mean().map(lambda value: "" if pd.isna(value) else f"{value:.{digits}f}") + spread
                )
        return pd.DataFrame(columns).rename_axis("method").reset_index()

    def stacked(self, table: str) -> pd.DataFrame:
        """Join one table of every run that has it, marked with ``method`` and ``replicate``."""
        return self._joined([outcome.run.table(table) for outcome in self.finished])

    @cached_property
    def epochs(self) -> pd.DataFrame:
        """What was logged in each epoch of every run that trained."""
        trained = [pd.DataFrame() if "trained_as" in o.run.results() else o.run.epochs() for o in self.finished]
        return self._joined([log.copy().reset_index() for log in trained])

    def _joined(self, tables: list[pd.DataFrame]) -> pd.DataFrame:
        pairs = zip(self.finished, tables, strict=True)
        marked = [table.copy().assign(method=o.method, replicate=o.replicate) for o, table in pairs if not table.empty]
        return pd.concat(marked, ignore_index=True) if marked else pd.DataFrame()


def in_words(name: str) -> str:
    """Spell out the name of a logged value.

    Example:
        >>> in_words("test/macro_f1")
        'test macro F1'
    """
    return name.replace("/", " ").replace("_", " ").replace("f1", "F1")
