"""Starts a cosine head from the class means."""

from typing import override

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch.nn import functional as F

from lightning_imbalance.callbacks.part import Part
from lightning_imbalance.callbacks.rebalance.head import sample_table
from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.integration.scoring import trial
from lightning_imbalance.nn.heads import CosineHead


class CosineHeadStart(Part):
    """Points each class's weights in a new :class:`CosineHead` at its mean features, over a sample of each class.

    Adapters then need not make up for a random head, as in LIFT (https://arxiv.org/abs/2309.10019). It is for this
    package's classifiers, and leaves a multi-label head, and any other kind, alone.
    """

    role = "head"
    saved = ("has_started",)

    @override
    def reset(self) -> None:
        self.has_started = False

    @override
    def connect(self, run: Run) -> None:
        run.needs.add("scoring")

    @override
    def start(self, run: Run) -> None:
        head = getattr(run.module, "head", None)
        is_new = not (self.has_started or getattr(run.module, "is_adapted", False))
        if isinstance(head, CosineHead) and is_new and not run.plan.examples.are_sets:
            with trial(run.trainer):
                sample = sample_table(run, "head")
            features = F.normalize(sample.extra)
            sums = torch.zeros(head.weight.shape).index_add_(0, sample.labels, features - features.mean(0))
            means = run.trainer.strategy.broadcast(F.normalize(sums)).to(head.weight)
            head.weight.data.copy_(means.where(means.any(1, keepdim=True), head.weight))
            rank_zero_info("The cosine head starts from the class means.")
        self.has_started = True
