"""What is reported of each round."""

from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_imbalance.active.pool import EXAMPLE, Pool
from lightning_imbalance.core.adapter import ModelAdapter
from lightning_imbalance.core.protocols import UNLABELLED
from lightning_imbalance.core.targets import Targets
from lightning_imbalance.errors import some_of
from lightning_imbalance.integration.scoring import batches_on_device, evaluation_step, trial
from lightning_imbalance.metrics import ClassificationScores, LabelSetScores, SpanScores
from lightning_imbalance.reports.spreadsheet import write_csv


def labelled_so_far(pool: Pool, examples: Targets, names: list[str]) -> dict[str, float]:
    """Count what has been paid for, and the examples of each class or the spans of each type (DDSUD's Table 2)."""
    labelled = pool.labelled()
    spent: dict[str, float] = {"labelled_examples": len(labelled)}
    if examples.is_model_labelled:
        spent["model_labelled_tokens"] = int(
            (examples.labels != UNLABELLED).sum() - (labelled.labels != UNLABELLED).sum()
        )
    if examples.tokens is not None:
        spent["labelled_tokens"] = pool.tokens_spent()
    if examples.are_tags:
        counts = dict(zip(names[1:], labelled.span_counts[1:].tolist(), strict=True))
    else:
        counts = dict.fromkeys(names, 0) | dict(zip(names, labelled.class_counts.tolist(), strict=False))
    return spent | {f"labelled/{name}": count for name, count in counts.items()}


def scores_on(loader: DataLoader, trainer: Trainer, adapter: ModelAdapter, examples: Targets) -> dict[str, float]:
    """Score the module on a test loader in the middle of a fit. Every rank scores all of it."""
    metric: Any = None
    module = trainer.lightning_module
    with trial(trainer), getattr(module, "full_precision", trainer.precision_plugin.test_step_context)():
        for batch in batches_on_device(trainer, loader, len(loader)):
            labels = adapter.labels_in(batch, examples.are_tags)
            assert labels is not None
            scores = adapter.score(module, evaluation_step(trainer), batch)
            if examples.are_tags:
                if metric is None:
                    metric = SpanScores(examples.names, sync_on_compute=False).to(labels.device)
                metric.update(scores.decisions(), labels)
            else:
                if metric is None:
                    names = list(map(str, range(scores.logits.shape[1])))
                    kind = LabelSetScores if examples.are_sets else ClassificationScores
                    metric = kind(names, sync_on_compute=False).to(labels.device)
                metric.update(scores.logits, labels)
    return {f"test/{name}": value for name, value in metric.scores().overall.items()}


def write_tables(folder: Path, reports: list[dict[str, float]], picks: Tensor, rows: Tensor) -> None:
    """Write ``rounds.csv``, and ``picks.csv`` with each pick's row in the data set."""
    folder.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame(reports)
    first = ["round", "labelled_examples", "labelled_tokens", "beta", "epochs"]
    write_csv(table.reindex(columns=[*first, *table.columns.difference(first, sort=False)]), folder / "rounds.csv")
    picked = pd.DataFrame(picks.numpy(), columns=["round", "row", "start", "end"])
    write_csv(picked.assign(row=rows[picks[:, EXAMPLE]].numpy()), folder / "picks.csv")


def announce(report: dict[str, float]) -> None:
    """Say how a round went."""
    scores = "".join(
        f", {name} {value:.4f}" for name, value in report.items() if name.endswith(("/span_f1", "/macro_f1"))
    )
    missing = [name.partition("/")[2] for name, count in report.items() if name.startswith("labelled/") and not count]
    lacking = f" Nothing is labelled yet for {some_of(missing, 4)}." if missing else ""
    guessed = f" and {words:,} words model-labelled" if (words := report.get("model_labelled_tokens")) else ""
    rank_zero_info(f"Round {report['round']}: {report['labelled_examples']:,} labelled{guessed}{scores}.{lacking}")
