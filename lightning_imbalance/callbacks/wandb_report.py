"""Per-class tables and plots for Weights & Biases."""

import math
from typing import override

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger

from lightning_imbalance.extras import require

_PLOTTED = ("f1", "sensitivity", "specificity", "train_examples", "draws_per_epoch")


class WandbReport(Callback):
    """Logs each class's scores as a table and as bar charts, when training ends and after a test.

    It reads the ``scores`` that this package's modules keep. The command line adds it to any run that logs to W&B.
    """

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer, "val")

    @override
    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer, "test")

    def _log(self, trainer: Trainer, stage: str) -> None:
        scores = getattr(trainer.lightning_module, "scores", {}).get(stage)
        if scores is None or not trainer.is_global_zero:
            return
        wandb = require("wandb", "wandb")
        columns = scores.per_class
        rows = [[_defined(value) for value in row] for row in zip(*columns.values(), strict=True)]
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                table = wandb.Table(columns=list(columns), data=rows)
                plots = {
                    f"{stage}/{name}_by_class": wandb.plot.bar(table, "class", name, title=f"{stage}: {name}")
                    for name in _PLOTTED
                    if name in columns
                }
                logger.log_metrics({f"{stage}/per_class": table, **plots}, step=trainer.global_step)


def _defined(value: object) -> object:
    return None if isinstance(value, float) and math.isnan(value) else value
