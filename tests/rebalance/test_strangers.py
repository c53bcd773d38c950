"""Rebalance on modules that know nothing of it."""

import copy

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from sklearn.metrics import balanced_accuracy_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, default_collate

import lightning_imbalance as li
from tests import tiny
from tests.sampling import resuming
from tests.sampling.toys import Items, Steps, Toy, X, Y, assert_followed, examples, fit, loader, network


class Predicts(Toy):
    def predict_step(self, batch, batch_idx):
        return self(batch[0])


def split(seed, counts=(900, 90, 20)):
    return loader(TensorDataset(*examples(counts, seed)), batch_size=32)


def predicted(trainer, module, data=None, **options):
    return torch.cat(trainer.predict(module, data or loader(), **options))


def test_it_beats_plain_training_on_new_data():
    scores, test = [], split(2, (500, 500, 500))
    for callbacks in ([], [li.Rebalance("balanced_accuracy")]):
        trainer = fit(callbacks, module := Predicts(learning_rate=0.03), split(0), split(1), max_epochs=3)
        scores.append(balanced_accuracy_score(test.dataset.tensors[1], predicted(trainer, module, test).argmax(1)))
    assert scores[1] > scores[0] + 0.1


def test_it_applies_all_its_parts_and_says_so(said):
    trainer = fit([rebalance := li.Rebalance()], module := Predicts(learning_rate=0.0))
    assert_followed("ws", module.seen)
    parts = (
        "size ** -0.5",
        "'model.3' starts from the class means of 61",
        "ends each epoch 50% of the way",
        "offsets for",
    )
    assert all(part in said() for part in parts)
    raw = module.eval()(X)
    assert balanced_accuracy_score(Y, raw.argmax(1)) > 0.5
    assert rebalance.offsets.any() and torch.allclose(predicted(trainer, module), raw + rebalance.offsets, atol=1e-5)
    assert torch.equal(module.eval()(X), raw) and not any(layer._forward_hooks for layer in module.modules())
    assert 0.4 < trainer.validate(module, loader(), verbose=False)[0]["val_loss"] != F.cross_entropy(raw, Y)


def test_a_checkpoint_brings_its_own_offsets():
    best = pl.callbacks.ModelCheckpoint("saved", monitor="rebalance/val_macro_f1", mode="max")
    fit([li.Rebalance(), best], Predicts())
    saved = torch.load(best.best_model_path, weights_only=True)["callbacks"]["Rebalance"]["decision"]["offsets"]
    logits = predicted(tiny.trainer(li.Rebalance()), fresh := Predicts(), ckpt_path=best.best_model_path)
    assert torch.allclose(logits, fresh.eval()(X) + saved, atol=1e-5) and 0 < best.best_model_score <= 1


@pytest.mark.parametrize("ending", [nn.Softmax(1), nn.LogSoftmax(1)], ids=["softmax", "log-softmax"])
def test_probabilities_stay_probabilities(ending):
    class Activated(Predicts):
        def logits_of(self, x):
            return self(x).log() if isinstance(ending, nn.Softmax) else self(x)

    trainer = fit([rebalance := li.Rebalance()], module := Activated(nn.Sequential(*network(), ending)))
    expected = ending(module.eval().model[:4](X[:, 1:]) + rebalance.offsets)
    assert torch.allclose(predicted(trainer, module), expected, atol=1e-5)


def test_a_single_logit_gets_a_single_offset(said):
    class Binary(Predicts):
        def unpack(self, batch):
            return batch[0], batch[1].long()

        def logits_of(self, x):
            return F.pad(self(x)[:, None], (1, 0))

    module, data = Binary(nn.Sequential(*network(1), nn.Flatten(0)), 0.0), loader(TensorDataset(X, (Y == 1).float()))
    trainer = fit([rebalance := li.Rebalance("balanced_accuracy")], module, data)
    logits = predicted(trainer, module)
    assert rebalance.offsets.shape == (1,) and torch.allclose(logits, module.eval()(X) + rebalance.offsets, atol=1e-5)
    assert "starts from" in said() and balanced_accuracy_score(Y == 1, logits > 0) > 0.6


def test_a_trained_head_is_kept(said):
    fit([], module := Toy(learning_rate=0.05), split(0, (200, 200, 200)))
    module.learning_rate, before = 0.0, copy.deepcopy(module.model[3].weight)
    fit([li.Rebalance(blend=0)], module)
    assert torch.equal(module.model[3].weight, before) and "would do little better" in said()


def test_class_weights_take_the_place_of_sampling(said):
    module = Toy()
    module.criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3, 7]))
    fit([li.Rebalance()], module)
    assert all(sorted(row for row, _, _ in seen) == list(range(61)) for seen in module.seen.values())
    assert "the loss 'criterion' has class weights" in said()


def test_logits_that_no_submodule_gives_leave_the_sampling(said):
    class Functional(Toy):
        def logits_of(self, x):
            return F.linear(x[:, 1:], self.model.weight)

    fit([rebalance := li.Rebalance()], module := Functional(nn.Linear(4, 3)))
    assert_followed("ws", module.seen)
    assert rebalance.offsets is None and "get no offsets" in said() and "head starts as it is" in said()


def test_a_convolution_as_the_head_gets_offsets_only(said):
    layers = nn.Linear(4, 8), nn.Unflatten(1, (8, 1, 1)), nn.Conv2d(8, 3, 1), nn.Flatten()
    trainer = fit([rebalance := li.Rebalance()], module := Predicts(nn.Sequential(*layers)))
    assert torch.allclose(predicted(trainer, module), module(X) + rebalance.offsets, atol=1e-5)
    assert "not a trainable nn.Linear" in said()


def test_labels_in_third_place_and_several_validation_loaders():
    class Third(Toy):
        def unpack(self, batch):
            return batch[0], batch[2]

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self(batch[0])

    results = []
    for module, data in ((Toy, loader()), (Third, loader(Items(lambda x, y: (x, 1, y))))):
        torch.manual_seed(0)
        other = loader(TensorDataset(X, Y, Y.roll(1)))
        fit([rebalance := li.Rebalance(labels=Y)], module(), data, data if module is Toy else [data, other])
        results.append(rebalance.offsets)
    assert torch.equal(*results)


def test_a_collate_function_that_sorts_costs_only_the_head(said):
    def by_label(items):
        return default_collate(sorted(items, key=lambda item: -item[1]))

    fit([rebalance := li.Rebalance()], train=loader(collate_fn=by_label))
    assert "training rows could not be scored" in said() and rebalance.offsets.isfinite().all()


def test_validation_batches_without_labels_are_refused():
    class Unlabelled(Toy):
        def validation_step(self, batch, batch_idx):
            self(batch[0])

    with pytest.raises(li.ImbalanceError, match="no label for each"):
        fit([li.Rebalance()], module := Unlabelled(), val=DataLoader(TensorDataset(X), 8))
    assert not module.model[3]._forward_hooks


def test_without_validation_the_offsets_are_those_of_theory(said):
    fit([rebalance := li.Rebalance("balanced_accuracy", power=0)], limit_val_batches=0)
    assert rebalance.offsets.diff().exp().tolist() == pytest.approx([40 / 15, 15 / 6]) and "untuned" in said()


@pytest.mark.parametrize("name", ["step-0-0", "step-0-1", "validation-2-7", "end-3"])
def test_a_resumed_run_ends_as_an_unbroken_one(name):
    unbroken = resuming.run("rebalance", *resuming.savers("saved"))
    resuming.assert_same_ending(resuming.run("rebalance", seed=9, ckpt_path=f"saved/{name}.ckpt"), unbroken)


def test_with_other_callbacks():
    fit([rebalance := li.Rebalance(power=0), li.SABI(warmup_epochs=2)], module := Toy())
    assert_followed("sabi", module.seen)
    fit([rebalance, loop := li.ActiveLearningLoop("margin", initial=20, step=20, budget=40)], max_epochs=2)
    assert len(loop.rounds) == 2 and rebalance.offsets.isfinite().all()
    with pytest.raises(li.ImbalanceError, match="both set the sampling weights"):
        fit([li.Rebalance(), li.SABI()])


def test_an_active_round_is_scored_with_the_offsets_of_its_best_weights():
    class FirstIsBest(Predicts):
        def on_validation_epoch_end(self):
            self.log("val_order", float(self.global_step))

    test, tuned, rebalance = split(2, (200, 200, 200)), [], li.Rebalance("balanced_accuracy")
    loop = li.ActiveLearningLoop("random", initial=600, budget=600, test_loader=test)
    note = pl.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: tuned.append(rebalance.offsets))
    best = pl.callbacks.ModelCheckpoint("best", monitor="val_order")
    trainer = fit([note, rebalance, loop, best], module := FirstIsBest(), split(0), split(1), max_epochs=3)
    expected = balanced_accuracy_score(test.dataset.tensors[1], predicted(trainer, module, test).argmax(1))
    assert torch.equal(rebalance.offsets, tuned[0]) and not torch.equal(tuned[0], tuned[1])
    assert loop.rounds[0]["test/balanced_accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize("way", ["bf16-mixed", "64-true", "compiled", "pytorch_lightning"])
def test_other_trainers(way, said):
    class Old(Steps, pytorch_lightning.LightningModule):
        predict_step = Predicts.predict_step

    module, settings = Predicts(), {"precision": way}
    if way == "compiled":
        module.model, settings = torch.compile(module.model, backend="eager"), {}
    elif way == "pytorch_lightning":
        module, settings = Old(), {"package": pytorch_lightning}
    logits = predicted(fit([rebalance := li.Rebalance()], module, **settings), module)
    expected = module.float().eval()(X) + rebalance.offsets
    assert "starts from" in said() and torch.allclose(logits.float(), expected, atol=0.1 if "16" in way else 1e-4)


def test_bad_arguments():
    with pytest.raises(li.ImbalanceError, match="objective"):
        li.Rebalance("accuracy")
    with pytest.raises(li.ImbalanceError, match="nothing to do"):
        li.Rebalance(None, 0, False, 0)
    with pytest.raises(li.ImbalanceError, match="share from 0 to 1"):
        li.Rebalance(blend=50)
