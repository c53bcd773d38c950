"""Bootstrap intervals of test scores, which show the test set's own noise. The spread over seeds leaves that out."""

import json
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from scipy.stats import bootstrap
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import MultiLabelBinarizer

from lightning_imbalance.metrics.decisions import binary_scores
from lightning_imbalance.metrics.scores import precision_recall_f1

Scorer = Callable[[np.ndarray], dict[str, float]]
"""Gives scores from the number of times that each example is counted."""

RESAMPLES = 1000


def score_intervals(predictions: pd.DataFrame, positive: str | None = None) -> dict[str, list[float]]:
    """Give 95% percentile intervals from a table of test predictions, resampling whole groups where it has them."""
    if "predictions" in predictions:
        scorer = _set_scorer(predictions)
    else:
        scorer = _span_scorer(predictions) if "true_spans" in predictions else _class_scorer(predictions, positive)
    groups = pd.factorize(predictions["group"].replace("", None))[0]
    alone = groups < 0
    groups[alone] = groups.max() + 1 + np.arange(alone.sum())
    if (count := groups.max() + 1) < 2:
        return {}

    def statistic(drawn: np.ndarray) -> list[float]:
        return list(scorer(np.bincount(drawn, minlength=count)[groups].astype(float)).values())

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a resample may lack a class, which leaves some scores undefined
        resampled = bootstrap(
            [np.arange(count)], statistic, n_resamples=RESAMPLES, vectorized=False, method="percentile", batch=16, rng=0
        )
        bounds = np.nanpercentile(resampled.bootstrap_distribution, [2.5, 97.5], axis=-1).T
    names = scorer(np.ones(len(groups)))
    return {name: pair.tolist() for name, pair in zip(names, bounds, strict=True) if np.isfinite(pair).all()}


def _class_scorer(predictions: pd.DataFrame, positive: str | None) -> Scorer:
    ids, names = pd.factorize(pd.concat([predictions["label"], predictions["prediction"]]))
    labels, predicted = ids.reshape(2, -1)
    called, is_positive = (torch.tensor((predictions[name] == positive).to_numpy()) for name in ("prediction", "label"))

    def scores(weights: np.ndarray) -> dict[str, float]:
        counted = ((labels, weights), (predicted, weights), (labels, weights * (labels == predicted)))
        totals = torch.tensor(np.array([np.bincount(classes, counts, len(names)) for classes, counts in counted]))
        _, recall, f1 = precision_recall_f1(totals)
        overall = {
            "accuracy": totals[2].sum() / totals[0].sum(),
            "balanced_accuracy": recall.nanmean(),
            "macro_f1": f1.nanmean(),
        }
        result = {name: float(value) for name, value in overall.items()}
        if positive is not None:
            rates = binary_scores(called, is_positive, torch.from_numpy(weights))
            result |= {name: rates[name] for name in ("sensitivity", "specificity", "ppv", "npv")}
            ranked = predictions[f"p({positive})"].fillna(0).to_numpy()
            result["auprc"] = average_precision_score(is_positive.numpy(), ranked, sample_weight=weights)
        return result

    return scores


def _set_scorer(predictions: pd.DataFrame) -> Scorer:
    sets = [predictions[name].map(json.loads) for name in ("label", "predictions")]
    names = [name[2:-1] for name in predictions.filter(regex=r"^p\(")] or None
    encoder = MultiLabelBinarizer(classes=names, sparse_output=True).fit(pd.concat(sets))
    truth, predicted = map(encoder.transform, sets)
    tables = [table.T for table in (truth, predicted, truth.multiply(predicted))]

    def scores(weights: np.ndarray) -> dict[str, float]:
        totals = torch.tensor(np.array([table @ weights for table in tables]))
        macro, micro = (precision_recall_f1(own)[2].nan_to_num().mean() for own in (totals, totals.sum(1)))
        return {"macro_f1": float(macro), "micro_f1": float(micro)}

    return scores


def _span_scorer(predictions: pd.DataFrame) -> Scorer:
    counts = predictions[["true_spans", "predicted_spans", "matched_spans"]].to_numpy(float)

    def scores(weights: np.ndarray) -> dict[str, float]:
        values = precision_recall_f1(torch.from_numpy(weights @ counts))
        return {f"span_{name}": float(value) for name, value in zip(("precision", "recall", "f1"), values, strict=True)}

    return scores
