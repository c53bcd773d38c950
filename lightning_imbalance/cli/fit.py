"""The ``fit`` subcommand."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, override

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_imbalance.callbacks.active.loop import ActiveLearningLoop
from lightning_imbalance.callbacks.auto_tuning import AutoTuning
from lightning_imbalance.callbacks.coordinator import run_of
from lightning_imbalance.callbacks.part import Method
from lightning_imbalance.callbacks.rebalance.callback import Rebalance
from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.callbacks.wandb_report import WandbReport
from lightning_imbalance.cli import recipes
from lightning_imbalance.cli.base import RecipeCLI
from lightning_imbalance.cli.checkpoints import RunCheckpoint, RunLog, WholeCheckpoints
from lightning_imbalance.cli.hardware import peak_megabytes, reset_peak_memory
from lightning_imbalance.cli.interruptions import SavesWhenSignalled
from lightning_imbalance.cli.run_folder import RunFolder
from lightning_imbalance.cli.run_split import use_split_of
from lightning_imbalance.cli.wandb_setup import prepare_wandb
from lightning_imbalance.data.base import SplitDataModule
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.labelling.datamodules import PoolDataModule
from lightning_imbalance.metrics.scores import lower_is_better
from lightning_imbalance.serving.storage import read_checkpoint


def fit(args: list[str]) -> None:
    """Train, then test the best checkpoint. --config takes the name of a bundled recipe, or a path."""
    args, names = recipes.expand(args)
    cli = FitCLI(args)
    folder, resumed = RunFolder.choose(cli.config["trainer.default_root_dir"], names, args, cli.config["ckpt_path"])
    cli.prepare(folder, resumed=resumed)
    cli.train(resumed)


class FitCLI(RecipeCLI):
    """One run. Making it only parses the arguments; :meth:`prepare` builds what they name."""

    def __init__(self, args: list[str]) -> None:
        super().__init__("fit", fit.__doc__, args)

    @override
    def instantiate_classes(self) -> None:
        if self.config.get("model") is None:
            raise ConfigurationError("No task was given. Start with --config text, image or tagging, for example.")

    @override
    def class_names_of(self, data: Any) -> list[str]:
        if self._resumed is not None:  # rows that are new may have classes that are
            use_split_of(read_checkpoint(self._resumed), self._resumed, data)
        return super().class_names_of(data)

    def config_text(self, **changes: Any) -> str:
        """Give the whole config, as one that repeats the run from its start."""
        config = self.config.clone()
        for key, value in {"ckpt_path": None, **changes}.items():
            if key in config:
                config[key] = value
        return self.parser.dump(config, skip_unset=False)

    def prepare(self, folder: RunFolder, wandb_group: str | None = None, resumed: str | Path | None = None) -> None:
        """Read the data and build the model. Nothing is written yet."""
        self.folder, self._resumed, config = folder, resumed, self.config.clone()
        if resumed is not None:
            read_checkpoint(resumed)
        prepare_wandb(config["trainer.logger"], folder.path, wandb_group)
        self.config_init = self.build(config)
        self.datamodule, self.model = self.config_init.get("data"), self.config_init["model"]

    def train(self, resumed: str | Path | None = None) -> None:
        """Fit, then test the best checkpoint and write the results."""
        self._begin()
        reset_peak_memory()
        started = time.perf_counter()
        try:
            self.trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=resumed, weights_only=True)
            cost = {"fit_seconds": round(time.perf_counter() - started, 1), "peak_megabytes": peak_megabytes()}
            if path := self._best.best_model_path or self._last.best_model_path:
                self.folder.write_hard_examples(run_of(self.trainer), self.datamodule)
                self._report(path, cost)
                self._drop_earlier_checkpoints(Path(path))
                self._repeat_next_step()
            elif self.trainer.global_step and not self.trainer.fast_dev_run:  # type: ignore[attr-defined]
                rank_zero_info("No checkpoint was saved, so there is nothing to test.")
        except MisconfigurationException as error:
            raise ConfigurationError(str(error)) from error
        finally:
            self._finish_wandb()

    def adjust(self, trained: RunFolder) -> None:
        """Score another run's best checkpoint with this config's logit adjustment, in place of training."""
        self._begin()
        self.model.load_state_dict(read_checkpoint(trained.path / "best.ckpt")["state_dict"])
        self.model.adjust_logits()
        try:
            self.trainer.validate(self.model, datamodule=self.datamodule, verbose=False)
            self.trainer.save_checkpoint(self.folder.path / "best.ckpt")
            kept = {
                name: trained.results()[name]
                for name in ("best_epoch", "after_warmup", "fit_seconds", "peak_megabytes")
            }
            self._report(self.folder.path / "best.ckpt", {**kept, "trained_as": trained.path.parent.name})
        finally:
            self._finish_wandb()

    def _begin(self) -> None:
        loggers = self._loggers()
        self.make_trainer(logger=loggers, callbacks=self._callbacks(loggers), default_root_dir=self.folder.path)
        if type(self.trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            self.trainer.strategy.checkpoint_io = WholeCheckpoints()
        self.folder.begin(self.config_text(), self.datamodule)

    def _report(self, path: str | Path, facts: dict[str, Any]) -> None:
        tested: Mapping[str, float] = {}
        if self._has_test_data():
            [tested] = self.trainer.test(self.model, None, path, False, self.datamodule, weights_only=True)
        if self.trainer.is_global_zero:
            checkpoint, run = read_checkpoint(path), run_of(self.trainer)
            after_warmup = None
            if run is not None and "warmup" in run.parts:
                after_warmup = checkpoint["callbacks"]["Coordinator"]["progress"]["weighted_batches"] > 0
            run_facts = {
                "monitor": self.config["monitor"],
                "after_warmup": after_warmup,
                "precision": self.trainer.precision,
            }
            facts = {**tested, **run_facts, **facts}
            self.folder.finish(checkpoint, self.model, self.datamodule, facts, self._tuning_notes(run))

    def _tuning_notes(self, run: Run | None) -> list[str]:
        objective = getattr(run and run.find(Rebalance), "objective", None)
        if run is None or objective is None or self.model.hparams.get("target"):
            return []
        scores = "its validation scores are" if run.adapter.rule else f"rebalance/val_{objective} is"
        notes = [f"Rebalance tunes its decision on validation data, so {scores} cross-fitted."]
        judged = self.config["monitor"].removeprefix("val/")
        if judged != objective and judged in ("macro_f1", "balanced_accuracy"):
            recipe = "rebalance" if judged == "macro_f1" else "rebalance-balanced"
            notes.append(
                f"Rebalance aimed at {objective}, but checkpoints were picked by {judged}. To make them agree, pass "
                f"--monitor val/{objective}, or use the recipe {recipe}."
            )
        return notes

    def _drop_earlier_checkpoints(self, path: Path) -> None:
        """A labelling project goes on from its ledger, so it needs only its newest model."""
        if isinstance(self.datamodule, PoolDataModule) and self.trainer.is_global_zero:
            self.datamodule.project.keep_only(path)
            if path != self._last.path:
                self._last.path.unlink(missing_ok=True)

    def _repeat_next_step(self) -> None:
        """The test's output has pushed what a labelling run said out of sight."""
        run = run_of(self.trainer)
        if (loop := run and run.find(ActiveLearningLoop)) and loop.next_step:
            rank_zero_info(f"\n{loop.next_step}")

    def _finish_wandb(self) -> None:
        for logger in self.trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.experiment.finish()

    def _has_test_data(self) -> bool:
        if isinstance(self.datamodule, SplitDataModule):
            return self.datamodule.has_split("test")
        return is_overridden("test_dataloader", self.datamodule or self.model)

    def _loggers(self) -> list[Any]:
        given = self.config_init["trainer.logger"]
        if given is False:
            return []
        others = given if isinstance(given, list) else [] if given in (None, True) else [given]
        return [RunLog(self.folder.path, self.folder.log_subfolder()), *others]

    def _callbacks(self, loggers: list[Any]) -> list[Callback]:
        given = self.config_init["trainer.callbacks"] or []
        given = given if isinstance(given, list) else [given]
        monitor, patience, folder = self.config["monitor"], self.config["patience"], self.folder.path
        mode = "min" if lower_is_better(monitor) else "max"
        # A monitored callback moves its last.ckpt only when the score improves, so the last has its own.
        self._best, self._last = RunCheckpoint(folder, "best", monitor), RunCheckpoint(folder, "last")
        added: list[Callback] = []
        if self.config["trainer.enable_checkpointing"] is not False:
            added += [self._best, self._last, SavesWhenSignalled(self._last.path)]
        if isinstance(self.datamodule, SplitDataModule) and not self.config["trainer.overfit_batches"]:
            added.append(Method())  # even without parts it brings the seeded batches that make a resume exact
        if patience is not None:
            added.append(EarlyStopping(monitor, patience=patience, mode=mode))
        if any(isinstance(logger, WandbLogger) for logger in loggers):
            added.append(WandbReport())
        for callback in given:
            if isinstance(callback, ActiveLearningLoop):
                callback.output_dir = callback.output_dir or str(folder)
            elif isinstance(callback, AutoTuning):
                callback.follow(monitor)
        return [*added, *given]
