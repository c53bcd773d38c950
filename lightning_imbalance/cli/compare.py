"""The ``compare`` subcommand, and the same from Python."""

import argparse
import gc
import hashlib
import json
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_imbalance.callbacks.active.loop import ActiveLearningLoop
from lightning_imbalance.callbacks.rebalance.callback import Rebalance
from lightning_imbalance.cli import recipes
from lightning_imbalance.cli.fit import FitCLI
from lightning_imbalance.cli.run_folder import RunFolder
from lightning_imbalance.cli.study import Job, claim, plan_jobs, run_jobs
from lightning_imbalance.cli.user_code import source_digest
from lightning_imbalance.data.base import SplitDataModule
from lightning_imbalance.errors import ConfigurationError, ImbalanceError, check_choice
from lightning_imbalance.labelling.datamodules import PoolDataModule
from lightning_imbalance.reports.page import terminal_summary, write_report
from lightning_imbalance.reports.results import Results

METHODS = ("uniform", "oversample", "sabi")
_ADJUSTMENT = "model.init_args.logit_adjustment"


def compare(
    config: str | Sequence[str],
    methods: Sequence[str] = METHODS,
    seeds: Sequence[int] | None = None,
    out: str | Path = "study",
    folds: int | None = None,
    baseline: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Run methods on one task, and write ``report.html`` and ``results.csv``. Started again, it skips what is done.

    Args:
        config: The task's recipe or file, and any overlays.
        methods: Recipes or files. Join two with "+", as in "ddsud+sabi".
        seeds: By default 40, 41 and 42, or with ``folds`` only 40.
        out: The folder for the report and the runs.
        folds: Cross-validate over this many stratified, grouped folds.
        baseline: The method to measure gains from. By default ``uniform`` or ``random``, or else the first.
        options: Further flags of ``fit``, such as ``{"data.path": "tickets.csv"}``.

    Returns:
        The rows of ``results.csv``, one for each run.
    """
    flags = [f"--config={name}" for name in ([config] if isinstance(config, str) else config)]
    flags += [
        f"--{key}={value if isinstance(value, str | Path) else json.dumps(value)}"
        for key, value in (options or {}).items()
    ]
    with isolate_rng():
        return _compare(flags, list(methods), seeds, Path(out), folds, baseline).runs


def main(args: list[str]) -> None:
    """Run methods on one task, and write a report. All flags of `fit` apply to every run."""
    parser = argparse.ArgumentParser("lightning-imbalance compare", description=main.__doc__, allow_abbrev=False)
    parser.add_argument("--methods", nargs="+", default=METHODS, help="recipes or files; join two with +")
    parser.add_argument("--seeds", nargs="+", type=int, help="by default 40 41 42, or with --folds only 40")
    parser.add_argument("--folds", type=int, help="cross-validate over this many stratified, grouped folds")
    parser.add_argument("--baseline", help="by default uniform or random, or else the first method")
    parser.add_argument("--out", type=Path, default=Path("study"), help="the folder for the report and the runs")
    own, flags = parser.parse_known_args(args)
    results = _compare(flags, list(own.methods), own.seeds, own.out, own.folds, own.baseline)
    if failed := len(results.outcomes) - len(results.finished):
        raise ImbalanceError(f"{failed} of {len(results.outcomes)} runs failed. Each one's folder has an error.txt.")


def _compare(
    flags: list[str],
    methods: list[str],
    seeds: Sequence[int] | None,
    out: Path,
    folds: int | None,
    baseline: str | None,
) -> Results:
    jobs = plan_jobs(methods, list(seeds or ((40,) if folds else (40, 41, 42))), folds)
    names = list(dict.fromkeys(job.name for job in jobs))
    baseline = baseline or next((name for name in names if name in ("uniform", "random")), names[0])
    check_choice("baseline", baseline, names)
    runner = _Runner(flags, out)
    # Parsing every method first finds a mistake before any time is spent. One that adjusts must follow its source.
    adjusts = {job.name: bool(runner.parse(job).config.get(_ADJUSTMENT)) for job in jobs[: len(names)]}
    replicates = list(dict.fromkeys(job.replicate for job in jobs))
    jobs.sort(key=lambda job: (replicates.index(job.replicate), adjusts[job.name]))
    runner.check_data(jobs[0])
    with _only_warnings():
        outcomes = sorted(run_jobs(jobs, out, runner.run), key=lambda outcome: names.index(outcome.method))
    given = {job.name: job.method for job in jobs}
    results = Results(
        f"Methods compared on {runner.title}", outcomes, baseline, _with_joined_configs(flags), given, str(out)
    )
    write_report(results, out)
    print(f"\n{terminal_summary(results)}\n\nReport: {out / 'report.html'}")
    return results


class _Runner:
    """Runs a job as ``fit`` would, unless its folder or another method's already holds the training."""

    def __init__(self, flags: list[str], out: Path) -> None:
        self._flags, self._callback_flags = _part_callback_flags(flags)
        self._group = out.absolute().name
        self._trained: dict[str, RunFolder] = {}
        self.title = " + ".join(recipes.expand(flags)[1])

    def parse(self, job: Job) -> FitCLI:
        methods = [f"--config={part}" for part in job.method.split("+")]
        quiet = ["--trainer.enable_model_summary=false", f"--trainer.enable_progress_bar={sys.stdout.isatty()}"]
        fold = [] if job.fold is None else [f"--data.fold={list(job.fold)}"]
        flags = ["--trainer.devices=1", *quiet, *self._flags, *methods, *self._callback_flags, *fold]
        flags.append(f"--seed_everything={job.seed}")
        with _only_warnings():
            cli = FitCLI(recipes.expand(flags)[0])
        devices = cli.config["trainer.devices"]
        if cli.config["ckpt_path"] or not (devices in (1, "1") or (isinstance(devices, list) and len(devices) == 1)):
            raise ConfigurationError("`compare` trains each run from its start, on one device.")
        return cli

    def check_data(self, job: Job) -> None:
        """Read the data once aloud, so that its messages and mistakes come before the runs."""
        cli = self.parse(job)
        cli.prepare(RunFolder(Path()))
        data = cli.datamodule
        if isinstance(data, PoolDataModule) or not (isinstance(data, SplitDataModule) and data.has_split("test")):
            raise ConfigurationError("`compare` needs labelled data in one of our DataModules, with a test split.")
        if data.path is not None and Path(str(data.path)).name.lower() not in self.title:
            self.title += f": {Path(str(data.path)).name}"

    def run(self, job: Job, path: Path) -> bool:
        gc.collect()  # the last run's model, which would count towards this one's memory
        cli, folder = self.parse(job), RunFolder(path)
        cli.prepare(folder, self._group)
        data = cli.datamodule.fingerprint()
        training = _digest(cli, data, **{_ADJUSTMENT: 0.0})
        callbacks = cli.config_init["trainer.callbacks"] or ()
        only_adjusts = not any(isinstance(item, ActiveLearningLoop | Rebalance) for item in callbacks)
        source = self._trained.get(training) if cli.config.get(_ADJUSTMENT) and only_adjusts else None
        claim(folder, _digest(cli, data) + ("" if source is None else " adjusted"))
        must_train = not folder.is_finished and source is None
        if must_train:
            cli.train(folder.last_checkpoint)
        elif not folder.is_finished and source is not None:
            cli.adjust(source)
        if not folder.is_finished:
            raise ConfigurationError("The run saved no checkpoint to test.")
        (path / "error.txt").unlink(missing_ok=True)
        if not cli.config.get(_ADJUSTMENT):
            self._trained[training] = folder
        return must_train


def _part_callback_flags(flags: list[str]) -> tuple[list[str], list[str]]:
    """Set apart the flags for a method's callback, with their values: they have to come after the method."""
    parts: tuple[list[str], list[str]] = [], []
    is_for_callback = False
    for arg in flags:
        if arg.startswith("--") or arg == "-c":
            is_for_callback = arg.startswith("--trainer.callbacks.")
        parts[is_for_callback].append(arg)
    return parts


def _with_joined_configs(flags: list[str]) -> list[str]:
    remaining = iter(flags)
    return [f"--config={next(remaining, '')}" if flag in ("--config", "-c") else flag for flag in remaining]


def _digest(cli: FitCLI, data: str, **changes: Any) -> str:
    cosmetic = {"trainer.enable_progress_bar": False, "trainer.enable_model_summary": False, "trainer.logger": None}
    config = cli.config_text(**cosmetic, **changes)
    text = f"{version('lightning-imbalance')} {data} {source_digest(config)} {config}"
    return hashlib.sha256(text.encode()).hexdigest()


@contextmanager
def _only_warnings() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(before)
