"""What cannot work stops by the first batch, naming the cause and the fix."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils import data

import lightning_imbalance as li
from tests import tiny
from tests.sampling.test_modules import TwoHeads
from tests.sampling.toys import METHODS, SIZE, WITH_HISTORY, Items, Toy, X, Y, assert_followed, fit, loader

with_history = pytest.mark.parametrize("method", WITH_HISTORY)


def refused(message, callbacks, module=None, train=None, **settings):
    module = Toy() if module is None else module
    with pytest.raises(li.ImbalanceError, match=message):
        fit(callbacks, module, train, loader(), **settings)
    assert module.global_step <= 1
    assert not hasattr(data.DataLoader, "__old__init__")  # Lightning's patch has been taken off again


LOADERS = {
    "Several training loaders.*loader=": lambda: {"a": loader(), "b": loader()},
    "batch_size=None": lambda: loader(batch_size=None),
    "RebalancedSampler sets.*Remove": lambda: loader(sampler=li.RebalancedSampler(Y)),
    "WeightedRandomSampler sets.*Remove": lambda: loader(sampler=data.WeightedRandomSampler(torch.ones(SIZE), SIZE)),
    "soft": lambda: loader(data.TensorDataset(X, X[:, 1:4].softmax(1))),
    "not whole numbers": lambda: loader(data.TensorDataset(X, X[:, 1])),
    "run from -1": lambda: loader(data.TensorDataset(X, Y - 1)),
    "not numbers.*labels=": lambda: loader(Items(lambda x, y: (x, "abc"[y]))),
    "different numbers of targets": lambda: loader(Items(lambda x, y: (x, [1] * y), targets=[[1] * y for y in Y])),
    "No field.*whole number.*labels=": lambda: loader(Items(lambda x, y: {"x": x, "a": y + 0.5})),
}


@pytest.mark.parametrize("message", LOADERS)
def test_loaders_that_cannot_follow_a_plan(method, message):
    refused(message, METHODS[method](), train=LOADERS[message]())


def test_overfit_batches(method):
    refused("`overfit_batches` fixes the batches", METHODS[method](), overfit_batches=2)


def test_labels_of_the_wrong_length(method):
    refused("has 3 entries.*61 rows", METHODS[method](labels=[0, 1, 2]))


def test_two_callbacks_that_set_the_weights(method):
    class Another(li.WeightedSampling):
        pass

    refused("both set the sampling weights. Keep one", [*METHODS[method](), Another()])


@pytest.mark.parametrize(
    ("parts", "missing"),
    [
        ([li.AdaptiveSampling], "PredictionHistory"),
        ([li.AdaptiveSampling, li.PredictionHistory, li.AdaptiveWarmup], "SelectionPressure"),
        ([li.SelectionPressure, li.PredictionHistory], "AdaptiveWarmup"),
    ],
)
def test_a_missing_part(parts, missing):
    refused(f"needs a {missing}", [part() for part in parts])


@pytest.mark.parametrize("kind", [li.SABI, li.SAB])
def test_the_adaptive_warmup_without_validation(kind):
    with pytest.raises(li.ImbalanceError, match=r"does not validate.*warmup_epochs"):
        tiny.trainer(kind(), max_epochs=5).fit(module := Toy(), loader())
    assert not module.seen


def test_an_unusual_name_for_the_validation_loss():
    class Unusual(Toy):
        def validation_step(self, batch, batch_idx):
            self.log_dict({"held_out_error": 1 / (1 + self.current_epoch), "accuracy": 0.5})

    refused("'held_out_error', 'accuracy'.*monitor=", [li.SABI()], Unusual())
    fit([sabi := li.SABI(monitor="held_out_error")], Unusual())
    assert sabi.warmup.length == 3


def test_recency_bias_without_a_last_epoch():
    refused("last epoch.*max_epochs", [li.RecencyBias()], max_epochs=-1)


@pytest.mark.parametrize("method", [name for name in METHODS if name != "rebalance"])
def test_a_loss_with_class_weights(method):
    module = Toy()
    module.loss = lambda logits, y: F.cross_entropy(logits, y, torch.tensor([1.0, 3, 7]))
    if rebalances := method in ("sabi", "parts", "ws"):
        refused("class weights, by a factor of up to 7.*allow_weighted_loss", METHODS[method](), module)
    fit(METHODS[method](**({"allow_weighted_loss": True} if rebalances else {})), module)
    assert_followed(method, module.seen)


@with_history
@pytest.mark.parametrize(
    "change",
    [lambda items: sorted(items, key=lambda item: float(item[0][1])), lambda items: items[1:]],
    ids=["sorts", "drops"],
)
def test_a_collate_function_that_changes_the_rows(method, change):
    train = loader(batch_size=30, collate_fn=lambda items: data.default_collate(change(items)))
    refused("collate function keep every row, in order", METHODS[method](), train=train)


@with_history
def test_a_later_batch_out_of_order_is_caught_at_the_epochs_end(method):
    train = loader(
        batch_size=35, collate_fn=lambda items: data.default_collate(items[:: 1 if len(items) == 35 else -1])
    )
    with pytest.raises(li.ImbalanceError, match="collate"):
        fit(METHODS[method](), module := Toy(), train)
    assert list(module.seen) == [0] and len(module.seen[0]) == SIZE


@with_history
def test_logits_that_cannot_be_told(method):
    class FunctionalHead(Toy):
        def logits_of(self, x):
            return F.linear(self.model[0](x[:, 1:]), self.model[3].weight)

    refused("several outputs.*'auxiliary', 'model'.*logits=", METHODS[method](), TwoHeads())
    refused("no submodule returned them", METHODS[method](), FunctionalHead())
    refused("'head'.*not a submodule", METHODS[method](logits="head"))
    refused(r"shaped \(8, 2\).*3 classes", METHODS[method](logits=lambda module, batch, outputs: batch[0][:, :2]))


def test_a_fault_in_the_users_own_loader_method_keeps_its_cause():
    class Faulty(Toy):
        def train_dataloader(self):
            raise TypeError("my own slip")

    with pytest.raises(RuntimeError, match="my own slip"):
        tiny.trainer(li.WeightedSampling(), max_epochs=1, limit_val_batches=0).fit(Faulty())
