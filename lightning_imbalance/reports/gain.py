"""How much better one method is than another, given the noise of both the seeds and the test rows."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import t as student

from lightning_imbalance.reports.intervals import RESAMPLES, resamples, scorer_of, unit_names

ALPHA = 0.05


@dataclass
class Gain:
    """The mean of paired differences in a test score. The interval and p-value have Bonferroni's correction.

    Attributes:
        runs: The pairs of runs.
        seed_variance: The part of the mean's variance that more seeds would shrink.
        row_variance: The part that only more test rows would, or ``None`` if the score cannot be resampled.
    """

    mean: float
    runs: int
    interval: tuple[float, float] | None = None
    p_value: float | None = None
    seed_variance: float = 0.0
    row_variance: float | None = None

    @classmethod
    def of(
        cls, differences: np.ndarray, resampled: np.ndarray | None, comparisons: int, row_freedom: float = math.inf
    ) -> "Gain":
        """Judge each pair's difference, given its values in the same resamples of the rows, ``(pairs, resamples)``.

        The variance over resamples of the pairs' mean is the rows' noise. Part of the spread between pairs is that same
        noise, and only the rest is added. The degrees of freedom are Satterthwaite's.
        """
        runs, mean = len(differences), float(differences.mean()) if len(differences) else math.nan
        if runs < 2:
            return cls(mean, runs)
        between, of_rows, shared = float(differences.var(ddof=1)) / runs, 0.0, 0.0
        if resampled is not None:
            moved = resampled - differences[:, None]
            of_rows = float(moved.mean(0).var()) * (1 + 1 / row_freedom)
            shared = float(moved.var(0, ddof=1).mean()) / runs
        if (variance := of_rows + max(between - shared, 0)) < 1e-18:
            return cls(mean, runs)
        doubt = max(between - shared, 0) * between / (runs - 1) + of_rows**2 / row_freedom
        freedom, error = variance**2 / max(doubt, 1e-9 * variance**2), math.sqrt(variance)
        reach = float(student.isf(ALPHA / comparisons / 2, freedom)) * error
        p_value = min(2 * float(student.sf(abs(mean) / error, freedom)) * comparisons, 1.0)
        lasting = max(of_rows - shared, 0)
        return cls(
            mean,
            runs,
            (mean - reach, mean + reach),
            p_value,
            variance - lasting,
            None if resampled is None else lasting,
        )

    @property
    def is_clear(self) -> bool:
        """Whether chance is an unlikely cause."""
        return self.p_value is not None and self.p_value < ALPHA

    def seeds_needed(self) -> int | None:
        """Give about how many runs would show a gain of this size, or ``None`` if no sensible number would."""
        if (room := self._variance_needed - (self.row_variance or 0)) <= 0:
            return None
        needed = max(math.ceil(self.runs * self.seed_variance / room), self.runs + 2)
        return needed if needed <= 10 * self.runs else None

    def rows_needed(self) -> float:
        """Give about how many times the test rows would show a gain of this size."""
        return (self.seed_variance + (self.row_variance or 0)) / max(self._variance_needed, 1e-18)

    @property
    def _variance_needed(self) -> float:
        return (self.mean / 2.8) ** 2  # for a power of 80% at the 5% level


def resampled_scores(
    tables: list[pd.DataFrame], score: str, positive: str | None, total: int = RESAMPLES
) -> np.ndarray | None:
    """Score each table of predictions in the same resamples. Gives ``None`` for a score that they do not hold."""
    scorers = [scorer_of(table, positive) for table in tables]
    if score not in scorers[0](np.ones((len(tables[0]), 1))):
        return None
    units = pd.factorize(pd.concat(map(unit_names, tables)))[0]
    by_table = np.split(units, np.cumsum(list(map(len, tables)))[:-1])
    parts = [
        [scorer(weights[own])[score] for scorer, own in zip(scorers, by_table, strict=True)]
        for weights in resamples(units.max() + 1, total)
    ]
    return np.concatenate(parts, axis=1)


def row_freedom(tables: list[pd.DataFrame]) -> float:
    """Give the degrees of freedom of the rows' noise. The rarest classes govern them, as in Welch's test."""
    rows = pd.concat([table.assign(unit=unit_names(table)) for table in tables])
    if "prediction" not in rows or "true_spans" in rows:
        return max(rows["unit"].nunique() - 1, 1)
    sizes = rows.groupby("label")["unit"].nunique().to_numpy(float)
    return min(
        (1 / sizes).sum() ** 2 / (1 / sizes**2 / (sizes - 1).clip(min=1)).sum(), max(rows["unit"].nunique() - 1, 1)
    )
