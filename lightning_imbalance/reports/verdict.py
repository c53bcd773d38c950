"""Says in plain words which method leads, and whether the evidence is enough."""

import math
import shlex
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lightning_imbalance.metrics.scores import lower_is_better
from lightning_imbalance.reports.results import Results, in_words


def leader(results: Results) -> str:
    """Name the method with the best validation mean, over the replicates that all have if there are any."""
    validated = results.by_replicate(f"val/{results.monitor}")
    means = (validated if validated.dropna().empty else validated.dropna()).mean()
    means = -means if lower_is_better(results.monitor) else means
    return results.baseline if means.get(results.baseline) == means.max() else str(means.fillna(-np.inf).idxmax())


@dataclass
class Verdict:
    """The answer, the reasons for it, and the command to run next."""

    answer: str
    reasons: list[str]
    command: str = ""


def verdict(results: Results) -> Verdict:
    """Pick the leader on validation data, and judge it against the baseline on the test set."""
    if not results.finished:
        return Verdict("Every run failed.", [])
    best, baseline = leader(results), results.baseline
    leads = f"{best} leads on validation {in_words(results.monitor)}."
    if best == baseline:
        return Verdict(
            f"Stay with {baseline}.", [leads, "Nothing here speaks for another method."], _fit(results, best)
        )
    unsure = f"These runs cannot tell {best} from {baseline}."
    if (gain := results.gains.get(best)) is None or not gain.runs:
        return Verdict(unsure, [leads, f"There is no test score of {baseline} to compare it with."])
    difference = f"On the test set it differs from {baseline} by {gain.mean:+.3f}"
    if gain.interval is None or gain.p_value is None:
        why = "One run cannot tell a method from luck" if gain.runs < 2 else "The runs show no spread to judge by"
        reasons = [leads, f"{difference}.", f"{why}, so run more seeds."]
        return Verdict(unsure, reasons, _with_seeds(results, gain.runs + 2))
    over = "runs" if gain.row_variance is None else "runs and the test rows"
    correction = f", corrected for {len(results.gains)} comparisons" if len(results.gains) > 1 else ""
    interval = "95% interval {:+.3f} to {:+.3f}".format(*gain.interval)
    reasons = [leads, f"{difference} ({interval}, over {gain.runs} {over}{correction})."]
    is_better = (gain.mean < 0) == lower_is_better(results.monitor)
    if gain.is_clear and is_better:
        return Verdict(f"{best} beats {baseline}.", reasons, _fit(results, best))
    if gain.is_clear:
        return Verdict(f"Stay with {baseline}.", [*reasons, "So it is worse there."], _fit(results, baseline))
    if is_better and (seeds := gain.seeds_needed()):
        more = f"More seeds would settle it: about {seeds} runs of each, if the gain is real."
        return Verdict(unsure, [*reasons, more], _with_seeds(results, seeds, [baseline, best]))
    if not is_better or gain.rows_needed() > 100:
        return Verdict(
            unsure, [*reasons, "Any gain is too small for more seeds or test rows to show."], _fit(results, baseline)
        )
    more = f"More seeds would not settle it, but about {math.ceil(gain.rows_needed())} times the test rows would."
    if _has_folds(results):
        return Verdict(unsure, [*reasons, more, "The folds have tested on every row, so that takes new labels."])
    folds = _compare(results, [baseline, best], "--folds", "5", "--baseline", baseline, "--out", f"{results.out}-folds")
    return Verdict(unsure, [*reasons, more, "Cross-validation tests on every row that you have."], folds)


def _fit(results: Results, method: str) -> str:
    configs = [f"--config={part}" for part in results.recipes.get(method, method).split("+")]
    own = [flag for flag in results.flags if flag.startswith("--config=")]
    return shlex.join(["lightning-imbalance", "fit", *own, *configs, *(f for f in results.flags if f not in own)])


def _compare(results: Results, methods: list[str], *flags: str) -> str:
    recipes = [results.recipes.get(method, method) for method in methods]
    return shlex.join(["lightning-imbalance", "compare", *results.flags, "--methods", *recipes, *flags])


def _with_seeds(results: Results, runs: int, methods: list[str] | None = None) -> str:
    replicates = results.runs["replicate"].unique()
    seeds = sorted({int(name.rpartition("seed-")[2]) for name in replicates})
    folds = len(replicates) // len(seeds)
    seeds += range(seeds[-1] + 1, seeds[-1] + 1 + max(math.ceil(runs / folds) - len(seeds), 1))
    flags = ["--seeds", *map(str, seeds), *["--folds", str(folds)] * _has_folds(results)]
    methods = methods or list(results.runs["method"].unique())
    return _compare(results, methods, *flags, "--baseline", results.baseline, "--out", results.out)


def _has_folds(results: Results) -> bool:
    return bool(results.runs["replicate"].str.startswith("fold").any())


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
    if _has_folds(results):
        notes.append("Folds share training data, so the intervals are somewhat too narrow.")
    return [*notes, *dict.fromkeys(note for o in results.finished for note in o.run.results()["notes"])]
