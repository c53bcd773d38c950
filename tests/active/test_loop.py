"""The loop on a user's classifier."""

import copy

import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch.nn import functional as F
from torch.utils.data import SubsetRandomSampler, TensorDataset

import lightning_imbalance as li
from tests import tiny
from tests.sampling.resuming import plain, savers
from tests.sampling.toys import Toy, X, Y, assert_followed, fit, loader, rows_drawn

pytestmark = pytest.mark.filterwarnings("ignore:Be aware", "ignore:Checkpoint directory", "ignore:The dirpath")
SIZES = {"initial": 10, "step": 12, "budget": 34}


def picked(loop, up_to=99):
    return loop.picks[loop.picks[:, 0] <= up_to, 1].tolist()


class Scheduled(Toy):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Watches(Callback):
    def __init__(self):
        self.starts, self.ends = [], []

    def on_train_epoch_start(self, trainer, module):
        [optimizer], [schedule] = trainer.optimizers, trainer.lr_scheduler_configs
        state = len(optimizer.state), optimizer.param_groups[0]["lr"], schedule.scheduler.total_iters
        self.starts.append((copy.deepcopy(module.state_dict()), *state))

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.ends.append(copy.deepcopy(module.model))


@pytest.mark.parametrize("strategy", ["random", "entropy", "margin", "least-confidence", "ddsud"])
def test_the_labelled_set_and_the_epoch_grow(strategy):
    loop = li.ActiveLearningLoop(strategy, **SIZES, test_loader=loader())
    trainer = fit([loop], module := Toy(), max_epochs=2)
    assert [sorted(rows) for rows in rows_drawn(module.seen).values()] == [
        sorted(picked(loop, e // 2)) for e in range(6)
    ]
    table = pd.read_csv("rounds.csv")
    assert table["labelled_examples"].tolist() == [10, 22, 34] and len(set(picked(loop))) == 34
    assert table[["labelled/0", "labelled/1", "labelled/2"]].iloc[-1].tolist() == Y[picked(loop)].bincount().tolist()
    assert table["test/accuracy"].iloc[-1] == pytest.approx(float((module.eval()(X).argmax(1) == Y).float().mean()))
    assert trainer.max_epochs == 2 and pd.read_csv("picks.csv")["row"].tolist() == picked(loop)


@pytest.mark.parametrize(("epochs", "self_training"), [(2, 0), (6, 2)])
def test_a_round_too_short_to_be_validated_is_refused(epochs, self_training):
    with pytest.raises(li.ImbalanceError, match="round of 2 epoch"):
        fit([li.ActiveLearningLoop(self_training=self_training)], max_epochs=epochs, check_val_every_n_epoch=3)


def test_ddsud_picks_by_the_papers_score():
    fit([loop := li.DDSUD(**SIZES), watcher := Watches()], Scheduled(), max_epochs=2)
    for number, beta in ((1, 0.9), (2, 0.63)):
        model, labelled = watcher.ends[2 * number - 1].eval(), picked(loop, number - 1)
        pool = torch.tensor(sorted(set(range(61)) - set(labelled)))
        hidden = model[:3](X[:, 1:])
        unlike = 1 - F.cosine_similarity(hidden[pool, None], hidden[labelled], dim=2).mean(1)
        unsure = -model[3](hidden[pool]).log_softmax(1).amax(1)
        unlike, unsure = ((values - values.min()) / (values.max() - values.min()) for values in (unlike, unsure))
        assert pool[(beta * unlike + (1 - beta) * unsure).topk(12).indices].tolist() == picked(loop, number)[-12:]
        assert loop.rounds[number]["beta"] == pytest.approx(beta)


@pytest.mark.parametrize("warm_start", [False, True])
def test_each_round_starts_afresh(warm_start):
    fit([li.ActiveLearningLoop(**SIZES, warm_start=warm_start), watcher := Watches()], Scheduled(), max_epochs=2)
    weights, optimizer_states, rates, schedule_lengths = zip(*watcher.starts[::2], strict=True)
    assert optimizer_states == (0, 0, 0) and rates == (0.3,) * 3 and schedule_lengths == (4, 6, 10)
    assert (plain(weights[2]) == plain(weights[0])) != warm_start


def test_an_optimiser_that_is_handed_out_again_is_reset():
    module = Toy()
    optimizer = torch.optim.SGD(module.parameters(), 0.3, momentum=0.9)
    made = [optimizer], [torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1)]
    module.configure_optimizers = lambda: made
    fit([li.ActiveLearningLoop(**SIZES), watcher := Watches()], module, max_epochs=2)
    assert [start[1:3] for start in watcher.starts[::2]] == [(0, 0.3)] * 3


@pytest.mark.parametrize("accumulate", [1, 2])
def test_min_steps_repeats_a_small_rounds_examples_evenly(accumulate):
    loop, watcher, module = li.ActiveLearningLoop(**SIZES, min_steps=7), Watches(), Scheduled()
    fit([loop, watcher], module, max_epochs=2, accumulate_grad_batches=accumulate)
    assert [start[3] for start in watcher.starts[::2]] == ([8, 8, 10] if accumulate == 1 else [8, 8, 8])
    for epoch, rows in rows_drawn(module.seen).items():
        draws = torch.tensor(rows).bincount()[picked(loop, epoch // 2)]
        assert draws.sum() == len(rows) and draws.min() >= max(draws.max() - 1, 1)


class Worsens(Toy):
    def validation_step(self, batch, batch_idx):
        self(batch[0])
        self.log("val_loss", float(self.global_step))


@pytest.mark.parametrize(("settings", "epochs"), [({}, 3), ({"check_val_every_n_epoch": 2}, 6)])
def test_early_stopping_ends_a_round_which_keeps_its_best_weights(settings, epochs):
    loop, best = li.ActiveLearningLoop(**SIZES), ModelCheckpoint(".", monitor="val_loss")
    trainer = fit([loop, EarlyStopping("val_loss", patience=2), best], module := Worsens(), max_epochs=50, **settings)
    assert [report["epochs"] for report in loop.rounds] == [epochs] * 3 and trainer.current_epoch == 3 * epochs
    weights = torch.load(best.best_model_path, weights_only=True)
    assert weights["global_step"] == loop.rounds[-1]["val_loss"] > loop.rounds[1]["val_loss"]
    assert plain(weights["state_dict"]) == plain(module.state_dict())


def test_other_stops_still_end_the_fit():
    stop = LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))
    assert fit([li.ActiveLearningLoop(**SIZES), stop, EarlyStopping("val_loss")]).current_epoch == 1


def test_a_plateau_ends_the_rounds():
    loop = li.ActiveLearningLoop(initial=5, step=5, budget=1.0, patience=2)
    fit([loop, ModelCheckpoint(".", monitor="val_loss")], Worsens(), max_epochs=1)
    assert len(loop.rounds) == 3


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"initial": 0.1, "step": 0.2, "budget": 0.5}, [6, 18, 30]),
        ({"initial": 20, "step": 30, "budget": 500}, [20, 50, 61]),
        ({"initial": 500, "step": 5, "budget": 1.0}, [61]),
        ({"initial": 0.001, "step": 1, "budget": 3}, [1, 2, 3]),
    ],
    ids=["shares", "a pool smaller than the request", "an exhausted pool", "a seed set that lacks classes"],
)
def test_budgets(sizes, expected):
    fit([loop := li.DDSUD(**sizes), li.WeightedSampling()], train=loader(drop_last=True), max_epochs=1)
    assert [report["labelled_examples"] for report in loop.rounds] == expected


def test_the_pool_is_the_loaders_own_split():
    fit(
        [li.DDSUD(initial=5, step=20, budget=1.0)],
        train=loader(sampler=SubsetRandomSampler(range(30, 61))),
        max_epochs=1,
    )
    assert sorted(pd.read_csv("picks.csv")["row"]) == list(range(30, 61))


def test_sabi_samples_within_each_rounds_labelled_set():
    fit([li.SABI(warmup_epochs=2), loop := li.DDSUD(**SIZES)], module := Toy(), max_epochs=4)
    for number in range(3):
        seen = {epoch: module.seen[4 * number + epoch] for epoch in range(4)}
        assert_followed("sabi", seen, rows=sorted(picked(loop, number)), epochs=4)


def test_scrambling_the_labels_never_asked_for_changes_nothing():
    class Peeks(Toy):
        def set_class_counts(self, counts, drawn):
            self.model[3].bias.data[: len(counts)] += 0.01 * counts

    def run(labels):
        torch.manual_seed(0)
        callbacks = [li.DDSUD(**SIZES), li.SABI(warmup_epochs=2)]
        fit(callbacks, module := Peeks(), loader(TensorDataset(X, labels)), loader(), max_epochs=3)
        return picked(callbacks[0]), plain(module.state_dict())

    picks, weights = run(Y)
    scrambled = torch.randint(3, Y.shape).index_copy(0, torch.tensor(picks), Y[picks])
    assert run(scrambled) == (picks, weights)


@pytest.mark.parametrize("early_stopping", [False, True])
def test_resuming_from_any_round(tmp_path, early_stopping):
    def run(seed, *extra, **settings):
        torch.manual_seed(seed)
        loop, module = li.DDSUD(**SIZES), Scheduled()
        stopper = EarlyStopping("val_loss", patience=2 if early_stopping else 99, min_delta=99)
        fit([loop, li.SABI(warmup_epochs=2), stopper, *extra], module, max_epochs=3 + early_stopping, **settings)
        return loop.picks.tolist(), plain(module.state_dict()), [report["val_loss"] for report in loop.rounds]

    unbroken = run(0, *savers(tmp_path / "saved"))
    for name in ("end-0", "end-2", "step-2-1", "validation-2-1", "step-3-0", "end-4", "end-5", "step-7-2", "end-8"):
        assert run(1, ckpt_path=tmp_path / f"saved/{name}.ckpt") == unbroken, name


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"strategy": "easal"}, {}, "need a tagging task"),
        ({"self_training": 1}, {}, "need a tagging task"),
        ({"self_training": -1}, {}, "0 or more"),
        ({"unit": "tokens"}, {}, "budget in tokens"),
        ({"patience": 2}, {}, "needs a ModelCheckpoint or EarlyStopping"),
        ({"strategy": "best"}, {}, "must be one of"),
        ({"step": 0}, {}, "above 0"),
        ({}, {"max_epochs": -1}, "length of a round"),
    ],
)
def test_refusals(options, settings, message):
    with pytest.raises(li.ImbalanceError, match=message):
        fit([li.ActiveLearningLoop(**options)], **settings)


def test_fast_dev_run():
    tiny.trainer(loop := li.DDSUD(), fast_dev_run=True).fit(Toy(), loader(), loader())
    assert len(loop.rounds) == 1
