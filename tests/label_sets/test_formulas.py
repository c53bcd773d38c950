import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn
from torch.nn import functional as F

import lightning_imbalance as li
from lightning_imbalance.callbacks.sampling import history
from lightning_imbalance.core.label_set_rule import LabelSetRule
from lightning_imbalance.core.plan import Sharding
from lightning_imbalance.core.targets import Targets
from lightning_imbalance.functional.history import EMPTY
from lightning_imbalance.functional.label_sets import pack_sets, set_uncertainty, unpack_sets
from lightning_imbalance.functional.thresholds import tune_thresholds
from lightning_imbalance.integration.predictions import EpochPredictions
from lightning_imbalance.nn.label_set_losses import BinaryFocalLoss
from tests import reference, tiny


def targets_of(table):
    return Targets(torch.arange(len(table)), pack_sets(table), num_labels=table.shape[1])


@pytest.mark.parametrize("width", [2, 15, 16, 47])
def test_packing_counting_and_repeat_factors(width):
    table = torch.rand(200, width) < torch.linspace(0.02, 0.3, width)
    targets, counts = targets_of(table), table.sum(0).tolist()
    assert unpack_sets(targets.labels, width).equal(table) and targets.class_counts.tolist() == counts
    commonest = max(*counts, int((~table.any(1)).sum()))
    factors = [max([(commonest / counts[c]) ** 0.5 for c in row.nonzero()], default=1) for row in table]
    assert targets.prior_probabilities(0.5).tolist() == pytest.approx(np.divide(factors, sum(factors)))


@pytest.mark.parametrize("count_correct", [False, True])
def test_uncertainty_is_that_of_the_least_certain_label(count_correct):
    labels, predicted = torch.rand(30, 20) < 0.2, torch.rand(5, 30, 20) < 0.05
    packed, empty = pack_sets(predicted), torch.randint(5, (30,))
    packed[torch.arange(5)[:, None] < empty] = EMPTY
    expected = [
        max(
            reference.uncertainty(
                predicted[first:, row, c].tolist(), None if count_correct else bool(labels[row, c]), 2
            )
            for c in range(20)
        )
        for row, first in enumerate(empty)
    ]
    assert set_uncertainty(packed, pack_sets(labels), count_correct).tolist() == pytest.approx(expected)


def test_the_history_keeps_only_the_slots_that_fit(monkeypatch):
    targets, kept = targets_of(torch.rand(100, 1000) < 0.01), li.PredictionHistory()
    monkeypatch.setattr(history, "_MOST_BYTES_OF_SETS", history._MOST_BYTES_OF_SETS // 10_000)  # as the rows are
    for _ in range(12):
        recorded = EpochPredictions(targets, torch.arange(100), Sharding(100), track_confidence=False)
        recorded.add(0, logits := torch.randn(100, 1000), None)
        recorded.gather(tiny.trainer())
        kept.add(recorded, None)
    assert len(kept.predictions) == 8 and unpack_sets(kept.predictions[-1], 1000).equal(logits > 0)


@pytest.mark.filterwarnings("ignore:.*(ill-defined|No positive class)")
def test_scores_match_scikit_learn():
    labels = torch.rand(300, 5) < torch.tensor([0.5, 0.2, 0.05, 0.02, 0])
    logits = (torch.randn(300, 5) + 2 * labels - torch.tensor([1, 1, 2, 3, 9])).round(decimals=1)
    metric = li.metrics.LabelSetScores(list("abcde"))
    for batch in zip(logits.split(64), labels.split(64), strict=True):
        metric.update(*batch)
    assert metric.scores().overall == pytest.approx(
        {
            "accuracy": sklearn.accuracy_score(labels, logits > 0),
            "balanced_accuracy": sklearn.roc_auc_score(labels[:, :4], logits[:, :4] > 0),
            "macro_f1": sklearn.f1_score(labels, logits > 0, average="macro"),
            "micro_f1": sklearn.f1_score(labels, logits > 0, average="micro"),
            "macro_auroc": sklearn.roc_auc_score(labels[:, :4], logits[:, :4]),
            "macro_average_precision": sklearn.average_precision_score(labels, logits),
        }
    )


def calibrated_model(size, shares):
    labels = torch.rand(size, len(shares)) < shares
    return 2 * (torch.randn(labels.shape) + 2 * labels) - 2 + shares.logit(), labels


def test_thresholds_follow_each_label_where_it_has_positives_and_the_others_where_not():
    shares = torch.tensor([0.3, 0.2, 0.1, 0.1, 0.05, 0.0003])
    logits, labels = calibrated_model(10_000, shares)
    plain, _ = tune_thresholds(logits, labels, 0 * shares, shares.logit(), "macro_f1")
    best = [sklearn.f1_score(labels[:, c], logits[:, c] + plain[c] > 0) for c in range(5)]
    assert (-plain[:5]).sigmoid().tolist() == pytest.approx([f1 / 2 for f1 in best], abs=0.08)  # Lipton et al., 2014
    moved, _ = tune_thresholds(logits + 2 * torch.eye(6)[[0, 5]].sum(0), labels, 0 * shares, shares.logit(), "macro_f1")
    assert plain[0] - moved[0] > 1.5 and abs(plain[5] - moved[5]) < 1


def test_calibration_undoes_a_known_distortion():
    logits, labels = calibrated_model(8000, torch.tensor([0.3, 0.1, 0.03]))
    rule = LabelSetRule(3)
    rule.calibrate(distorted := 2 * logits + torch.tensor([1.0, 2, -1]), labels)
    assert (rule.log_probabilities(distorted).exp() - logits.sigmoid()).abs().mean() < 0.01


def test_the_losses_follow_their_papers():
    logits, labels = 3 * torch.randn(12, 4), torch.rand(12, 4) < 0.3
    counts, pairs = [50, 20, 5, 2], [(row, c) for row in range(12) for c in range(4)]

    def asymmetric(row, c):
        p = float(logits[row, c].sigmoid())
        return -math.log(p) if labels[row, c] else -((q := max(p - 0.05, 0)) ** 4) * math.log(1 - q)

    def balanced(row, c):
        own = sum(1 / counts[j] for j in range(4) if labels[row, j])
        weight = 0.1 + (1 / (1 + math.exp(-10 * (1 / counts[c] / own - 0.2))) if own else 1)
        z = float(logits[row, c]) - 0.05 * math.log(100 / counts[c] - 1)
        return weight * (math.log1p(math.exp(-z)) if labels[row, c] else math.log1p(math.exp(2 * z)) / 2)

    (loss := li.nn.DistributionBalancedLoss(4)).set_class_counts(torch.tensor([[100 - n for n in counts], counts]))
    for ours, theirs in ((li.nn.AsymmetricLoss(4), asymmetric), (loss, balanced)):
        assert float(ours(logits, labels)) == pytest.approx(np.mean([theirs(*pair) for pair in pairs]), rel=1e-4)
    plain = F.binary_cross_entropy_with_logits(logits, labels.float())
    torch.testing.assert_close(BinaryFocalLoss(4, gamma=0)(logits, labels), plain)
