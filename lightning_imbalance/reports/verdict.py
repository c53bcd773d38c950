"""Says in plain words which method leads, and whether the evidence is enough."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import ttest_rel

from lightning_imbalance.metrics.scores import lower_is_better
from lightning_imbalance.reports.results import Results, in_words

ALPHA = 0.05


@dataclass
class Gain:
    """A method's mean test difference from the baseline. The interval and p-value have Bonferroni's correction."""

    mean: float
    pairs: int
    interval: tuple[float, float] | None = None
    p_value: float | None = None

    @classmethod
    def of(cls, scores: pd.Series, baseline: pd.Series, comparisons: int) -> "Gain":
        """Run a paired t-test over the replicates that both have. Differences that never vary allow none."""
        differences = (scores - baseline).dropna()
        if len(differences) < 2 or np.ptp(differences) < 1e-9:
            return cls(float(differences.mean()), len(differences))
        test = ttest_rel(scores[differences.index], baseline[differences.index])
        low, high = test.confidence_interval(1 - ALPHA / comparisons)
        return cls(float(differences.mean()), len(differences), (low, high), min(float(test.pvalue) * comparisons, 1.0))


def gains(results: Results) -> dict[str, Gain]:
    """Compare every other method with the baseline, on the test split."""
    tested = results.by_replicate(f"test/{results.monitor}")
    others = [method for method in tested if method != results.baseline] if results.baseline in tested else []
    return {method: Gain.of(tested[method], tested[results.baseline], len(others)) for method in others}


def leader(results: Results) -> str:
    """Name the method with the best validation mean, over the replicates that all have if there are any."""
    validated = results.by_replicate(f"val/{results.monitor}")
    means = (validated if validated.dropna().empty else validated.dropna()).mean()
    means = -means if lower_is_better(results.monitor) else means
    return results.baseline if means.get(results.baseline) == means.max() else str(means.fillna(-np.inf).idxmax())


def verdict(results: Results) -> list[str]:
    """Give the verdict, as sentences."""
    if not results.finished:
        return ["Every run failed."]
    best, baseline, score = leader(results), results.baseline, in_words(results.monitor)
    if best == baseline:
        return [f"The baseline, {baseline}, leads on validation {score}. Nothing here speaks for another method."]
    opening, compared = f"{best} leads on validation {score}.", gains(results)
    if best not in compared or not (gain := compared[best]).pairs:
        return [opening, f"There is no test score of the baseline, {baseline}, to compare it with."]
    difference = f"On the test set it differs from {baseline} by {gain.mean:+.3f}"
    if gain.interval is None or gain.p_value is None:
        reason = (
            "One run cannot tell a method from luck" if gain.pairs < 2 else "The runs show no spread to test against"
        )
        return [opening, f"{difference}.", f"{reason}, so no claim is made. Run more seeds."]
    is_better = (gain.mean < 0) == lower_is_better(results.monitor)
    correction = f", corrected for {len(compared)} comparisons" if len(compared) > 1 else ""
    test = f"paired t-test over {gain.pairs} runs, p = {gain.p_value:.3f}{correction}"
    if gain.p_value >= ALPHA:
        evidence = f"That is not enough evidence that it is better ({test})."
    else:
        evidence = f"That is enough evidence that it is {'better' if is_better else 'worse'} there ({test})."
    return [opening, f"{difference} (95% interval {gain.interval[0]:+.3f} to {gain.interval[1]:+.3f}).", evidence]


def cautions(results: Results) -> list[str]:
    """List what weakens the verdict."""
    runs = results.runs
    notes = [f"{o.method}, {o.replicate} failed: {o.error}" for o in results.outcomes if o.error]
    for method, own in runs[runs.get("after_warmup", pd.Series(index=runs.index)).eq(False)].groupby(
        "method", sort=False
    ):
        notes.append(
            f"{method}: the tested checkpoint never left warm-up in {', '.join(own['replicate'])}, so there it is "
            "plain shuffling. Train for longer."
        )
    if runs["replicate"].str.startswith("fold").any():
        notes.append("Folds share training data, so the t-test is somewhat too ready to find a difference.")
    return [*notes, *dict.fromkeys(note for o in results.finished for note in o.run.results()["notes"])]
