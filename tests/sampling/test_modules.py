"""Every sampling callback works on modules that know nothing of it."""

import copy
import pickle

import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import lightning_imbalance as li
from tests.sampling.toys import METHODS, Items, Steps, Toy, X, Y, assert_followed, fit, loader, network


class CallsInnerModel(Toy):
    def logits_of(self, x):
        return self.model(x[:, 1:])


class CallsForward(Toy):
    def logits_of(self, x):
        return self.forward(x)


class CallsLayers(Toy):
    def logits_of(self, x):
        return self.model[3](F.relu(self.model[0](x[:, 1:])))


class ReturnsLogits(Toy):
    def logits_of(self, x):
        self.last = -self.model(x[:, 1:])
        return self.last

    def training_step(self, batch, batch_idx):
        return {"loss": super().training_step(batch, batch_idx), "logits": self.last}


class ForwardGivesTuple(Toy):
    def forward(self, x):
        hidden = self.model[:3](x[:, 1:])
        return hidden, self.model[3](hidden)

    def logits_of(self, x):
        return self(x)[1]


class OptimisesByHand(Toy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class KeepsAnAverage(Toy):
    def on_train_batch_end(self, *_):
        pickle.dumps(self.model)

    def logits_of(self, x):
        if self.global_step > 2:
            copy.deepcopy(self.model)(-x[:, 1:])  # the copy has our hook too
        return self.model(x[:, 1:])


@pytest.mark.parametrize(
    "kind",
    [
        Toy,
        CallsInnerModel,
        CallsForward,
        CallsLayers,
        ReturnsLogits,
        ForwardGivesTuple,
        OptimisesByHand,
        KeepsAnAverage,
    ],
)
def test_ways_to_call_a_model(method, kind):
    if (method, kind) == ("rebalance", ReturnsLogits):  # they are the negative of any submodule's
        with pytest.raises(li.ImbalanceError, match=r"cannot put its decision.*logits=.*objective=None"):
            fit(METHODS[method](), kind())
        return
    fit(METHODS[method](), module := kind())
    assert_followed(method, module.seen)


def test_a_class_absent_from_training(method):
    fit(METHODS[method](), module := CallsLayers(network(5)))
    assert_followed(method, module.seen, num_classes=5)


def test_a_model_that_ends_in_softmax(method):
    class Activated(Toy):
        def logits_of(self, x):
            return self(x).log()

    fit(METHODS[method](), module := Activated(nn.Sequential(*network(), nn.Softmax(1))))
    assert_followed(method, module.seen)


@pytest.mark.parametrize(
    "ending", [[], [nn.Flatten(0)], [nn.Sigmoid(), nn.Flatten(0)]], ids=["column", "flat", "sigmoid"]
)
def test_a_binary_model_with_one_logit(method, ending):
    class Binary(Toy):
        def unpack(self, batch):
            return batch[0], batch[1].long().flatten()

        def logits_of(self, x):
            logit = self(x).logit() if len(ending) == 2 else self(x)
            return F.pad(logit.view(-1, 1), (1, 0))

    labels = (Y > 0).float()
    module = Binary(nn.Sequential(*network(1), *ending))
    fit(METHODS[method](), module, loader(TensorDataset(X, labels[:, None])))
    assert_followed(method, module.seen, labels, num_classes=2)


def test_a_hugging_face_model_with_dict_batches(method, encoder):
    from transformers import AutoModelForSequenceClassification

    class Pretrained(Toy):
        def training_step(self, batch, batch_idx):
            x, labels = batch.pop("x"), batch.pop("labels")
            output = self.model(**batch, labels=labels)
            self.note(x, output.logits, labels)
            return output[0]

        validation_step = None

    model = AutoModelForSequenceClassification.from_pretrained(encoder, num_labels=3).train()
    data = Items(lambda x, y: {"x": x, "input_ids": (x[1:].abs() * 4).long(), "labels": y})
    fit(METHODS[method](), module := Pretrained(model, 0.05), loader(data), limit_val_batches=0)
    assert_followed(method, module.seen)


@pytest.mark.parametrize("compiled", ["module", "model", "in place"])
def test_a_compiled_module(method, compiled):
    module = Toy()
    if compiled == "model":
        module.model = torch.compile(module.model, backend="eager")
    elif compiled == "in place":
        module.compile(backend="eager")
        module(X[:8]).sum().backward()  # compiled before any hook exists
    fit(METHODS[method](), torch.compile(module, backend="eager") if compiled == "module" else module)
    assert_followed(method, module.seen)


def test_the_pytorch_lightning_package(method):
    class Older(Steps, pytorch_lightning.LightningModule):
        pass

    fit(METHODS[method](), module := Older(), package=pytorch_lightning)
    assert_followed(method, module.seen)


class TwoHeads(Toy):
    def __init__(self):
        super().__init__()
        self.auxiliary = network()

    def logits_of(self, x):
        self.auxiliary(x[:, 1:])
        self.last = self.model(x[:, 1:])
        return self.last


@pytest.mark.parametrize("logits", ["model", lambda module, batch, outputs: module.last], ids=["name", "function"])
def test_the_users_own_way_to_the_logits(method, logits):
    fit(METHODS[method](logits=logits), module := TwoHeads())
    assert_followed(method, module.seen)


def test_steps_that_skip_their_batch(method):
    class Skips(Toy):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) if batch_idx % 4 else None

    fit(METHODS[method](), module := Skips())
    assert_followed(method, module.seen, draws=45)


@pytest.mark.parametrize("fails", [False, True])
def test_the_module_and_loader_are_left_as_they_were(method, fails):
    class Fails(Toy):
        def on_after_backward(self):
            if fails and self.global_step == fails_at:
                raise KeyError("the user's own")

    for fails_at in (0, 20):  # noqa: B007
        module, train = Fails(), loader(shuffle=True, num_workers=1, persistent_workers=True)
        before = dict(vars(train))
        try:
            trainer = fit(METHODS[method](), module, train, max_epochs=3)
        except KeyError:
            trainer = module.trainer
        assert (trainer.current_epoch < 3) == fails
        assert vars(train) == before and trainer.train_dataloader is train
        assert not any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())
        assert "dataloader" not in vars(trainer.fit_loop._data_source)
