import math

import numpy as np
import pytest
import torch
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn

from lightning_imbalance.functional.priors import frequency_groups
from lightning_imbalance.metrics import ClassificationScores, Scores, SpanScores
from lightning_imbalance.metrics.pre_classifier import add_pre_classifier_scores

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("num_classes", "absent"), [(2, []), (6, []), (6, [1, 4]), (40, [0, 39])])
def test_classification_agrees_with_scikit_learn(seed, num_classes, absent):
    torch.manual_seed(seed)
    weights = (1 / torch.arange(1.0, num_classes + 1)).index_fill(0, torch.tensor(absent, dtype=torch.long), 0)
    labels = torch.multinomial(weights, 150, replacement=True)
    logits = (torch.randn(150, num_classes) + 2 * torch.nn.functional.one_hot(labels, num_classes)).round()  # with ties
    logits[:, absent[:1]] = -9  # one absent class is never predicted, and the other is
    metric = ClassificationScores([str(label) for label in range(num_classes)])
    for part in torch.arange(150).split(64):
        metric.update(logits[part], labels[part])
    scores = metric.scores(weights)
    truth, predicted, probabilities = labels.numpy(), logits.argmax(1).numpy(), logits.softmax(1).numpy()
    present, everything = np.unique(truth), list(range(num_classes))
    f1 = sklearn.f1_score(truth, predicted, labels=everything, average=None, zero_division=np.nan)
    expected = {
        "accuracy": sklearn.accuracy_score(truth, predicted),
        "balanced_accuracy": sklearn.balanced_accuracy_score(truth, predicted),
        "macro_f1": sklearn.f1_score(truth, predicted, average="macro"),
        "macro_auroc": np.mean([sklearn.roc_auc_score(truth == c, probabilities[:, c]) for c in present]),
        "macro_average_precision": np.mean(
            [sklearn.average_precision_score(truth == c, probabilities[:, c]) for c in present]
        ),
        **{
            f"{name}_f1": np.nanmean(f1[group.tolist()])
            for name, group in frequency_groups(weights).items()
            if len(group)
        },
    }
    assert scores.overall == pytest.approx(expected, nan_ok=True)
    (negatives, false_alarms), (misses, hits) = sklearn.multilabel_confusion_matrix(
        truth, predicted, labels=everything
    ).transpose(1, 2, 0)
    assert scores.per_class["support"] == (misses + hits).tolist()
    with np.errstate(invalid="ignore"):
        assert scores.per_class["sensitivity"] == pytest.approx(hits / (misses + hits), nan_ok=True)
    assert scores.per_class["specificity"] == pytest.approx(negatives / (negatives + false_alarms))


def test_auroc_is_undefined_with_a_single_class():
    metric = ClassificationScores(["a", "b"])
    metric.update(torch.randn(4, 2), torch.zeros(4, dtype=torch.long))
    assert math.isnan(metric.scores().overall["macro_auroc"])


def test_head_body_and_tail_are_the_papers():
    groups = frequency_groups(torch.arange(152))
    assert [len(group) for group in groups.values()] == [30, 92, 30]
    assert groups["head"].min() == 122 and groups["tail"].max() == 29


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_spans_agree_with_seqeval(seed, prefixes):
    torch.manual_seed(seed)
    names = ["O", *(f"{prefix}-{kind}" for kind in ("A", "B-x", "C", "unused") for prefix in prefixes)]
    truth = torch.randint(1 + 2 * len(prefixes), (30, 12))
    predicted = truth.where(torch.rand(30, 12) < 0.7, torch.randint(1 + 3 * len(prefixes), (30, 12)))
    mask = torch.arange(12) < torch.randint(1, 13, (30, 1))
    metric = SpanScores(names)
    metric.update(predicted, truth.where(mask, -100))
    gold, found = (
        [[names[tag] for tag in row[real]] for row, real in zip(tags, mask, strict=True)] for tags in (truth, predicted)
    )
    report, scores = seqeval.classification_report(gold, found, output_dict=True), metric.scores()
    for ours, theirs in {"precision": "precision", "recall": "recall", "f1": "f1-score"}.items():
        assert scores.overall[f"span_{ours}"] == pytest.approx(report["micro avg"][theirs])
        assert scores.overall[f"macro_span_{ours}"] == pytest.approx(report["macro avg"][theirs])
        assert np.nan_to_num(scores.per_class[ours][:3]) == pytest.approx(
            [report[k][theirs] for k in ("A", "B-x", "C")]
        )


def test_pre_classifier_scores():
    from torchmetrics.functional.classification import multiclass_calibration_error

    probabilities, labels, weights = torch.randn(200, 4).softmax(1), torch.randint(4, (200,)), torch.rand(4)
    add_pre_classifier_scores(scores := Scores({}, {}), probabilities, labels, weights)
    assert list(scores.overall.values()) == pytest.approx(
        [
            sklearn.accuracy_score(labels, probabilities.argmax(1)),
            multiclass_calibration_error(probabilities, labels, 4).item(),
        ]
    )
    errors = [float((probabilities[labels == c] @ weights).mean() - weights[c]) for c in range(4)]
    assert scores.per_class["weight_error"] == pytest.approx(errors, abs=1e-6)
