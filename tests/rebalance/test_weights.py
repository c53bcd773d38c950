"""The weights alone decide as the Trainer did."""

import copy
import random

import pytest
import torch
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from sklearn.metrics import balanced_accuracy_score
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import lightning_imbalance as li
from tests import tiny
from tests.rebalance.models import Net, binary_loss, classes_of, fit, loaders, mean_recall, mlp, rows


def only_offsets(**options):
    """Without sampling or class means, all of the gain has to come from the decision."""
    return li.Rebalance("balanced_accuracy", **{"power": 0, "class_mean_head": False, "blend": 0, **options})


def loaded(module, path):
    module.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    return module.eval()


class Branches(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.deep, self.wide = mlp(width), nn.Linear(8, width)

    def forward(self, x):
        return self.deep(x) + 0.1 * self.wide(x)


class Halved(nn.Sequential):
    def forward(self, x):
        return super().forward(x) / 2


HEADS = {
    "linear": lambda width: nn.Linear(8, width),
    "mlp": mlp,
    "no bias": lambda width: mlp(width, bias=False),
    "two branches": Branches,
    "temperature": lambda width: Halved(*mlp(width)),
    "convolution": lambda width: nn.Sequential(
        *mlp(6), nn.Unflatten(1, (6, 1, 1)), nn.Conv2d(6, width, 1), nn.Flatten()
    ),
    "batch norm": lambda width: nn.Sequential(*mlp(width, bias=False), nn.BatchNorm1d(width)),
    "weight norm": lambda width: nn.Sequential(*mlp(6), nn.utils.parametrizations.weight_norm(nn.Linear(6, width))),
    "cosine": lambda width: nn.Sequential(*mlp(6), li.nn.CosineHead(6, width, scale=8)),
}
LOSSES = {
    1: [binary_loss, lambda logits, y: binary_loss(logits, y, pos_weight=torch.tensor(3.0))],
    3: [
        F.cross_entropy,
        lambda logits, y: F.cross_entropy(logits, y, torch.tensor([1.0, 2, 5]).to(logits), label_smoothing=0.1),
        lambda logits, y: -logits.log_softmax(1).gather(1, y[:, None]).mean(),
        li.nn.FocalLoss(3),
    ],
}


@pytest.mark.parametrize("seed", range(36))
def test_any_head_loss_batch_shape_and_precision(seed):
    pick = random.Random(seed).choice
    width, head = pick([1, 3]), list(HEADS)[seed % len(HEADS)]
    loss, precision = pick(LOSSES[width]), pick(["32-true", "64-true", "bf16-mixed", "bf16-true", "16-true"])
    shares = (0.9, 0.1) if width == 1 else (0.9, 0.07, 0.03)
    pack, unpack = pick(
        [
            (zip, lambda batch: batch),
            (lambda x, y: zip(x, y[:, None], strict=True), lambda batch: (batch[0], batch[1][:, 0])),
            (
                lambda x, y: ({"x": a, "class": b} for a, b in zip(x, y, strict=True)),
                lambda batch: (batch["x"], batch["class"]),
            ),
            (
                lambda x, y: zip(x, (x[:, 7] > 0).long(), y.float(), strict=True),
                lambda batch: (batch[0], batch[2].long()),
            ),
        ]
    )

    def make():
        module = Net(HEADS[head](width), copy.deepcopy(loss))
        module.unpack = unpack
        return module

    train, val = loaders(shares, pick([40, 64, 128]), lambda x, y: list(pack(x, y)))
    averaging = pick([[], [], [WeightAveraging()], [EMAWeightAveraging(decay=0.8)]])
    averaging *= "16-true" not in precision  # Lightning would keep the average in another precision, and fail
    saver = ModelCheckpoint("saved", "last", save_weights_only=pick([True, False]))
    rebalance = li.Rebalance(pick(["macro_f1", "balanced_accuracy"]), power=pick([0, 0.5]))
    trainer = fit(module := make(), *averaging, rebalance, saver, data=(train, val), precision=precision, max_epochs=2)
    validated, predicted = torch.cat(module.validated), classes_of(torch.cat(trainer.predict(module, val)))
    plain = tiny.trainer(precision=precision).predict(loaded(make(), "saved/last.ckpt"), val)
    assert torch.equal(classes_of(torch.cat(plain)), predicted) and not rebalance.offsets.any()
    assert torch.equal(validated, predicted)


def test_it_beats_plain_training_with_or_without_a_bias(said):
    fit(plain := Net(learning_rate=0.003), max_epochs=5)
    for bias in (True, False):
        fit(module := Net(mlp(bias=bias), learning_rate=0.003), only_offsets(), max_epochs=5)
        assert mean_recall(module) > mean_recall(plain) + 0.1
        assert ("training teaches them" in said()) != bias


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize("averages", [True, False])
def test_a_checkpoint_in_mid_epoch_has_the_decision_and_leaves_training_alone(weights_only, averages):
    def trained(*savers):
        torch.manual_seed(0)
        fit(module := Net(), only_offsets(), *[EMAWeightAveraging(decay=0.5)] * averages, *savers)
        return module.state_dict()

    saved = trained(ModelCheckpoint("saved", "step", every_n_train_steps=50, save_weights_only=weights_only))
    assert mean_recall(loaded(Net(), "saved/step.ckpt")) > 0.7
    torch.testing.assert_close(saved, trained(), atol=0, rtol=0)


@pytest.mark.parametrize("hook", ["on_validation_epoch_end", "on_validation_end", "on_train_epoch_end", "on_train_end"])
def test_weights_that_the_user_saves_by_hand_have_it_too(hook):
    saves = LambdaCallback(**{hook: lambda _, module: torch.save({"state_dict": module.state_dict()}, "own.pt")})
    fit(module := Net(), saves, li.Rebalance("balanced_accuracy"))
    torch.testing.assert_close(loaded(Net(), "own.pt").state_dict(), module.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("averages", [False, True])
def test_training_goes_on_from_the_weights_without_the_decision(averages):
    def first_layer(**options):
        torch.manual_seed(0)
        fit(module := Net(), li.Rebalance(class_mean_head=False, **options), *[WeightAveraging()] * averages)
        return module.net[0].weight

    assert torch.equal(first_layer(), first_layer(objective=None, blend=0))


@pytest.mark.parametrize("validates_average", [True, False])
def test_a_moving_average_within_the_module_gets_it(validates_average):
    class Averaged(Net):
        def __init__(self):
            super().__init__()
            self.ema = AveragedModel(self.net, multi_avg_fn=get_ema_multi_avg_fn(0.8)).requires_grad_(False)

        def validation_step(self, batch, batch_idx):
            (self.ema if validates_average else self.net)(batch[0])

        def on_train_batch_end(self, *_):
            self.ema.update_parameters(self.net)

    fit(module := Averaged(), only_offsets())
    assert mean_recall(module.ema) > 0.7 and mean_recall(module.net) > 0.7


def test_an_average_that_the_module_swaps_in_is_not_spoilt():
    class Swaps(Net):
        def on_train_start(self):
            self.shadow = copy.deepcopy(self.net.state_dict())

        def on_train_batch_end(self, *_):
            self.shadow = {name: own.lerp(self.net.state_dict()[name], 0.2) for name, own in self.shadow.items()}

        def swap(self):
            own = copy.deepcopy(self.net.state_dict())
            self.net.load_state_dict(self.shadow)
            self.shadow = own

        on_validation_start = on_validation_end = swap

    shadows = []
    for rebalance in (only_offsets(power=0.1), li.Rebalance(None, 0.1, False, 0)):
        torch.manual_seed(0)
        fit(module := Swaps(), rebalance, num_sanity_val_steps=0)
        shadows.append(module.shadow)
        assert (balanced_accuracy_score(rows(700, seed=700)[1], torch.cat(module.validated)) > 0.7) == bool(
            rebalance.objective
        )
    torch.testing.assert_close(*shadows, atol=0, rtol=0)


def test_stochastic_weight_averaging_ends_with_it():
    fit(module := Net(), only_offsets(), StochasticWeightAveraging(0.005, swa_epoch_start=2), max_epochs=4)
    assert mean_recall(module) > 0.65


@pytest.mark.parametrize("limits", [{"max_steps": 15}, {"check_val_every_n_epoch": 2}], ids=str)
def test_a_fit_that_ends_without_a_validation_is_tuned_all_the_same(limits):
    saver = ModelCheckpoint("saved", "last", save_on_train_epoch_end=True)
    trainer = fit(module := Net(), rebalance := li.Rebalance("balanced_accuracy", power=0), saver, **limits)
    assert rebalance.tuned_at == trainer.global_step and mean_recall(module) > 0.7
    torch.testing.assert_close(loaded(Net(), "saved/last.ckpt").state_dict(), module.state_dict(), atol=0, rtol=0)


def test_an_interrupted_fit_leaves_it_in_the_weights():
    def stop(trainer, *_):
        if trainer.global_step == 50:
            raise KeyError

    with pytest.raises(KeyError):
        fit(module := Net(), only_offsets(), LambdaCallback(on_after_backward=stop))
    assert mean_recall(module) > 0.7


def test_a_head_without_a_bias_resumes_exactly():
    def trained(*callbacks, **settings):
        torch.manual_seed(0)
        fit(module := Net(mlp(bias=False)), li.Rebalance(), *callbacks, **settings)
        return module.state_dict()

    unbroken = trained(ModelCheckpoint("saved", "step", every_n_train_steps=35))
    torch.testing.assert_close(trained(ckpt_path="saved/step.ckpt"), unbroken, atol=0, rtol=0)


def test_a_hugging_face_decoder_with_a_classification_head():
    import transformers

    class Decoder(Net):
        def forward(self, x, **labels):
            output = self.net(input_ids=x, **labels)
            return output.loss if labels else output.logits

        def training_step(self, batch, batch_idx):
            return self(batch[0], labels=batch[1])

    def tokens(x, y):  # the last token says the class, but only more often than not
        return list(zip(1 + torch.stack([x[:, 3:].argmax(1), x[:, :3].argmax(1)], 1), y, strict=True))

    config = transformers.GPT2Config(vocab_size=8, n_embd=16, n_layer=1, n_head=2, num_labels=3, pad_token_id=0)
    scores = []
    for callbacks in ([], [only_offsets()]):
        fit(
            module := Decoder(transformers.GPT2ForSequenceClassification(config)), *callbacks, data=loaders(pack=tokens)
        )
        x, y = next(iter(DataLoader(tokens(*rows(900, (1.0, 1.0, 1.0))), 900)))
        scores.append(balanced_accuracy_score(y, module.eval()(x).argmax(1)))
    assert scores[1] > scores[0] + 0.1


@pytest.mark.parametrize("ending", [nn.Softmax(1), nn.LogSoftmax(1), nn.Sigmoid()], ids=str)
def test_a_model_that_ends_in_an_activation(ending):
    losses = {
        nn.Softmax: lambda outputs, y: F.nll_loss(outputs.log(), y),
        nn.LogSoftmax: F.nll_loss,
        nn.Sigmoid: lambda outputs, y: F.binary_cross_entropy(outputs[:, 0], y.float()),
    }
    shares = (0.95, 0.05) if isinstance(ending, nn.Sigmoid) else (0.9, 0.07, 0.03)
    module = Net(nn.Sequential(*mlp(1 if len(shares) == 2 else 3), ending), losses[type(ending)])
    fit(module, only_offsets(), data=loaders(shares))
    assert mean_recall(module.net[:3], [1.0] * len(shares)) > 0.72


def test_an_active_round_is_scored_with_the_decision_of_its_best_weights():
    class FirstIsBest(Net):
        def on_validation_epoch_end(self):
            self.log("val_order", float(self.global_step))

    test = DataLoader(list(zip(*rows(3000, (1.0, 1.0, 1.0), seed=1), strict=True)), 500)
    loop = li.ActiveLearningLoop("random", initial=600, step=600, budget=1200, test_loader=test)
    best = ModelCheckpoint("saved", "best", monitor="val_order", enable_version_counter=False)
    fit(module := FirstIsBest(), only_offsets(), loop, best)
    assert loop.rounds[1]["test/balanced_accuracy"] == pytest.approx(mean_recall(module)) and mean_recall(module) > 0.5
    torch.testing.assert_close(loaded(Net(), "saved/best.ckpt").state_dict(), module.state_dict(), atol=0, rtol=0)


STEPS = {
    "two views in one batch": lambda net, x, y: F.cross_entropy(net(torch.cat([x, x + 0.1])), y.repeat(2)),
    "two calls": lambda net, x, y: F.cross_entropy(net(x), y) + F.cross_entropy(net(x + 0.1), y),
    "a temperature": lambda net, x, y: F.cross_entropy(net(x) / 0.1, y),
    "a low one, by hand": lambda net, x, y: -(net(x) / 3).log_softmax(1).gather(1, y[:, None]).mean(),
    "distances": lambda net, x, y: F.cross_entropy(-net(x), y),
}


@pytest.mark.parametrize("validates", [True, False])
@pytest.mark.parametrize("name", STEPS)
def test_what_a_step_does_around_the_model(name, validates):
    class Own(Net):
        def training_step(self, batch, batch_idx):
            return STEPS[name](self.net, *batch)

        def forward(self, x):
            return -self.net(x) if name == "distances" else self.net(x)

    fit(module := Own(), li.Rebalance("balanced_accuracy", power=0), max_epochs=5, limit_val_batches=float(validates))
    assert mean_recall(module) > 0.68


def test_an_auxiliary_head_is_not_the_one_that_is_validated():
    class Auxiliary(Net):
        def training_step(self, batch, batch_idx):
            return sum(F.cross_entropy(head(batch[0]), batch[1]) for head in (self.auxiliary, self.net))

    (module := Auxiliary()).auxiliary = nn.Linear(8, 3)
    fit(module, only_offsets())
    assert mean_recall(module) > 0.7


def test_a_step_that_calls_backward_itself_takes_no_step_in_a_trial():
    class Manual(Net):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            super().training_step(batch, batch_idx).backward()
            self.optimizers().step()

    (module := Manual()).automatic_optimization = False
    assert fit(module, only_offsets()).global_step == 60 and mean_recall(module) > 0.7
