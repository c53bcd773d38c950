import statistics
from collections import Counter
from functools import partial

import pytest
import torch
from sklearn.metrics import f1_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

import lightning_imbalance as li
from lightning_imbalance.callbacks.coordinator import run_of
from tests import reference, tiny
from tests.label_sets.toys import Tagger, examples, loader, run
from tests.sampling import resuming
from tests.sampling.toys import METHODS

X, Y = examples(91)
WEIGHTED = partial(F.binary_cross_entropy_with_logits, pos_weight=torch.tensor([1.0, 4, 16]))


def fit(callback, module, train=None, **settings):
    train = loader(91) if train is None else DataLoader(train, 16)
    (trainer := tiny.trainer(callback, **{"max_epochs": 1, **settings})).fit(module, train, train)
    return run_of(trainer)


@pytest.mark.parametrize(
    "options",
    [{}, {"loss": F.binary_cross_entropy, "last": nn.Sigmoid}, {"bias": False}, {"loss": li.nn.AsymmetricLoss(3)}],
    ids=["logits", "sigmoid", "no bias", "asymmetric"],
)
def test_the_weights_alone_decide_better(options):
    scores, (x, y) = [], examples(4000, 2)
    for callbacks in ([], [li.Rebalance()]):
        torch.manual_seed(0)
        trainer = tiny.trainer(*callbacks, max_epochs=5)
        trainer.fit(module := Tagger(**options), loader(1000, 0, 50), loader(1500, 1, 500))
        scores.append(f1_score(y, module.net[:3](x[:, 1:]) > 0, average="macro"))
    assert scores[1] > scores[0] + 0.03 and scores[1] > 0.5
    decided = module.net[:3](examples(1500, 1)[0][:, 1:]) > 0
    validated = float(trainer.callback_metrics["rebalance/val_macro_f1"])
    assert f1_score(examples(1500, 1)[1], decided, average="macro") == pytest.approx(validated, abs=0.03)


def test_sabi_draws_by_each_rows_least_certain_label_and_its_rarest():
    fit(li.SABI(warmup_epochs=2), module := Tagger(), max_epochs=3)
    histories = [[own for e in (0, 1) for seen, own, _ in module.seen[e] if seen == row] for row in range(91)]
    doubts = [
        max(reference.uncertainty([slot[c] for slot in history], bool(Y[row, c]), 2) for c in range(3))
        for row, history in enumerate(histories)
    ]
    counts = Y.sum(0).tolist()
    sizes = [min([counts[c] for c in row.nonzero()], default=max(*counts, int((Y.sum(1) == 0).sum()))) for row in Y]
    gini = sum(abs(a - b) for a in counts for b in counts) / (2 * 9 * statistics.fmean(counts))
    drawn = Counter(row for row, _, _ in module.seen[2])
    for row, (doubt, size) in enumerate(zip(reference.sab(doubts, 100), sizes, strict=True)):
        assert abs(drawn[row] - 91 * ((1 - gini) * doubt + gini / size / sum(1 / n for n in sizes))) < 1
    assert max(doubts) > 0


@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_run_ends_as_an_unbroken_one(method):
    unbroken = run(method, *resuming.savers("saved"))
    for name in ("end-1", "step-2-2"):
        resuming.assert_same_ending(run(method, seed=9, ckpt_path=f"saved/{name}.ckpt"), unbroken)


class Stored(list):
    labels = Y.numpy()


class Misleading(list):
    labels = Y.flip(1).numpy()


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(X, Y.bool()),
        TensorDataset(X, torch.ones(91, 5), Y.long()),
        ConcatDataset([TensorDataset(X[:1], Y[:1]), TensorDataset(X[1:], Y[1:])]),
        [{"x": x, "labels": y.numpy()} for x, y in zip(X, Y, strict=True)],
        Stored(zip(X, Y, strict=True)),
        Misleading(zip(X, Y, strict=True)),
    ],
    ids=["booleans", "with a mask", "joined", "dicts", "stored", "stored otherwise"],
)
def test_the_labels_are_found(dataset):
    assert fit(li.SABI(warmup_epochs=1, source="refresh"), Tagger(), dataset).plan.examples.as_served.equal(Y.bool())


def test_pos_weight_is_measured_and_not_doubled():
    assert fit(li.Rebalance(), Tagger(WEIGHTED)).adapter.loss_weights.tolist() == pytest.approx([1, 4, 16], rel=0.01)
    with pytest.raises(li.ImbalanceError, match="has class weights"):
        fit(li.WeightedSampling(), Tagger(WEIGHTED))


def test_what_only_looks_multi_label():
    assert not fit(
        li.Rebalance(), Tagger(F.cross_entropy), TensorDataset(X, F.one_hot(Y.argmax(1)))
    ).adapter.multi_label
    for loss in (F.cross_entropy, F.mse_loss):
        with pytest.raises(li.ImbalanceError, match="does not judge each of them by itself"):
            fit(li.Rebalance(), Tagger(loss))
    with pytest.raises(li.ImbalanceError, match="soft"):
        fit(li.Rebalance(), Tagger(), TensorDataset(X, 0.9 * Y + 0.05))


@pytest.mark.parametrize("strategy", ["entropy", "margin", "ddsud"])
def test_simulated_active_learning(strategy):
    loop = li.ActiveLearningLoop(strategy, initial=20, step=10, budget=40, test_loader=loader(50, 2))
    fit(loop, module := Tagger())
    assert {row for row, _, _ in module.seen[2]} == set(loop.picks[:, 1].tolist()) and len(loop.picks) == 40
    assert loop.rounds[-1]["labelled/0"] == Y[loop.picks[:, 1], 0].sum() and "test/micro_f1" in loop.rounds[-1]
