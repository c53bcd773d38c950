"""The parts of the report. Each gives nothing when the runs hold nothing for it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import precision_recall_curve, roc_curve

from lightning_imbalance.functional.sampling import gini
from lightning_imbalance.metrics.decisions import reliability
from lightning_imbalance.reports import plots
from lightning_imbalance.reports.results import SHOWN, Results
from lightning_imbalance.reports.verdict import leader

FAILED_ROUND = 0.5  # the DDSUD paper's line, in span F1
_MOST_CLASSES, _ROWS_IN_VIEW, _MOST_ROWS = 200, 22, 12


@dataclass
class Section:
    """A heading with a sentence or two, and what they describe."""

    title: str
    text: str = ""
    tables: list[pd.DataFrame] = field(default_factory=list)
    charts: list[str] = field(default_factory=list)


class Sections:
    """Works out the report's sections from the results."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._colours = plots.colours_for(list(dict.fromkeys(outcome.method for outcome in results.finished)))
        self._counts = pd.Series(results.first.get("train_counts", {}), dtype=int).sort_values(
            ascending=False, kind="stable"
        )
        self._is_tagging = "test/span_f1" in results.runs
        self._rounds = results.stacked("rounds")

    def __iter__(self) -> Iterator[Section]:
        parts: list[Callable[[], Iterator[Section]]] = [
            self._scores, self._active_learning, self._data, self._by_class, self._confusions, self._probabilities,
            self._training, self._cost, self._hard_examples,
        ]  # fmt: skip
        return (section for part in parts for section in part())

    @cached_property
    def _predictions(self) -> pd.DataFrame:
        has_one_class = not self._is_tagging and "test/micro_f1" not in self._results.runs
        tables = self._results.predictions.items() if has_one_class else ()
        marked = [table.assign(method=method, replicate=replicate) for (method, replicate), table in tables]
        return pd.concat(marked, ignore_index=True) if marked else pd.DataFrame()

    def _scores(self) -> Iterator[Section]:
        results, main = self._results, f"test/{self._results.monitor}"
        table = results.summary([f"val/{results.monitor}", *(f"test/{name}" for name in SHOWN)])
        text = "Mean and standard deviation over the runs. Checkpoints and the leader are chosen on validation data."
        text += " The intervals allow for the noise of both the seeds and the test rows."
        rows = [
            (
                method,
                f"{gain.mean:+.3f}",
                "{:+.3f} to {:+.3f}".format(*gain.interval) if gain.interval else "",
                gain.p_value,
            )
            for method, gain in results.gains.items()
        ]
        compared = pd.DataFrame(
            rows, columns=["method", f"{main} less {results.baseline}'s", "95% interval", "corrected p"]
        )
        yield Section("Scores", text, [table, compared] if rows else [table])

    def _active_learning(self) -> Iterator[Section]:
        rounds = self._rounds
        if rounds.empty:
            return
        score = next(
            name for name in (f"test/{self._results.monitor}", f"val/{self._results.monitor}") if name in rounds
        )
        costs = [name for name in ("labelled_examples", "labelled_tokens") if rounds[name].notna().any()]
        charts = [plots.mean_curves(rounds, "round", cost, score, self._colours) for cost in costs]
        yield Section("Score against labels", "Validation labels come on top. Bands are the runs' range.", [], charts)
        if rare := [
            name for name in self._counts.index[-max(len(self._counts) // 5, 2) :] if f"labelled/{name}" in rounds
        ]:
            total = "labelled in the rarest classes"
            covered = rounds.assign(**{total: rounds[[f"labelled/{name}" for name in rare]].sum(axis=1)})
            chart = plots.mean_curves(covered, "round", "round", total, self._colours)
            table = covered.groupby(["round", "method"])[[f"labelled/{name}" for name in rare[-8:]]].mean().round(1)
            yield Section(
                "Rare classes found", f"The {len(rare)} rarest classes of the pool.", [table.reset_index()], [chart]
            )
        if "test/span_f1" in rounds:
            failed = (rounds["test/span_f1"] < FAILED_ROUND).groupby(rounds["method"], sort=False).agg(["sum", "count"])
            table = failed.set_axis(["failed", "rounds"], axis=1).reset_index()
            yield Section("Failed rounds", f"Rounds with a test span F1 under {FAILED_ROUND}, over all runs.", [table])

    def _data(self) -> Iterator[Section]:
        if (counts := self._counts).empty:
            return
        what = "training spans" if self._is_tagging else "training examples"
        text = (
            f"{counts.sum():,} {what} in {len(counts)} classes, of {counts.min():,} to {counts.max():,} each. "
            f"The Gini coefficient is {gini(torch.tensor(counts.to_numpy())):.3f}."
        )
        charts = [plots.class_sizes(counts, what)]
        groups = {name: self._results.by_replicate(f"test/{name}_f1") for name in ("head", "body", "tail")}
        if groups := {name: values for name, values in groups.items() if values.notna().any(axis=None)}:
            text += " Head and tail are the most and least frequent fifth of the classes."
            charts.append(plots.grouped_points(groups, "test F1", self._colours))
        yield Section("Classes", text, [], charts)

    def _by_class(self) -> Iterator[Section]:
        if (scores := self._results.stacked("per_class")).empty:
            return
        size, shade = ("recall", "precision") if self._is_tagging else ("sensitivity", "specificity")
        sizes, shades = (self._class_means(scores, name) for name in (size, shade))
        text = f"A bubble's area and number are the {size}; its colour is the {shade}. The largest class comes first."
        text += " Scroll the chart for the rarer ones." * (len(sizes) > _ROWS_IN_VIEW)
        if len(sizes) > _MOST_CLASSES:
            text += f" These are the {_MOST_CLASSES} rarest; each run's per_class.csv has all."
        yield Section(
            "Each class", text, [], [plots.bubble_matrix(sizes[-_MOST_CLASSES:], shades[-_MOST_CLASSES:], shade)]
        )

    def _confusions(self) -> Iterator[Section]:
        if (predictions := self._predictions).empty:
            return
        wrong = predictions[predictions["label"] != predictions["prediction"]]
        counts = wrong.groupby(["label", "prediction", "method"]).size().unstack("method", fill_value=0)
        runs = predictions.groupby("method", sort=False)["replicate"].nunique()
        means = counts.reindex(columns=runs.index, fill_value=0) / runs
        if not means.empty:
            table = means.loc[means.sum(axis=1).nlargest(_MOST_ROWS).index].round(1).reset_index()
            yield Section("Most confused", "Test examples of one class that were given another, in a run.", [table])

    def _probabilities(self) -> Iterator[Section]:
        if (predictions := self._predictions).empty:
            return
        curves = {}
        for method in dict.fromkeys([self._results.baseline, leader(self._results)]):
            if not (own := predictions[predictions["method"] == method]).empty:
                curves[method] = _reliability_curve(own["confidence"], own["label"] == own["prediction"])
                curves[f"{method}, raw"] = _reliability_curve(own["raw_confidence"], own["raw_is_right"] == 1)
        charts = [plots.unit_curves(curves, "confidence", "share that is right", self._colours, diagonal=True)]
        text = "Solid curves are calibrated on validation data, and dashed ones are the raw softmax."
        if len(self._counts) == 2:
            positive = self._results.first.get("positive_class") or self._counts.index[-1]
            firsts = predictions[
                predictions["replicate"] == predictions.groupby("method")["replicate"].transform("first")
            ]
            ranked = {
                m: (own["label"] == positive, own[f"p({positive})"].fillna(0))
                for m, own in firsts.groupby("method", sort=False)
            }
            roc = {method: roc_curve(*pair)[:2] for method, pair in ranked.items()}
            recall = {
                method: precision_recall_curve(*pair, drop_intermediate=True)[1::-1] for method, pair in ranked.items()
            }
            charts.append(plots.unit_curves(roc, "1 - specificity", "sensitivity", self._colours, diagonal=True))
            charts.append(plots.unit_curves(recall, "recall", "precision", self._colours, diagonal=False))
            text += f" The ROC and precision-recall curves are of each method's first run, for the class {positive}."
        errors = self._results.summary(
            [f"test/{name}" for name in ("raw_calibration_error", "calibration_error", "loss", "log_loss")]
        )
        yield Section("Probabilities", text, [errors.rename(columns={"test/loss": "test/raw_log_loss"})], charts)

    def _training(self) -> Iterator[Section]:
        epochs, score = self._results.epochs, f"val/{self._results.monitor}"
        if score not in epochs or not self._rounds.empty:
            return
        ends = (
            epochs.groupby("method")["sampling/warmup_epochs"].mean() - 0.5
            if "sampling/warmup_epochs" in epochs
            else None
        )
        charts = [
            plots.mean_curves(epochs, "epoch", "epoch", name, self._colours, marks=ends)
            for name in dict.fromkeys([score, "val/loss"])
        ]
        if "sampling/pressure" in epochs:
            charts.append(plots.mean_curves(epochs, "epoch", "epoch", "sampling/pressure", self._colours, log=True))
        if "draws_per_epoch" in (scores := self._results.stacked("per_class")):
            charts.append(plots.draws_by_class(self._class_means(scores, "draws_per_epoch"), self._colours))
        text = "Bands are the runs' range, and a dotted line is the mean end of a warm-up. Draws are at the best epoch."
        yield Section("Training", text, [], charts)

    def _cost(self) -> Iterator[Section]:
        table = self._results.summary(["fit_seconds", "peak_megabytes", "best_epoch"], digits=1)
        yield Section("Time and memory", "A method that only adjusts another's model has that model's cost.", [table])

    def _hard_examples(self) -> Iterator[Section]:
        if (examples := self._results.stacked("hard_examples")).empty:
            return
        method, replicate = examples.iloc[0][["method", "replicate"]]
        own = examples[(examples["method"] == method) & (examples["replicate"] == replicate)]
        source = f"From the prediction history of {method}, {replicate}. Its hard_examples.csv has more."
        for kind, title, hint in (
            ("flips", "Examples that flip most", ""),
            ("always wrong", "Always the same wrong label", " These are often mislabelled."),
        ):
            if not (rows := own[own["kind"] == kind][:_MOST_ROWS]).empty:
                columns = (
                    ["id", "label", "predictions"]
                    if rows["id"].equals(rows["input"])
                    else ["id", "input", "label", "predictions"]
                )
                yield Section(title, source + hint, [rows[columns]])

    def _class_means(self, scores: pd.DataFrame, name: str) -> pd.DataFrame:
        means = scores.groupby(["class", "method"])[name].mean().unstack("method")
        order = [*self._counts.index, *means.index.difference(self._counts.index)]
        return means.reindex(index=order, columns=[method for method in self._colours if method in means])


def _reliability_curve(confidence: pd.Series, is_right: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    counts, confidences, hits = reliability(
        torch.tensor(confidence.to_numpy(float)), torch.tensor(is_right.to_numpy())
    ).numpy()
    enough = counts >= min(10, counts.max())
    return confidences[enough] / counts[enough], hits[enough] / counts[enough]
