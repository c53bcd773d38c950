import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics as sklearn
from torch.nn import functional as F
from torchmetrics.functional.classification import multiclass_calibration_error

from lightning_imbalance import ImbalanceError, nn
from lightning_imbalance.functional.decisions import fit_threshold
from lightning_imbalance.metrics.decisions import binary_scores, probability_scores
from lightning_imbalance.reports.intervals import score_intervals

NATURAL, MEANS = torch.tensor([0.9, 0.08, 0.02]), torch.tensor([0.0, 1.5, 3.0])


def posterior(x, prior):
    return (prior.log() - (x[:, None] - MEANS) ** 2 / 2).softmax(1)


def sample(size, prior=NATURAL):
    labels = torch.multinomial(prior, size, replacement=True)
    return MEANS[labels] + torch.randn(size), labels


class Rebalanced(torch.nn.Module):
    """The best model for equal classes, made overconfident."""

    def forward(self, x):
        return 2.5 * posterior(x, torch.ones(3)).log()


@pytest.mark.parametrize("validation_prior", [NATURAL, torch.ones(3)], ids=["natural", "balanced"])
def test_calibration_recovers_the_true_probabilities(validation_prior):
    model = nn.WithDecisionRule(Rebalanced(), 3).fit([sample(20_000, validation_prior)], 1000 * NATURAL)
    x, deployed = torch.linspace(-2, 4, 50), torch.tensor([0.2, 0.3, 0.5])
    torch.testing.assert_close(model(x).probabilities, posterior(x, NATURAL), atol=0.04, rtol=0)
    torch.testing.assert_close(model(x, 10 * deployed).probabilities, posterior(x, deployed), atol=0.04, rtol=0)
    assert torch.equal(model(x, deployed).classes, Rebalanced()(x).argmax(1))


def test_a_known_prior_is_undone_without_any_data():
    rule, x, drawn = nn.DecisionRule(3), torch.randn(20), torch.tensor([0.5, 0.3, 0.2])
    rule.set_priors(1000 * NATURAL, 77 * drawn)
    torch.testing.assert_close(rule.log_probabilities(posterior(x, drawn).log()).exp(), posterior(x, NATURAL))


def test_a_few_separable_examples_do_not_make_it_certain():
    rule = nn.DecisionRule(2)
    rule.calibrate(torch.tensor([[1.0, 0], [0, 1]] * 10), torch.tensor([0, 1] * 10))
    assert 0.8 < rule.log_probabilities(torch.tensor([[1.0, 0]])).exp()[0, 0] < 0.96


def test_little_validation_data_leaves_good_probabilities_good():
    (x, labels), rises = sample(5000), []
    for _ in range(30):
        rule, (few, own) = nn.DecisionRule(3), sample(51)
        rule.set_priors(NATURAL * 1000, NATURAL * 1000)
        rule.calibrate(posterior(few, NATURAL).log(), own)
        before = posterior(x, NATURAL).log()
        rises.append(float(F.nll_loss(rule.log_probabilities(before), labels) - F.nll_loss(before, labels)))
    assert np.mean(rises) < 0.004 and np.median(rises) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("ending", [torch.nn.Sigmoid(), torch.nn.Softmax(1)])
def test_a_model_that_gives_probabilities_is_refused(ending):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1 + isinstance(ending, torch.nn.Softmax)), ending)
    with pytest.raises(ImbalanceError, match="gives probabilities"):
        nn.WithDecisionRule(model, 2).fit([(torch.randn(40, 1), torch.arange(40) % 2)], [30, 10])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("target", "value"), [("sensitivity", 0.9), ("specificity", 0.95), ("precision", 0.6)])
def test_the_threshold_meets_its_target_and_gives_up_the_least(seed, target, value):
    torch.manual_seed(seed)
    positive = torch.rand(120) < 0.25
    scores = (torch.randn(120) + 1.5 * positive).round(decimals=1)
    rate, other = {"sensitivity": ("sensitivity", "specificity"), "specificity": ("specificity", "sensitivity")}.get(
        target, ("ppv", "sensitivity")
    )
    options = [binary_scores(scores > edge, positive) for edge in torch.arange(-5.05, 6, 0.1)]
    chosen = binary_scores(scores > fit_threshold(scores, positive, target, value), positive)
    assert chosen[rate] >= value
    assert chosen[other] == max(option[other] for option in options if option[rate] >= value)


def test_the_wrapper_carries_its_threshold_in_its_state():
    x, labels = sample(400, torch.tensor([0.8, 0, 0.2]))
    batch, make = (x[:, None], labels // 2), lambda: nn.WithDecisionRule(torch.nn.Linear(1, 1), 2)
    model = make()
    model.model.weight.data.fill_(1)
    (served := make()).load_state_dict(model.fit([batch], [800, 200], ("sensitivity", 0.99)).state_dict())
    probabilities, classes = served(batch[0])
    assert sklearn.recall_score(batch[1], classes) >= 0.99 and classes.float().mean() < 0.7
    assert torch.equal(classes == 1, probabilities[:, 1] > served.rule.threshold(1))
    with pytest.raises(ImbalanceError, match="both positives and negatives"):
        model.fit([(batch[0], 0 * labels)], [800, 200], ("sensitivity", 0.99))


def test_scores_agree_with_the_usual_tools():
    logits, labels = torch.randn(300, 2), torch.randint(2, (300,))
    probabilities, called = logits.softmax(1), logits.argmax(1)
    expected = [sklearn.log_loss(labels, probabilities), multiclass_calibration_error(probabilities, labels, 2).item()]
    assert list(probability_scores(logits.log_softmax(1), labels).values()) == pytest.approx(expected, abs=1e-6)
    scores = binary_scores(called == 1, labels == 1)
    (npv, ppv), (specificity, sensitivity), _, _ = sklearn.precision_recall_fscore_support(labels, called, average=None)
    tn, fp, fn, tp = sklearn.confusion_matrix(labels, called).ravel()
    assert list(scores.values()) == pytest.approx([sensitivity, specificity, ppv, npv, tp, fp, fn, tn])


def test_intervals_are_resampled_by_group():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"label": "yes", "prediction": rng.choice(["yes", "no"], 200, p=[0.8, 0.2]), "group": ""})
    exact = binomtest(int((table["prediction"] == "yes").sum()), 200).proportion_ci(method="wilson")
    assert score_intervals(table)["accuracy"] == pytest.approx(list(exact), abs=0.015)
    copies = pd.concat([table.assign(group=table.index.astype(str))] * 9)  # nine times the rows, and no more evidence
    assert score_intervals(copies)["accuracy"] == pytest.approx(list(exact), abs=0.015)
    assert np.ptp(score_intervals(copies.assign(group=""))["accuracy"]) < 0.4 * np.ptp(exact)
