"""A user's module and data, and the check that a run followed its method.

The first input of every row is its number, so the module can write down what it was given.
"""

import statistics
from collections import Counter, defaultdict

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

import lightning_imbalance as li
from tests import reference, tiny

SIZE, EPOCHS, WARMUP = 61, 5, 2


def four_parts(warmup_epochs=WARMUP, allow_weighted_loss=False, **history):
    sampling = li.AdaptiveSampling(allow_weighted_loss=allow_weighted_loss)
    return [sampling, li.SelectionPressure(), li.AdaptiveWarmup(warmup_epochs), li.PredictionHistory(**history)]


def whole(kind):
    return lambda **options: [kind(**{"warmup_epochs": WARMUP, **options})]


METHODS = {
    "sabi": whole(li.SABI),
    "parts": four_parts,
    "sab": whole(li.SAB),
    "recency-bias": whole(li.RecencyBias),
    "active-bias": whole(li.ActiveBias),
    "ws": lambda **options: [
        li.WeightedSampling(**{k: v for k, v in options.items() if k not in ("logits", "source")})
    ],
    "rebalance": lambda logits=None, labels=None, source=None: [
        li.Rebalance(labels=labels, logits="model" if callable(logits) else logits)
    ],
}
BY_CLASS_SIZE = ("ws", "rebalance")
WITH_HISTORY = [name for name in METHODS if name not in BY_CLASS_SIZE]


def examples(counts=(40, 15, 6), seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.repeat_interleave(torch.tensor(counts))[torch.randperm(sum(counts), generator=generator)]
    features = torch.randn(len(labels), 4, generator=generator) + F.one_hot(labels, 4)
    return torch.column_stack([torch.arange(len(labels)), features]), labels


X, Y = examples()


def loader(dataset=None, **options):
    return DataLoader(TensorDataset(X, Y) if dataset is None else dataset, **{"batch_size": 8, **options})


class Items(Dataset):
    """Serves whatever ``make`` builds from a row's input and label."""

    def __init__(self, make=lambda x, y: (x, y), **attributes):
        vars(self).update(attributes, make=make, loads=0)

    def __len__(self):
        return SIZE

    def __getitem__(self, row):
        self.loads += 1
        return self.make(X[row], int(Y[row]))


def network(outputs=3):
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, outputs))


class Steps:
    """The steps of a module, for either Lightning package."""

    def __init__(self, model=None, learning_rate=0.3):
        super().__init__()
        self.model = network() if model is None else model
        self.learning_rate = learning_rate
        self.seen = defaultdict(list)

    def forward(self, x):
        return self.model(x[:, 1:])

    def unpack(self, batch):
        return batch[0], batch[1]

    def logits_of(self, x):
        return self(x)

    def training_step(self, batch, batch_idx):
        x, y = self.unpack(batch)
        logits = self.logits_of(x)
        self.note(x, logits, y)
        return self.loss(logits, y)

    def loss(self, logits, y):
        return F.cross_entropy(logits, y)

    def validation_step(self, batch, batch_idx):
        x, y = self.unpack(batch)
        self.log("val_loss", F.cross_entropy(self.logits_of(x), y), batch_size=len(y))

    @torch.compiler.disable
    def note(self, x, logits, y):
        confidence = logits.detach().float().softmax(1)[range(len(y)), y]
        self.seen[self.current_epoch] += zip(
            x[:, 0].round().long().tolist(), logits.argmax(1).tolist(), confidence.tolist(), strict=True
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.learning_rate, momentum=0.8)


class Toy(Steps, pl.LightningModule):
    pass


def fit(callbacks, module=None, train=None, val=None, ckpt_path=None, **settings):
    module = Toy() if module is None else module
    train = loader(shuffle=True) if train is None else train
    trainer = tiny.trainer(*callbacks, **{"max_epochs": EPOCHS, **settings})
    val = DataLoader(train.dataset, 32, collate_fn=train.collate_fn) if val is None else val
    trainer.fit(module, train, val, ckpt_path=ckpt_path, weights_only=True)
    return trainer


def planned_probabilities(method, seen, labels, num_classes, warmup, epochs):
    """Yield each epoch's probabilities, worked out in plain Python from what the module wrote down."""
    histories, confidences = {row: [] for row in labels}, {row: [] for row in labels}
    classes, first_entropy = list(labels.values()), 0.0
    for epoch in sorted(seen):
        if method in BY_CLASS_SIZE or epoch < warmup:
            yield reference.class_prior(classes, 0.5 if method in BY_CLASS_SIZE else 0)
        elif method == "active-bias":
            yield reference.active_bias(list(confidences.values()))
        elif method == "recency-bias":
            entropies = [reference.uncertainty(histories[row][-10:], None, num_classes) for row in labels]
            yield reference.sab(entropies, 100 ** (1 - (epoch - warmup) / max(epochs - 1 - warmup, 1)))
        else:
            entropies = [reference.uncertainty(histories[row][-warmup:], labels[row], num_classes) for row in labels]
            entropy = statistics.fmean(entropies)
            first_entropy = first_entropy or entropy
            pressure = reference.pressure(100, first_entropy, entropy, len(labels)) if first_entropy else 100
            yield (
                reference.sab(entropies, pressure) if method == "sab" else reference.sabi(entropies, classes, pressure)
            )
        for row, predicted in {row: predicted for row, predicted, _ in seen[epoch]}.items():
            histories[row].append(predicted)
        for row, _, confidence in seen[epoch]:
            confidences[row].append(confidence)


def assert_followed(method, seen, labels=Y, rows=range(SIZE), num_classes=3, warmup=WARMUP, epochs=EPOCHS, draws=None):
    """Check that each epoch drew every row as often as its probability says, rounded up or down."""
    labels = {row: int(labels[row]) for row in rows}
    draws = draws or len(labels)
    assert sorted(seen) == list(range(epochs))
    for epoch, probabilities in enumerate(planned_probabilities(method, seen, labels, num_classes, warmup, epochs)):
        assert len(seen[epoch]) == draws
        counts = Counter(row for row, _, _ in seen[epoch][: len(labels)])  # later ones pad the ranks' shards
        assert counts.keys() <= labels.keys()
        for row, probability in zip(labels, probabilities, strict=True):
            excess = counts[row] - len(labels) * probability
            assert excess < 1 - 1e-9 and (draws < len(labels) or excess > -1 + 1e-9), f"row {row} in epoch {epoch}"


def rows_drawn(seen):
    return {epoch: [row for row, _, _ in draws] for epoch, draws in seen.items()}
