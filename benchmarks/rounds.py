"""A round of ``frugal`` on a large pool's features, against fitting and margin sampling with scikit-learn."""

import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F

from benchmarks import workloads
from benchmarks.timing import compare, timed
from lightning_imbalance.active.light_head import LightHead, cross_validated
from lightning_imbalance.active.on_features import PoolView, RareBorders

POOL, LABELLED, CLASSES = 100_000, 1000, 100


def run(options):
    torch.manual_seed(0)
    labels = workloads.long_tailed_labels(POOL, CLASSES)[torch.randperm(POOL)]
    features = F.normalize(torch.randn(CLASSES, 384)[labels] + 3 * torch.randn(POOL, 384))
    known, rest = (features[:LABELLED], labels[:LABELLED]), features[LABELLED:]

    def ours():
        head, counts = LightHead.fit(*known, CLASSES), known[1].bincount(minlength=CLASSES).float()
        cross_validated(*known, CLASSES)
        head.decide(features), head.decide(features)  # for the agreement with the last round
        RareBorders().select(PoolView(rest.clone(), rest.clone(), known[0], head, counts, torch.Generator()), 100)

    def theirs():
        probabilities = LogisticRegression(alpha=0.02, class_weight="balanced").fit(*known).predict_proba(rest)
        probabilities.sort(axis=1)
        (probabilities[:, -1] - probabilities[:, -2]).argsort()

    what = f"A round of `frugal`: {POOL:,} items, {CLASSES} classes, {LABELLED:,} labels"
    yield compare(what, "margin sampling with scikit-learn", timed(ours), timed(theirs), 3, "time")
