"""Lets a run be stopped at any time, by a signal or by its cluster, and go on as if it had not been."""

import hashlib
import os
import signal
import threading
from pathlib import Path
from typing import Any, override

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_info

from lightning_imbalance.callbacks.coordinator import run_of
from lightning_imbalance.integration.fit_loop import epoch_is_complete


class SavesWhenSignalled(Callback):
    """Answers SIGTERM and SLURM's requeue signal after the next optimiser step, from where a resume is exact.

    Lightning alone would save nothing at SIGTERM and exit with status 0, and would save in mid-step at the other.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._received = 0
        self._handlers: dict[int, Any] = {}

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        cluster: Any = getattr(trainer.strategy, "cluster_environment", None) or SLURMEnvironment()
        requeues = SLURMEnvironment.detect() and getattr(cluster, "auto_requeue", False)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, cluster.requeue_signal) if requeues else (signal.SIGTERM,):
                self._handlers[number] = signal.signal(number, self._note)  # Lightning restores them after the fit
        # Lightning does not save that a run had stopped early.
        has_rounds = "rows" in getattr(run_of(trainer), "parts", ())
        trainer.should_stop |= not has_rounds and any(
            s.wait_count >= max(s.patience, 1) for s in trainer.early_stopping_callbacks
        )

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        if (index + 1) % trainer.accumulate_grad_batches and not epoch_is_complete(trainer):
            return
        if trainer.world_size > 1 and index % 10:  # asking the other ranks waits for the device
            return
        if not trainer.strategy.reduce_boolean_decision(bool(self._received), all=False):
            return
        ends = trainer.strategy.reduce_boolean_decision(self._received == signal.SIGTERM, all=False)
        number, self._received = self._received, 0
        trainer.save_checkpoint(self._path, weights_only=False)
        if ends:
            config = self._path.with_name("config.yaml")
            rank_zero_info(f"Stopped by SIGTERM. To go on: fit --config {config} --ckpt_path {self._path}")
            raise SystemExit(128 + signal.SIGTERM)
        number = number or max(self._handlers.keys() - {signal.SIGTERM})
        if callable(handler := self._handlers[number]):
            handler(number, None)  # Lightning's own, which has the job requeued

    def _note(self, number: int, frame: Any) -> None:
        self._received = signal.SIGTERM if self._received == signal.SIGTERM else number


def cluster_job_name(args: list[str]) -> str | None:
    """Name this command within its SLURM batch job. A requeued job keeps its id, and runs its script from the start."""
    job = os.environ.get("SLURM_JOB_ID")
    if job is None or SLURMEnvironment.job_name() in ("bash", "interactive"):
        return None
    return f"job{job}-{hashlib.sha256(repr(args).encode()).hexdigest()[:6]}"


def was_requeued() -> bool:
    """Tell whether SLURM has started this job before."""
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
