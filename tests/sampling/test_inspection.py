"""The labels are those that the loss receives, and its class weights are measured."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_imbalance as li
from lightning_imbalance.callbacks.coordinator import run_of
from tests.rebalance.models import Net, binary_loss, fit, loaders, mean_recall, mlp, rows

WEIGHTS = torch.tensor([1.0, 4, 9])


def measured(module, data=None, **options):
    sampler = li.WeightedSampling(1, allow_weighted_loss=True, **options)
    return run_of(fit(module, sampler, data=data, max_epochs=1, limit_val_batches=0)).adapter.loss_weights


def shares_drawn(module):
    return (torch.tensor(module.drawn).long().bincount() / len(module.drawn)).tolist()


def focal(logits, y):
    surprise = F.cross_entropy(logits, y, reduction="none")
    return ((1 - (-surprise).exp()) ** 2 * surprise).mean()


def row_weighted(logits, y):
    return (F.cross_entropy(logits, y, reduction="none") * torch.rand(len(y))).mean()


def mixup(logits, y, weights=None):
    return 0.3 * F.cross_entropy(logits, y, weights) + 0.7 * F.cross_entropy(logits, y[torch.randperm(len(y))], weights)


LOSSES = {
    "plain": (F.cross_entropy, torch.ones(3)),
    "smoothed": (lambda logits, y: F.cross_entropy(logits, y, label_smoothing=0.2), torch.ones(3)),
    "focal": (focal, torch.ones(3)),
    "hinge": (F.multi_margin_loss, torch.ones(3)),
    "mixup": (mixup, torch.ones(3)),
    "one against the rest": (lambda logits, y: binary_loss(logits, F.one_hot(y, 3).flatten()), torch.ones(3)),
    "random row weights": (row_weighted, torch.ones(3)),
    "a module": (nn.CrossEntropyLoss(WEIGHTS), WEIGHTS),
    "summed": (lambda logits, y: F.cross_entropy(logits, y, WEIGHTS, reduction="sum"), WEIGHTS),
    "by hand": (lambda logits, y: -(WEIGHTS[y] * logits.log_softmax(1)[range(len(y)), y]).mean(), WEIGHTS),
    "logit-adjusted": (lambda logits, y: F.cross_entropy(logits - WEIGHTS.log(), y), WEIGHTS),
    "ours, which allows for the draws": (li.nn.BalancedSoftmaxLoss(3), torch.ones(3)),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("batch_size", [7, 48])
def test_class_weights_are_measured_however_the_loss_is_written(name, batch_size):
    loss, expected = LOSSES[name]
    weights = measured(Net(loss=loss), [DataLoader(TensorDataset(*rows(200)), batch_size)])
    torch.testing.assert_close(weights, expected, rtol=0.05, atol=0)


@pytest.mark.parametrize("batch_size", [1, 16])
def test_many_classes_and_tiny_batches(batch_size):
    weights, labels = 1 + 9 * torch.rand(30), torch.arange(90) % 30
    module = Net(mlp(30), lambda logits, y: F.cross_entropy(logits, y, weights, reduction="sum"))
    found = measured(module, [DataLoader(TensorDataset(torch.randn(90, 8), labels), batch_size)])
    torch.testing.assert_close(found, weights / weights[0], rtol=0.11, atol=0)


@pytest.mark.parametrize("weight", [1.0, 2.0, 30.0])
def test_rebalance_adds_only_what_the_loss_leaves(weight):
    module = Net(mlp(1), lambda logits, y: binary_loss(logits, y, pos_weight=torch.tensor(weight)))
    data = loaders((0.97, 0.03))
    fit(module, li.Rebalance("balanced_accuracy"), data=data, limit_val_batches=0, max_epochs=5)
    (common, rare), (rows_of_common, rows_of_rare) = (
        shares_drawn(module),
        data[0].dataset.tensors[1].bincount().tolist(),
    )
    odds = rows_of_rare / rows_of_common
    assert rare / common == pytest.approx(max(odds**0.5 / weight, odds), rel=0.1)
    assert mean_recall(module, (1.0, 1.0)) > 0.78


def test_a_weighted_loss_that_is_not_used_is_no_obstacle():
    module = Net()
    module.unused = nn.CrossEntropyLoss(WEIGHTS)
    fit(module, li.WeightedSampling(1), max_epochs=1)
    assert shares_drawn(module) == pytest.approx([1 / 3] * 3, abs=0.01)


def near_copy(y):
    return y.where(torch.arange(len(y)) != 5, (y + 1) % 3)


FIELDS = {
    "an integer feature first": (lambda x, y: (x, torch.arange(len(y)) % 2, y.float()), lambda b: (b[0], b[2].long())),
    "ids first": (lambda x, y: (x, torch.randperm(len(y)) + 5, y), lambda batch: (batch[0], batch[2])),
    "a near copy first": (lambda x, y: (x, near_copy(y), y), lambda batch: (batch[0], batch[2])),
    "a constant first": (lambda x, y: (x, 0 * y, y), lambda batch: (batch[0], batch[2])),
    "counted from 1": (lambda x, y: (x, y + 1), lambda batch: (batch[0], batch[1] - 1)),
    "merged in the step": (lambda x, y: (x, 2 * y + (x[:, 7] > 1)), lambda batch: (batch[0], batch[1] // 2)),
}


@pytest.mark.parametrize("name", FIELDS)
@pytest.mark.parametrize("make", [lambda: li.Rebalance("balanced_accuracy", 1), lambda: li.SABI(warmup_epochs=1)])
def test_the_labels_are_those_that_the_loss_receives(name, make):
    module, (pack, module_unpack) = Net(), FIELDS[name]
    module.unpack = module_unpack
    data = loaders(pack=lambda x, y: TensorDataset(*pack(x, y)))
    trainer = fit(module, make(), data=data)
    assert torch.equal(run_of(trainer).plan.examples.labels, rows(1280, seed=1280)[1])
    assert shares_drawn(module)[2] > 0.12 and mean_recall(module) > 0.6


def test_a_field_named_label_that_the_loss_does_not_receive(said):
    module = Net()
    module.unpack = lambda batch: (batch["x"], batch["coarse"])
    data = loaders(pack=lambda x, y: [{"x": a, "label": int(a[7] > 0), "coarse": b} for a, b in zip(x, y, strict=True)])
    fit(module, li.WeightedSampling(1), data=data, max_epochs=1)
    assert (
        shares_drawn(module) == pytest.approx([1 / 3] * 3, abs=0.01) and "Labels: batch['coarse']; 3 classes" in said()
    )


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: F.mse_loss(out[:, 0], y.float()),
        lambda out, y: F.l1_loss(out[:, 0], y - 1.5),
        lambda out, y: F.mse_loss(out[:, 0], y - 0.7),
        lambda out, y: F.poisson_nll_loss(out[:, 0], y.float()),
    ],
)
@pytest.mark.parametrize("make", [li.Rebalance, li.WeightedSampling, li.SABI])
def test_a_regression_on_counts_is_refused(loss, make):
    module, data = Net(mlp(1), loss), loaders((0.5, 0.25, 0.12, 0.08, 0.05))
    with pytest.raises(li.ImbalanceError, match=r"regression.*`labels=`"):
        fit(module, make(), data=data)
    assert not module.drawn


def test_given_labels_and_weights_stand_in_for_a_loss_that_cannot_be_read(said):
    def fussy(logits, y):
        assert not (logits == logits[0]).all(), "collapsed"
        return -logits.log_softmax(1)[range(len(y)), y].mean()

    labels = rows(1280, seed=1280)[1]
    with pytest.raises(li.ImbalanceError, match=r"collapsed(?s:.*)`labels=`.*`loss_weights=`"):
        fit(Net(loss=fussy), li.Rebalance(labels=labels))
    fit(module := Net(loss=fussy), li.Rebalance("balanced_accuracy", labels=labels, loss_weights=[1, 1, 1]))
    fit(Net(loss=fussy), li.WeightedSampling(labels=labels), max_epochs=1)
    assert mean_recall(module) > 0.7 and "could not be measured" in said()


def test_logits_that_no_submodule_returns_leave_the_sampling():
    class Functional(Net):
        def training_step(self, batch, batch_idx):
            return self.criterion(F.linear(batch[0], self.net.weight), batch[1])

    module = Functional(nn.Linear(8, 3), nn.CrossEntropyLoss(WEIGHTS))
    torch.testing.assert_close(measured(module), WEIGHTS, rtol=0.05, atol=0)
    with pytest.raises(li.ImbalanceError, match="objective=None"):
        fit(module, li.Rebalance())
    assert fit(module, li.Rebalance(None)).global_step == 60


@pytest.mark.parametrize("kind", [li.nn.BalancedSoftmaxLoss, li.nn.ClassBalancedLoss, li.nn.LDAMLoss])
def test_our_losses_get_their_counts_or_say_that_they_lack_them(kind):
    with pytest.raises(li.ImbalanceError, match="needs the size of each class"):
        fit(Net(loss=kind(3)))
    fit(module := Net(loss=kind(3)), li.WeightedSampling(0), max_epochs=1)
    (by_hand := kind(3)).set_class_counts(rows(1280, seed=1280)[1].bincount())
    assert torch.equal(module.criterion.shift, by_hand.shift) and torch.equal(
        module.criterion.emphasis, by_hand.emphasis
    )


def test_counts_do_not_overflow_in_float16():
    model = li.ImageClassifier(["a", "b"], "small", image_size=8, loss="balanced-softmax", attention="fsa").half()
    model.set_class_counts(torch.tensor([900_000, 1_000]), torch.tensor([900_000, 1_000]))
    assert model.state_dict()["class_counts"].tolist() == [900_000, 1_000]
    assert float(model.loss.shift.diff().exp()) == pytest.approx(1 / 900)
    assert model.attention.class_weights().tolist() == pytest.approx([1 / 900, 1])


def test_a_lazy_layer():
    module = Net(nn.Sequential(nn.LazyLinear(16), nn.ReLU(), nn.LazyLinear(3)))
    fit(module, li.Rebalance("balanced_accuracy"), num_sanity_val_steps=0)
    assert mean_recall(module) > 0.7
