"""A user's multi-label module and data. The first input of every row is its number."""

import json
import random
from collections import defaultdict
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests import tiny
from tests.sampling.toys import METHODS, rows_drawn

SHARES = torch.tensor([0.4, 0.15, 0.05])


def examples(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = (torch.rand(size, 3, generator=generator) < SHARES).float()
    features = torch.randn(size, 3, generator=generator) + 1.5 * labels
    return torch.column_stack([torch.arange(size), features]), labels


def loader(size, seed=0, batch_size=16):
    return DataLoader(TensorDataset(*examples(size, seed)), batch_size)


class Tagger(pl.LightningModule):
    def __init__(self, loss=F.binary_cross_entropy_with_logits, last=nn.Identity, bias=True):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3, bias), last())
        self.loss = loss
        self.seen = defaultdict(list)

    def training_step(self, batch, batch_idx):
        x, y = (batch["x"], batch["labels"]) if isinstance(batch, dict) else (batch[0], batch[-1])
        logits = self.net(x[:, 1:])
        self.seen[self.current_epoch] += zip(x[:, 0].long().tolist(), (logits > 0).tolist(), y.tolist(), strict=True)
        return self.loss(logits, y.float())

    def validation_step(self, batch, batch_idx):
        x, y = (batch["x"], batch["labels"]) if isinstance(batch, dict) else (batch[0], batch[-1])
        self.log("val_loss", self.loss(self.net(x[:, 1:]), y.float()), batch_size=len(y))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def run(method, *extra, seed=0, ckpt_path=None, **settings):
    """Give the rows drawn, and everything that the run ended with."""
    torch.manual_seed(seed)
    callbacks, module = METHODS[method](), Tagger()
    trainer = tiny.trainer(*callbacks, *extra, max_epochs=4, **settings)
    trainer.fit(module, loader(91), loader(61, 1), ckpt_path=ckpt_path, weights_only=True)
    states = [callback.state_dict() for callback in callbacks]
    return rows_drawn(module.seen), {"weights": module.state_dict(), "callbacks": states}


def tickets(count=150):
    """Texts that hold a word for each of their topics. Some have none."""
    rng, rows = random.Random(0), []
    for index in range(count):
        topics = [topic for topic, share in zip(tiny.TOPICS, (0.5, 0.25, 0.12), strict=True) if rng.random() < share]
        words = [*rng.choices(tiny.FILLER, k=2), *(rng.choice(tiny.TOPICS[topic]) for topic in topics), str(index)]
        rows.append((" ".join(words), topics))
    return rows


def write_tickets(path="tickets.jsonl"):
    Path(path).write_text("".join(json.dumps({"text": text, "labels": own}) + "\n" for text, own in tickets()))
    return path
