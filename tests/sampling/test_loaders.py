"""Every sampling callback works on data sets and loaders that know nothing of it."""

from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torch.utils import data

from lightning_imbalance.core.labels import read_targets
from tests import tiny
from tests.sampling.toys import EPOCHS, METHODS, SIZE, Items, Toy, X, Y, assert_followed, fit, loader


class Named(Toy):
    def unpack(self, batch):
        return batch["x"], batch["label"]


class LabelComesLast(Toy):
    def unpack(self, batch):
        return batch[0], batch[2]


class AnyShape(Toy):
    def unpack(self, batch):
        return batch[0], batch[1].argmax(1) if batch[1].shape[1:] == (3,) else batch[1].flatten().long()


def hugging_face():
    import datasets

    return datasets.Dataset.from_dict({"x": X.tolist(), "label": Y.tolist()}).shuffle(seed=0).with_format("torch")


def row_from_pixel(image):
    return X[np.asarray(image).flat[0]]


def image_folder():
    from torchvision.datasets import ImageFolder

    for row, label in enumerate(Y.tolist()):
        (folder := Path("images", str(2 - label))).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), row).save(folder / f"{row}.png")
    return ImageFolder("images", row_from_pixel, target_transform=lambda label: 2 - label)


def medmnist_set():
    import medmnist

    class Short(medmnist.BloodMNIST):  # the package insists on the official size
        def __len__(self):
            return SIZE

    images = np.arange(SIZE, dtype=np.uint8)[:, None, None].repeat(2, 1).repeat(2, 2)
    np.savez("bloodmnist.npz", train_images=images, train_labels=Y[:, None].numpy().astype(np.uint8))
    return Short("train", row_from_pixel, root=".")


def nested():
    whole, order = data.TensorDataset(X, Y), torch.randperm(SIZE)
    first = data.Subset(data.Subset(whole, order[:40]), list(range(39, 9, -1)))
    return data.ConcatDataset(
        [
            first,
            data.Subset(Items(lambda x, y: (x, torch.tensor(y))), order[:10].numpy()),
            data.Subset(whole, order[40:].tolist()),
        ]
    )


DATASETS = {
    "only in __getitem__": (Items, Toy),
    "dict": (lambda: Items(lambda x, y: {"id": 7, "x": x, "label": y}), Named),
    "with an index": (lambda: Items(lambda x, y: (x, y, int(x[0]))), Toy),
    "after an index": (lambda: Items(lambda x, y: (x, int(x[0]), y, 1.0)), LabelComesLast),
    "label last": (lambda: data.TensorDataset(X, torch.ones(SIZE, 5, dtype=torch.long), Y), LabelComesLast),
    "one-hot": (lambda: data.TensorDataset(X, F.one_hot(Y).float()), AnyShape),
    "targets counted from 1": (lambda: Items(targets=(Y + 1).tolist()), Toy),
    "stale targets": (lambda: Items(targets=Y.flip(0)), Toy),
    "nested": (nested, Toy),
    "ImageFolder": (image_folder, Toy),
    "MedMNIST": (medmnist_set, AnyShape),
    "Hugging Face": (hugging_face, Named),
}


@pytest.mark.parametrize("name", DATASETS)
def test_where_the_labels_are(method, name):
    make, kind = DATASETS[name]
    fit(METHODS[method](), module := kind(), loader(make(), shuffle=True))
    assert_followed(method, module.seen)


def test_stored_labels_spare_loading_the_items():
    dataset = Items(targets=[["cat", "dog", "owl"][label] for label in Y])
    assert torch.equal(read_targets(dataset, torch.arange(SIZE)).labels, Y)
    assert dataset.loads < 20


def test_labels_given_by_the_user(method):
    def collate(items):
        return torch.stack([x for x, _ in items]), torch.tensor([len(name) for _, name in items])

    train = loader(Items(lambda x, y: (x, "x" * y)), collate_fn=collate)
    fit(METHODS[method](labels=Y.tolist()), module := Toy(), train)
    assert_followed(method, module.seen)


@pytest.mark.parametrize(
    ("options", "draws"),
    [
        ({"num_workers": 2, "in_order": False}, SIZE),
        ({"num_workers": 2, "persistent_workers": True}, SIZE),
        ({"drop_last": True}, 56),
        ({"batch_size": 1, "batch_sampler": data.BatchSampler(data.RandomSampler(range(SIZE)), 10, True)}, 60),
        ({"sampler": data.DistributedSampler(range(SIZE), 1, 0)}, SIZE),
    ],
    ids=["workers", "persistent", "drop_last", "BatchSampler", "DistributedSampler"],
)
def test_loader_settings(method, options, draws):
    fit(METHODS[method](), module := Toy(), loader(**options))
    assert_followed(method, module.seen, draws=draws)


def test_a_subset_sampler_stays_the_split(method):
    rows = torch.randperm(SIZE)[:37].tolist()
    fit(METHODS[method](), module := Toy(), loader(sampler=data.SubsetRandomSampler(rows)))
    assert_followed(method, module.seen, rows=rows)


def test_a_random_sampler_keeps_its_epoch_length(method):
    fit(METHODS[method](), module := Toy(), loader(sampler=data.RandomSampler(range(SIZE), num_samples=20)))
    assert [len(epoch) for epoch in module.seen.values()] == [20] * EPOCHS


@pytest.mark.parametrize("reload", [0, 1])
def test_a_datamodule(method, reload):
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return loader(shuffle=True)

        def val_dataloader(self):
            return loader()

    trainer = tiny.trainer(*METHODS[method](), max_epochs=EPOCHS, reload_dataloaders_every_n_epochs=reload)
    trainer.fit(module := Toy(), datamodule=Data())
    assert_followed(method, module.seen)
