"""A run's best and last checkpoints, and its log: each is whole whenever the run is stopped."""

import io
import math
import os
import time
import zipfile
from pathlib import Path
from typing import Any, override

import pandas as pd
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only
from torch import Tensor

from lightning_imbalance.atomic import write_whole
from lightning_imbalance.integration.fit_loop import scalar_metrics
from lightning_imbalance.metrics.scores import lower_is_better, validation_loss
from lightning_imbalance.serving.storage import read_checkpoint


class WholeCheckpoints(TorchCheckpointIO):
    """Lightning writes into the temporary folder and moves the file, which between file systems is a copy."""

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            torch.save(checkpoint, content := io.BytesIO())
            write_whole(path, content.getbuffer())


class RunLog(CSVLogger):
    """Writes ``metrics.csv`` anew every few seconds, where CSVLogger appends to it and rewrites it in place."""

    def __init__(self, folder: Path, subfolder: str) -> None:
        super().__init__(folder, name="", version=subfolder)
        self._rows: list[dict[str, Any]] = []
        self._next_save = 0.0

    @override
    @rank_zero_only
    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        self._rows.append({**{name: float(value) for name, value in metrics.items()}, "step": step})

    @override
    def save(self) -> None:
        if time.monotonic() > self._next_save:
            self.finalize("running")

    @override
    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        self.finalize("running")

    @override
    @rank_zero_only
    def finalize(self, status: str) -> None:
        started = time.monotonic()
        if self._rows:
            table = pd.DataFrame(self._rows).sort_index(axis=1)
            write_whole(Path(self.log_dir, "metrics.csv"), table.to_csv(index=False, float_format="%.10g"))
        self._next_save = started + max(5, 100 * (time.monotonic() - started))


class RunCheckpoint(ModelCheckpoint):
    """Keeps ``<name>.ckpt`` in a run's folder, even a moved one. A tie goes to the lower validation loss."""

    def __init__(self, folder: Path, name: str, monitor: str | None = None) -> None:
        mode = "min" if monitor is None or lower_is_better(monitor) else "max"
        when = True if monitor is None else None
        super().__init__(folder, name, monitor, mode=mode, save_on_train_epoch_end=when, enable_version_counter=False)  # type: ignore[arg-type]
        self.path = Path(os.path.realpath(folder), f"{name}.ckpt")
        self._best_loss = math.inf

    @property
    @override
    def state_key(self) -> str:
        return super().state_key.replace(type(self).__name__, "ModelCheckpoint", 1)

    @override
    def check_monitor_top_k(self, trainer: Trainer, current: Tensor | None = None) -> bool:
        loss = validation_loss(scalar_metrics(trainer))
        ties = current is not None and [float(score) for score in self.best_k_models.values()] == [float(current)]
        is_better = super().check_monitor_top_k(trainer, current)
        if is_better := trainer.strategy.broadcast(bool(is_better or (ties and loss < self._best_loss))):
            self._best_loss = loss
        return is_better

    @override
    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "best_loss": self._best_loss}

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        callbacks = checkpoint.get("callbacks", {})
        if (state := callbacks.get(self.state_key)) is None:
            return
        if trainer.state.fn != "fit":
            callbacks[self.state_key] = self.state_dict()
            return
        present = read_checkpoint(self.path) if is_whole(self.path) else None
        if self.monitor is not None and present is None and state["best_model_path"]:
            rank_zero_info(f"{self.path} is missing or damaged, so the best checkpoint will be the best from here on.")
        if self.monitor is not None and present is not None and present["global_step"] > checkpoint["global_step"]:
            state = present.get("callbacks", {}).get(self.state_key, state)  # the run had gone further, and done better
        path = str(self.path) if present is not None and (state["best_model_path"] or self.monitor is None) else ""
        scores = dict.fromkeys(
            [path] * bool(path and state["best_k_models"]), next(iter(state["best_k_models"].values()), None)
        )
        moved = {"dirpath": self.dirpath, "best_model_path": path, "kth_best_model_path": path, "best_k_models": scores}
        callbacks[self.state_key] = state | moved

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._best_loss = state_dict.get("best_loss", -math.inf)  # if it is not known, a tie keeps the earlier one


def is_whole(checkpoint: Path) -> bool:
    """Tell whether a checkpoint, which is a zip archive with checksums, is there and undamaged."""
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile) as _:
        return False
