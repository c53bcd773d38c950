"""Batch samplers, streams and several loaders."""

import datasets
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.nn import functional as F
from torch.utils import data
from transformers.trainer_pt_utils import LengthGroupedSampler

import lightning_imbalance as li
from tests import tiny
from tests.sampling import loaders, resuming
from tests.sampling.loaders import DATASET, LENGTHS, Stream
from tests.sampling.toys import METHODS, SIZE, Toy, X, Y, assert_followed, examples, fit, loader, network


def in_one_bucket(batch):
    return len({(LENGTHS[row] - 1) // 10 for row in batch}) == 1


GROUPED = {
    "tokens": (loaders.by_tokens, lambda batch: sum(LENGTHS[row] for row in batch) <= 150),
    "buckets": (lambda: data.DataLoader(DATASET, batch_sampler=loaders.Buckets(LENGTHS)), in_one_bucket),
    "in advance": (lambda: data.DataLoader(DATASET, batch_sampler=loaders.BucketsInAdvance(LENGTHS)), in_one_bucket),
    "hugging face": (
        lambda: data.DataLoader(
            DATASET, 6, sampler=LengthGroupedSampler(6, lengths=LENGTHS, generator=torch.Generator())
        ),
        lambda batch: (own := [LENGTHS[row] for row in batch[1:]]) == sorted(own, reverse=True),
    ),
}


@pytest.mark.parametrize("method", ["ws", "sabi", "rebalance"])
@pytest.mark.parametrize("kind", GROUPED)
def test_a_batch_sampler_keeps_its_grouping(kind, method):
    make, is_kept = GROUPED[kind]
    batches, state = loaders.grouped_run(method, make, *resuming.savers("saved"), max_epochs=8)
    assert all(map(is_kept, batches))
    drawn = Y[[row for batch in batches[len(batches) // 2 :] for row in batch]]
    assert (drawn == 2).float().mean() > 0.14  # of which the data has 0.10
    resumed, resumed_state = loaders.grouped_run(method, make, max_epochs=8, ckpt_path="saved/step-5-2.ckpt")
    assert resumed == batches[-len(resumed) :] and resumed_state == state


def test_a_sampler_that_is_fed_gets_the_plans_very_draws():
    fit(METHODS["sabi"](), module := Toy(), GROUPED["hugging face"][0]())
    assert_followed("sabi", module.seen)


def test_a_sampler_that_balances_already_is_refused():
    balanced = [[int((c == Y).nonzero()[n % 6]) for c in range(3)] for n in range(20)]
    with pytest.raises(li.ImbalanceError, match="may balance the classes already"):
        fit([li.Rebalance()], train=data.DataLoader(DATASET, batch_sampler=balanced))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_streams_labels_are_counted_across_a_resume(workers):
    unbroken = loaders.streamed_run(workers)
    assert unbroken[0] == [80, 30, 10]
    if not workers:
        torch.manual_seed(0)
        train, val = (data.DataLoader(Stream(*examples((40, 15, 5), seed)), 6) for seed in (0, 1))
        fit([li.Rebalance(), ModelCheckpoint("saved", "first")], Toy(), train, val, max_epochs=1)
        assert loaders.streamed_run(ckpt_path="saved/first.ckpt") == unbroken


def test_a_stream_that_runs_only_once_loses_no_row():
    class Once(data.IterableDataset):
        def __init__(self):
            self.rows = zip(X, Y, strict=True)

        def __iter__(self):
            return self.rows

    fit([li.Rebalance()], module := Toy(), data.DataLoader(Once(), 8), loader(), max_epochs=1)
    assert [row for row, _, _ in module.seen[0]] == list(range(SIZE))


class Linear(Toy):
    def __init__(self):
        super().__init__(network()[:1].append(torch.nn.Linear(8, 3)), 0.02)

    def unpack(self, batch):
        return (batch["x"], batch["label"]) if isinstance(batch, dict) else batch


def balanced_accuracy(module):
    x, y = examples((2000, 2000, 2000), 2)
    return float((module.cpu()(x).argmax(1) == y).float().mean())


@pytest.mark.parametrize("objective", ["balanced_accuracy", None])
def test_a_hugging_face_stream_is_rebalanced_as_an_ordinary_loader_is(objective):
    (x, y), val = examples((1500, 150, 30)), loader(data.TensorDataset(*examples((500, 50, 20), 1)), batch_size=600)
    stream = datasets.Dataset.from_dict({"x": x, "label": y}).to_iterable_dataset().with_format("torch")
    scores = []
    for train in (stream, [{"x": a, "label": b} for a, b in zip(x, y, strict=True)]):
        torch.manual_seed(0)
        rows = [{"x": a, "label": b} for a, b in val.dataset]
        callback = li.Rebalance(objective, power=0.5 if objective else 1.0, class_mean_head=False, blend=0)
        fit([callback], module := Linear(), data.DataLoader(train, 32), data.DataLoader(rows, 600), max_epochs=3)
        scores.append(balanced_accuracy(module))
    assert min(scores) > 0.57  # the best possible is 0.63, and always the largest class 0.33


@pytest.mark.parametrize("method", ["sabi", "ws"])
def test_methods_that_draw_say_that_they_need_row_ids(method):
    with pytest.raises(li.ImbalanceError, match="needs row ids"):
        fit(METHODS[method](), train=data.DataLoader(Stream(X, Y), 8))


class SemiSupervised(Toy):
    def training_step(self, batch, batch_idx):
        [others], labelled = batch.values() if isinstance(batch, dict) else batch
        with torch.no_grad():
            guessed = self(others).argmax(1)
        return super().training_step(labelled, batch_idx) + 0.1 * F.cross_entropy(self(others), guessed)


@pytest.mark.parametrize("method", ["sabi", "ws", "rebalance"])
@pytest.mark.parametrize("form", ["dict", "list", "combined", "cycled"])
def test_the_named_loader_among_several(form, method):
    others = data.DataLoader(data.TensorDataset(torch.randn({"cycled": 80, "combined": 99}.get(form, 20), 5)), 5)
    given = [others, loader()] if form == "list" else {"others": others, "labelled": loader()}
    name, options = 1 if form == "list" else "labelled", {"warmup_epochs": 2} if method == "sabi" else {}
    callback = {"sabi": li.SABI, "ws": li.WeightedSampling, "rebalance": li.Rebalance}[method](loader=name, **options)
    trainer = tiny.trainer(callback, max_epochs=5)
    trainer.fit(module := SemiSupervised(), CombinedLoader(given) if form == "combined" else given, loader())
    if form == "cycled":
        assert all([own[0] for own in seen[:SIZE]] == [own[0] for own in seen[SIZE:]] for seen in module.seen.values())
    else:
        assert_followed(method, module.seen)
    assert trainer.train_dataloader[name] is given[name]
