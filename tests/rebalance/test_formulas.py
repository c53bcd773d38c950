from functools import partial

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import f1_score, recall_score
from torch.nn import functional as F

from lightning_imbalance.functional.class_means import class_mean_head
from lightning_imbalance.functional.offsets import EXPECTED_TAU, objective_scores, tune_offset
from lightning_imbalance.functional.priors import log_prior

COUNTS = torch.tensor([900, 80, 20])
PRIOR = log_prior(COUNTS)


def blobs(counts, width=3, apart=1.5):
    labels = torch.repeat_interleave(torch.as_tensor(counts))
    return torch.randn(len(labels), width) + apart * F.one_hot(labels, width), labels


def tau_of(offset):
    return float(-offset[0] / PRIOR[0])


def test_the_head_is_scikit_learns_shrunk_discriminant_up_to_a_scale():
    features, labels = blobs([50, 50, 50], width=6)
    features = features @ torch.randn(6, 6) + 7

    class Shrunk:
        def fit(self, rows):
            spread = np.cov(rows.T, bias=True)
            self.covariance_ = 0.3 * spread + 0.7 * np.trace(spread) / 6 * np.eye(6)

    expected = LinearDiscriminantAnalysis("lsqr", covariance_estimator=Shrunk()).fit(features.numpy(), labels.numpy())
    ours, theirs = (
        F.linear(features, *class_mean_head(features, labels, 3)),
        expected.decision_function(features.numpy()),
    )
    assert np.corrcoef(ours.diff().flatten(), np.diff(theirs).flatten())[0, 1] > 0.9999


@pytest.mark.parametrize("size", [1e-4, 1.0, 1e3])
def test_the_head_is_finite_and_bounded_for_thin_data(size):
    features, labels = blobs([1, 1, 0, 3], width=20)
    weight, bias = class_mean_head(features * size, labels, 5)
    assert weight.norm(dim=1).mean() <= 3.001 and bias.isfinite().all()
    assert class_mean_head(torch.ones(5, 4), labels, 5)[0].eq(0).all()


@pytest.mark.parametrize("seed", range(5))
def test_scores_match_scikit_learn(seed):
    torch.manual_seed(seed)
    labels, decisions = torch.randint(4, (30,)) * 2, torch.randint(8, (3, 30))
    recall = partial(recall_score, labels=labels.unique())
    for objective, score in (("macro_f1", f1_score), ("balanced_accuracy", recall)):
        expected = [score(labels, row, average="macro") for row in decisions]
        assert objective_scores(decisions, labels, 8, objective).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("taught", [0.0, 1.0, 2.0])
def test_with_much_data_tau_takes_off_the_prior_that_the_logits_hold(taught):
    features, labels = blobs(COUNTS * 60)
    offset, _ = tune_offset(1.5 * features + taught * PRIOR, labels, torch.zeros(3), PRIOR, "balanced_accuracy")
    assert tau_of(offset) == pytest.approx(taught, abs=0.15)


def test_f1_asks_for_less_than_balanced_accuracy():
    features, labels = blobs(COUNTS * 20)
    taus = [tau_of(tune_offset(1.5 * features + PRIOR, labels, torch.zeros(3), PRIOR, o)[0]) for o in EXPECTED_TAU]
    assert 0 < taus[0] < taus[1] - 0.3


def test_thin_data_leaves_tau_nearer_to_the_expected():
    def moved(counts):
        features, labels = blobs(counts)
        return (
            tau_of(tune_offset(1.5 * features + 2.5 * PRIOR, labels, torch.zeros(3), PRIOR, "balanced_accuracy")[0]) - 1
        )

    assert moved([100, 0, 0]) == pytest.approx(0, abs=1e-6)
    assert np.mean([moved([900, 1, 1]) for _ in range(10)]) < 0.7 < 1.3 < moved([900, 300, 300])


def test_a_cross_fitted_decision_does_not_depend_on_its_own_fold():
    features, labels = blobs([40, 10, 5])
    logits, others = features + PRIOR, (torch.arange(55) % 5 == 0) & (torch.arange(55) > 0)
    decided = set()
    for _ in range(20):
        logits[others] = 5 * torch.randn(10, 3)
        decided.add(int(tune_offset(logits, labels, torch.zeros(3), PRIOR, "macro_f1")[1][0]))
    held_out = torch.arange(55) % 5 == 0
    offset, _ = tune_offset(logits[~held_out], labels[~held_out], torch.zeros(3), PRIOR, "macro_f1")
    decisions = tune_offset(logits, labels, torch.zeros(3), PRIOR, "macro_f1")[1]
    assert len(decided) == 1 and torch.equal(decisions[held_out], (logits + offset).argmax(1)[held_out])
