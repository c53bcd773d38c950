"""All runs of a comparison, side by side."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lightning_imbalance.reports.gain import Gain, resampled_scores, row_freedom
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
    """The outcomes of a comparison, in the order of its methods.

    Attributes:
        flags: Those of the task and the data, which any further command needs too.
        recipes: Each method as it was given.
        out: The comparison's folder.
    """

    title: str
    outcomes: list[Outcome]
    baseline: str
    flags: list[str] = field(default_factory=list)
    recipes: dict[str, str] = field(default_factory=dict)
    out: str = "study"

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

    @cached_property
    def predictions(self) -> dict[tuple[str, str], pd.DataFrame]:
        """The test predictions of each method and replicate that has them."""
        tables = {(own.method, own.replicate): own.run.predictions() for own in self.finished}
        return {key: table for key, table in tables.items() if not table.empty}

    @cached_property
    def gains(self) -> dict[str, Gain]:
        """Each other method against the baseline, on the test split."""
        tested, tables = self.by_replicate(f"test/{self.monitor}"), list(self.predictions.values())
        others = [method for method in tested if method != self.baseline] if self.baseline in tested else []
        resampled = None
        if others and len(tested) > 1 and len(tables) == len(self.finished):
            resampled = resampled_scores(tables, self.monitor, self.first.get("positive_class"))
        by_run = {} if resampled is None else dict(zip(self.predictions, resampled, strict=True))
        freedom, gains = row_freedom(tables) if by_run else np.inf, {}
        for method in others:
            differences = (tested[method] - tested[self.baseline]).dropna()
            pairs = np.array([by_run[method, own] - by_run[self.baseline, own] for own in differences.index if by_run])
            defined = pairs[:, np.isfinite(pairs).all(0)] if len(pairs) else None
            gains[method] = Gain.of(differences.to_numpy(), defined, len(others), freedom)
        return gains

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
