"""Users' modules of many shapes, and data to train them on."""

import lightning.pytorch as pl
import torch
from sklearn.metrics import balanced_accuracy_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests import tiny


def rows(size, shares=(0.9, 0.07, 0.03), seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.multinomial(torch.tensor(shares), size, True, generator=generator)
    return torch.randn(size, 8, generator=generator) + 1.5 * F.one_hot(labels, 8), labels


def loaders(shares=(0.9, 0.07, 0.03), batch_size=64, pack=TensorDataset):
    train, val = (pack(*rows(size, shares, seed=size)) for size in (1280, 700))
    return DataLoader(train, batch_size, shuffle=True), DataLoader(val, 256)


def mlp(width=3, bias=True):
    return nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, width, bias=bias))


def classes_of(outputs):
    outputs = outputs.float().reshape(len(outputs), -1)
    return outputs.argmax(1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).long()


class Net(pl.LightningModule):
    """Keeps the decisions of its latest validation, and the labels that it was trained on."""

    def __init__(self, net=None, loss=F.cross_entropy, learning_rate=0.01):
        super().__init__()
        self.net, self.criterion, self.learning_rate = mlp() if net is None else net, loss, learning_rate
        self.validated, self.drawn = [], []

    def forward(self, x):
        return self.net(x)

    def unpack(self, batch):
        return batch

    def training_step(self, batch, batch_idx):
        x, y = self.unpack(batch)
        self.drawn += y.tolist()
        return self.criterion(self(x), y)

    def on_validation_epoch_start(self):
        self.validated = []

    def validation_step(self, batch, batch_idx):
        self.validated.append(classes_of(self(self.unpack(batch)[0])))

    def predict_step(self, batch, batch_idx):
        return self(self.unpack(batch)[0])

    def configure_optimizers(self):
        return torch.optim.Adam([own for own in self.parameters() if own.requires_grad], self.learning_rate, eps=1e-4)


def binary_loss(logits, y, **options):
    return F.binary_cross_entropy_with_logits(logits.flatten(), y.to(logits), **options)


def fit(module, *callbacks, data=None, ckpt_path=None, **settings):
    trainer = tiny.trainer(*callbacks, **{"max_epochs": 3, **settings})
    trainer.fit(module, *(data or loaders()), ckpt_path=ckpt_path)
    return trainer


def mean_recall(module, shares=(1.0, 1.0, 1.0)):
    """Score the weights alone, on new rows."""
    x, y = rows(3000, shares, seed=1)
    return balanced_accuracy_score(y, classes_of(module.eval().float()(x)))
