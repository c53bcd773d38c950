"""Resamples test rows, to show the test set's own noise. The spread over seeds leaves that out."""

import json
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from sklearn.preprocessing import MultiLabelBinarizer

Scorer = Callable[[np.ndarray], dict[str, np.ndarray]]
"""Gives each score for each column of a ``(rows, resamples)`` table of the times that a row is counted."""

RESAMPLES = 1000
_WEIGHTS_AT_ONCE = 2_000_000


def score_intervals(predictions: pd.DataFrame, positive: str | None = None) -> dict[str, list[float]]:
    """Give 95% percentile intervals from a table of test predictions, resampling whole groups where it has them."""
    units = pd.factorize(unit_names(predictions))[0]
    if not units.max():
        return {}
    scorer = scorer_of(predictions, positive)
    parts = [scorer(weights[units]) for weights in resamples(units.max() + 1)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a resample may lack a class, which leaves some scores undefined
        bounds = {
            name: np.nanpercentile(np.concatenate([own[name] for own in parts]), [2.5, 97.5]) for name in parts[0]
        }
    return {name: pair.tolist() for name, pair in bounds.items() if np.isfinite(pair).all()}


def unit_names(predictions: pd.DataFrame) -> pd.Series:
    """Name what each row is resampled with: its group, or else only itself."""
    ids = predictions["id"].astype(str) if "id" in predictions else pd.Series("", predictions.index)
    alone = "row " + ids + " " + ids.groupby(ids).cumcount().astype(str)
    return alone.where(predictions["group"] == "", "group " + predictions["group"].astype(str))


def resamples(count: int, total: int = RESAMPLES) -> Iterator[np.ndarray]:
    """Give the times that each of ``count`` units is drawn in each resample, a few resamples at a time."""
    rng, step = np.random.default_rng(0), max(_WEIGHTS_AT_ONCE // count, 1)
    for start in range(0, total, step):
        size = min(step, total - start)
        cells = rng.integers(count, size=(count, size)) * size + np.arange(size)
        yield np.bincount(cells.ravel(), minlength=count * size).reshape(count, size).astype(np.float32)


def scorer_of(predictions: pd.DataFrame, positive: str | None = None) -> Scorer:
    """Give the scorer for a table of predictions, whatever its task."""
    if "true_spans" in predictions:
        return _span_scorer(predictions)
    return _set_scorer(predictions) if "predictions" in predictions else _class_scorer(predictions, positive)


def _class_scorer(predictions: pd.DataFrame, positive: str | None) -> Scorer:
    ids, names = pd.factorize(pd.concat([predictions["label"], predictions["prediction"]]))
    size = len(predictions)
    truth, predicted = (
        csr_array((np.ones(size), (own, np.arange(size))), (len(names), size)) for own in ids.reshape(2, -1)
    )
    tables = truth, predicted, truth * predicted

    @np.errstate(invalid="ignore")
    def scores(weights: np.ndarray) -> dict[str, np.ndarray]:
        support, called, hits = (table @ weights for table in tables)
        result = {
            "accuracy": hits.sum(0) / support.sum(0),
            "balanced_accuracy": _mean_of_defined(hits, support),
            "macro_f1": _mean_of_defined(2 * hits, support + called),
        }
        if positive in names:
            own = names.get_loc(positive)
            rest = [table.sum(0) - table[own] for table in (support, called, hits)]
            result |= {"sensitivity": hits[own] / support[own], "specificity": rest[2] / rest[0]}
            result |= {"ppv": hits[own] / called[own], "npv": rest[2] / rest[1]}
            ranked = predictions[f"p({positive})"].fillna(0).to_numpy()
            result["auprc"] = _average_precision(ranked, ids[:size] == own, weights)
        return result

    return scores


def _set_scorer(predictions: pd.DataFrame) -> Scorer:
    sets = [predictions[name].map(json.loads) for name in ("label", "predictions")]
    names = [name[2:-1] for name in predictions.columns if name.startswith("p(")] or None
    encoder = MultiLabelBinarizer(classes=names, sparse_output=True).fit(pd.concat(sets))
    truth, predicted = (csr_array(encoder.transform(own)).T for own in sets)
    both, common = truth + predicted, 2 * truth * predicted

    def scores(weights: np.ndarray) -> dict[str, np.ndarray]:
        totals, hits = both @ weights, common @ weights
        return {"macro_f1": (hits / totals.clip(min=1)).mean(0), "micro_f1": hits.sum(0) / totals.sum(0).clip(min=1)}

    return scores


def _span_scorer(predictions: pd.DataFrame) -> Scorer:
    counts = predictions[["true_spans", "predicted_spans", "matched_spans"]].to_numpy(float).T

    @np.errstate(invalid="ignore")
    def scores(weights: np.ndarray) -> dict[str, np.ndarray]:
        true, predicted, hits = counts @ weights
        return {
            "span_precision": hits / predicted,
            "span_recall": hits / true,
            "span_f1": 2 * hits / (true + predicted),
        }

    return scores


def _mean_of_defined(counts: np.ndarray, totals: np.ndarray) -> np.ndarray:
    return (counts / totals.clip(min=1)).sum(0) / (totals > 0).sum(0)


def _average_precision(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    order = np.argsort(-scores)
    last_of_ties = np.flatnonzero(np.diff(scores[order], append=-1))
    called, hits = (own[order].cumsum(0)[last_of_ties] for own in (weights, weights * is_positive[:, None]))
    return (np.diff(hits, axis=0, prepend=0) * hits / called.clip(min=1)).sum(0) / hits[-1]
