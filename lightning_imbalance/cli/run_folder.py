"""Writes the folder that holds one run's config, checkpoints, logs and results."""

import json
import math
import secrets
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only

from lightning_imbalance.atomic import remove_drafts, write_whole
from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.callbacks.sampling.history import PredictionHistory
from lightning_imbalance.cli.checkpoints import is_whole
from lightning_imbalance.cli.interruptions import cluster_job_name, was_requeued
from lightning_imbalance.data.base import SplitDataModule
from lightning_imbalance.labelling.datamodules import PoolDataModule
from lightning_imbalance.metrics.scores import absence_notes
from lightning_imbalance.modules.base import CHECKPOINT_KEY, TaskModule
from lightning_imbalance.reports.hard_examples import hard_examples
from lightning_imbalance.reports.intervals import score_intervals
from lightning_imbalance.reports.predictions import evaluated_table
from lightning_imbalance.reports.saved_run import RUN_FORMAT, SavedRun
from lightning_imbalance.reports.spreadsheet import write_csv


class RunFolder(SavedRun):
    """A run's folder. Only rank 0 writes to it, so the other ranks need not agree on its name."""

    @classmethod
    def choose(
        cls, root: str | Path, recipe_names: list[str], args: list[str], resumed: str | None
    ) -> tuple["RunFolder", str | Path | None]:
        """Name a run's folder and the checkpoint that it starts from. A resumed or requeued run goes on in its own."""
        root, job = Path(root).expanduser(), cluster_job_name(args)
        if resumed is not None and (Path(resumed).parent / "config.yaml").is_file():
            folder = cls(Path(resumed).parent)
            return folder, (was_requeued() and folder.last_checkpoint) or resumed
        if job is not None and (was_requeued() or not cls(root / "-".join([*recipe_names, job])).is_finished):
            folder = cls(root / "-".join([*recipe_names, job]))
            return folder, folder.last_checkpoint or resumed
        return cls(root / "-".join([*recipe_names, f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"])), resumed

    @property
    def last_checkpoint(self) -> Path | None:
        """The checkpoint to resume from, if there is one."""
        return path if (path := self.path / "last.ckpt").is_file() else None

    @property
    def is_damaged(self) -> bool:
        """Whether a file that the run's results depend on cannot be read."""
        checkpoints_are_whole = all(map(is_whole, self.path.glob("*.ckpt")))
        return not checkpoints_are_whole or (
            self.is_finished and not (self.is_whole and (self.path / "best.ckpt").exists())
        )

    def log_subfolder(self) -> str:
        """Say where the CSV log goes. Each part of a resumed run has its own."""
        names = (f"resumed-{number}" if number else "" for number in count())
        return next(name for name in names if not (self.path / name / "config.yaml").exists())

    @rank_zero_only
    def begin(self, config: str, data: Any) -> None:
        """Write what is known before training."""
        write_whole(self.path / self.log_subfolder() / "config.yaml", config)
        remove_drafts(self.path)
        conflicts = getattr(data, "conflicts", None)
        if conflicts is not None and not conflicts.empty:
            write_csv(conflicts, self.path / "conflicts.csv")
        if isinstance(data, SplitDataModule) and not isinstance(data, PoolDataModule):
            write_csv(data.class_table(data.rows).reset_index(), self.path / "classes.csv")
        rank_zero_info(f"Run folder: {self.path}")

    @rank_zero_only
    def write_hard_examples(self, run: Run | None, data: Any) -> None:
        """Write what a classifier's prediction history says at the end of training, if one was kept."""
        if run is None or not isinstance(data, SplitDataModule) or run.plan.examples.are_tags:
            return
        if (history := run.find(PredictionHistory)) is not None and history.predictions is not None:
            rows = data.served_rows("train").iloc[run.plan.examples.rows.numpy()]
            table = hard_examples(rows, history.predictions, run.plan.examples.labels, data.served_class_names)
            write_csv(table, self.path / "hard_examples.csv")

    def finish(
        self, checkpoint: dict[str, Any], model: Any, data: Any, facts: dict[str, Any], notes: list[str]
    ) -> None:
        """Write the results of the tested checkpoint, ``metrics.json`` last, and say what the reader must know."""
        validated = checkpoint.get(CHECKPOINT_KEY, {}).get("val", {})
        results = {
            "format": RUN_FORMAT,
            "best_epoch": checkpoint["epoch"],
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
            **facts,
            **{f"val/{name}": value for name, value in validated.items()},
            "notes": [*getattr(data, "notes", []), *getattr(data, "caveats", []), *notes],
        }
        if isinstance(model, TaskModule):
            absent = {"val": checkpoint[CHECKPOINT_KEY].get("absent_from_val", [])}
            absent |= {"test": model.scores["test"].absent_classes} if "test" in model.scores else {}
            results["notes"] += [*model.notes(validated), *absence_notes(absent)]
            results["absent_classes"] = absent
        if isinstance(model, TaskModule) and "test" in model.scores:
            results |= self._write_test_tables(model, data)
        defined = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in results.items()}
        write_whole(self.path / "metrics.json", json.dumps(defined, indent=2, ensure_ascii=False) + "\n")
        _announce(results, self.path / "metrics.json")

    def _write_test_tables(self, model: TaskModule, data: Any) -> dict[str, Any]:
        scores = model.scores["test"]
        write_csv(pd.DataFrame(scores.per_class), self.path / "per_class.csv")
        if not isinstance(data, SplitDataModule):
            return {}
        predictions = evaluated_table(data.served_rows("test"), scores.per_example, model.class_names)
        write_csv(predictions, self.path / "test_predictions.csv")
        positive = getattr(getattr(model, "operating_point", None), "name", None)
        intervals = {f"test/{name}": bounds for name, bounds in score_intervals(predictions, positive).items()}
        return {"intervals": intervals, "positive_class": positive, "train_counts": data.train_counts()}


def _announce(results: dict[str, Any], path: Path) -> None:
    for name, (low, high) in results.get("intervals", {}).items():
        rank_zero_info(f"{name}: {results[name]:.4f} (95% interval {low:.4f} to {high:.4f})")
    for name in () if results.get("intervals") else [own for own in results if own.startswith("test")]:
        rank_zero_info(f"{name}: {results[name]:.4f}")
    if results["after_warmup"] is False:
        rank_zero_info("The best checkpoint is from the warm-up, so its scores are those of plain shuffling.")
    for note in results["notes"]:
        rank_zero_info(note)
    rank_zero_info(f"Results: {path}")
