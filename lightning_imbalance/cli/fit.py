"""The ``fit`` subcommand."""

import sys
import time
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.model_helpers import is_overridden
from typing_extensions import override

from lightning_imbalance.callbacks.active_learning import ActiveLearningLoop
from lightning_imbalance.callbacks.coordinator import Coordinator
from lightning_imbalance.callbacks.wandb_report import WandbReport
from lightning_imbalance.cli import recipes
from lightning_imbalance.cli.base import RecipeCLI, read_checkpoint
from lightning_imbalance.cli.run_folder import RunFolder
from lightning_imbalance.data.base import SplitDataModule
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.extras import require
from lightning_imbalance.modules.base import CHECKPOINT_KEY


def fit(args: list[str]) -> None:
    """Train, then test the best checkpoint. --config takes the name of a bundled recipe, or a path."""
    cli = FitCLI(*recipes.expand(args))
    started = time.perf_counter()
    try:
        cli.trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=cli.config["ckpt_path"], weights_only=True)
    except MisconfigurationException as error:
        raise ConfigurationError(str(error)) from error
    if not cli.trainer.fast_dev_run:  # type: ignore[attr-defined]
        cli.report(time.perf_counter() - started)
    for logger in cli.trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.experiment.finish()


class FitCLI(RecipeCLI):
    """Adds the run's folder, its checkpoints and its CSV log to what the config asks for."""

    def __init__(self, args: list[str], recipe_names: list[str]) -> None:
        self._recipe_names = recipe_names
        super().__init__("fit", fit.__doc__, args)

    @override
    def instantiate_classes(self) -> None:
        if self.config.get("model") is None:
            raise ConfigurationError("No task was given. Start with --config text, image or tagging, for example.")
        config, resumed = self.config.clone(), self.config["ckpt_path"]
        if resumed is not None:
            read_checkpoint(resumed)
        self.folder = RunFolder.choose(config["trainer.default_root_dir"], self._recipe_names, resumed)
        loggers = config["trainer.logger"]
        for logger in loggers if isinstance(loggers, list) else [loggers]:
            if isinstance(logger, Namespace) and logger["class_path"].endswith("WandbLogger"):
                _prepare_wandb(logger["init_args"], self.folder)
        self.config_init = self.build(config)
        self.datamodule, self.model = self.config_init.get("data"), self.config_init["model"]
        loggers = self._loggers()
        self.make_trainer(logger=loggers, callbacks=self._callbacks(loggers), default_root_dir=self.folder.path)
        self.config["ckpt_path"] = None  # the saved config repeats the run from its start
        self.folder.begin(self.parser.dump(self.config, skip_none=False), self.datamodule)
        self.config["ckpt_path"] = resumed

    def report(self, seconds: float) -> None:
        """Test the best checkpoint and write the results."""
        trainer = self.trainer
        path = self.best.best_model_path or self.last.best_model_path
        if not path:
            rank_zero_info("No checkpoint was saved, so there is nothing to test.")
            return
        results: dict[str, Any] = {}
        if self._has_test_data():
            results |= trainer.test(self.model, datamodule=self.datamodule, ckpt_path=path, weights_only=True)[0]
        if trainer.is_global_zero:
            checkpoint = read_checkpoint(path)
            results |= {
                f"val/{name}": value for name, value in checkpoint.get(CHECKPOINT_KEY, {}).get("val", {}).items()
            }
            results |= {
                "best_epoch": checkpoint["epoch"],
                "after_warmup": _after_warmup(checkpoint, Coordinator.of(trainer)),
                "fit_seconds": round(seconds, 1),
                "parameters": sum(parameter.numel() for parameter in self.model.parameters()),
                "precision": trainer.precision,
                "notes": getattr(self.datamodule, "notes", []),
            }
            self.folder.finish(results, getattr(self.model, "scores", {}).get("test"))

    def _has_test_data(self) -> bool:
        if isinstance(self.datamodule, SplitDataModule):
            return self.datamodule.has_split("test")
        return is_overridden("test_dataloader", self.datamodule or self.model)

    def _loggers(self) -> list[Any]:
        given = self.config_init["trainer.logger"]
        if given is False:
            return []
        others = given if isinstance(given, list) else [] if given in (None, True) else [given]
        return [CSVLogger(self.folder.path, name="", version=self.folder.log_subfolder()), *others]

    def _callbacks(self, loggers: list[Any]) -> list[Callback]:
        given = self.config_init["trainer.callbacks"] or []
        given = given if isinstance(given, list) else [given]
        monitor, patience = self.config["monitor"], self.config["patience"]
        mode = "min" if "loss" in monitor else "max"
        # A monitored callback moves its last.ckpt only when the score improves, so the last has its own.
        self.best = ModelCheckpoint(self.folder.path, "best", monitor, mode=mode, enable_version_counter=False)
        self.last = ModelCheckpoint(
            self.folder.path, "last", save_on_train_epoch_end=True, enable_version_counter=False
        )
        added: list[Callback] = [] if self.config["trainer.enable_checkpointing"] is False else [self.best, self.last]
        if patience is not None:
            added.append(EarlyStopping(monitor, patience=patience, mode=mode))
        if any(isinstance(logger, WandbLogger) for logger in loggers):
            added.append(WandbReport())
        for callback in given:
            if isinstance(callback, ActiveLearningLoop):
                callback.output_dir = callback.output_dir or str(self.folder.path)
        return [*added, *given]


def _after_warmup(checkpoint: dict[str, Any], run: Coordinator | None) -> bool | None:
    if run is None or "warmup" not in run.parts:
        return None
    return checkpoint["callbacks"][run.state_key]["progress"]["weighted_batches"] > 0


def _prepare_wandb(arguments: Namespace, folder: RunFolder) -> None:
    wandb = require("wandb", "wandb")
    if arguments["save_dir"] == ".":
        arguments["save_dir"] = str(folder.path)
    arguments["name"] = arguments["name"] or folder.path.name
    mode = arguments.get("mode") or wandb.setup().settings.mode
    online = not arguments["offline"] and mode not in ("offline", "dryrun", "disabled")
    # With nobody at the terminal, W&B's prompt for a key would wait for ever.
    if online and not sys.stdin.isatty() and not wandb.login(timeout=1, verify=False):
        raise ConfigurationError(
            "Weights & Biases has no API key. Run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline."
        )
