"""The folder that holds one run's config, checkpoints, logs and results."""

import json
import math
import secrets
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only

from lightning_imbalance.metrics import Scores
from lightning_imbalance.reports.spreadsheet import write_csv

RUN_FORMAT = 1


@dataclass
class RunFolder:
    """A run's folder. Only rank 0 writes to it, so the other ranks need not agree on its name."""

    path: Path

    @classmethod
    def choose(cls, root: str | Path, recipe_names: list[str], resumed: str | None) -> "RunFolder":
        """Name a new folder under ``root``. A resumed run carries on in its own."""
        if resumed is not None and (Path(resumed).parent / "config.yaml").is_file():
            return cls(Path(resumed).parent)
        stamp = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        return cls(Path(root).expanduser() / "-".join([*recipe_names, stamp]))

    def log_subfolder(self) -> str:
        """Say where the CSV log goes. CSVLogger would delete the log of the run's earlier part."""
        names = (f"resumed-{number}" if number else "" for number in count())
        return next(name for name in names if not (self.path / name / "metrics.csv").exists())

    @rank_zero_only
    def begin(self, config: str, datamodule: Any) -> None:
        """Write what is known before training."""
        logs = self.path / self.log_subfolder()
        logs.mkdir(parents=True, exist_ok=True)
        (logs / "config.yaml").write_text(config, "utf-8")
        conflicts = getattr(datamodule, "conflicts", None)
        if conflicts is not None and not conflicts.empty:
            write_csv(conflicts, self.path / "conflicts.csv")
        rank_zero_info(f"Run folder: {self.path}")

    def finish(self, results: dict[str, Any], scores: Scores | None) -> None:
        """Write ``metrics.json`` and ``per_class.csv``, and say what the reader must know."""
        defined = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in results.items()}
        (self.path / "metrics.json").write_text(json.dumps({"format": RUN_FORMAT, **defined}, indent=2) + "\n", "utf-8")
        if scores is not None:
            write_csv(pd.DataFrame(scores.per_class), self.path / "per_class.csv")
        if results["after_warmup"] is False:
            rank_zero_info("The best checkpoint is from the warm-up, so its scores are those of plain shuffling.")
        for note in results["notes"]:
            rank_zero_info(note)
        rank_zero_info(f"Results: {self.path / 'metrics.json'}")
