"""The subcommands that use a checkpoint: ``validate``, ``test``, ``predict`` and ``inspect``."""

import json
import sys
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser, instantiate_class
from lightning.pytorch.utilities import rank_zero_info
from typing_extensions import override

import lightning_imbalance
from lightning_imbalance.cli import recipes
from lightning_imbalance.cli.base import RecipeCLI, read_checkpoint
from lightning_imbalance.cli.predictions import write_predictions
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.modules.base import CHECKPOINT_KEY

DATA_CLASSES = {
    "TextClassifier": "TextDataModule",
    "ImageClassifier": "ImageDataModule",
    "SequenceTagger": "TaggingDataModule",
}
# The training data's settings that also hold for a new file.
_KEPT_FOR_PREDICT = ("text_column", "path_column", "image_size", "batch_size", "tokenizer")


def validate(args: list[str]) -> None:
    """Score a checkpoint on the validation split of the data that it was trained on, or on --data.val_path."""
    _score(CheckpointCLI("validate", validate.__doc__, args), "validate")


def test(args: list[str]) -> None:
    """Score a checkpoint on the test split of the data that it was trained on, or on --data.test_path."""
    _score(CheckpointCLI("test", test.__doc__, args), "test")


def predict(args: list[str]) -> None:
    """Label the file or folder --data.path. Classes come as CSV, or JSON Lines if --output ends in .jsonl."""
    cli = CheckpointCLI("predict", predict.__doc__, args)
    batches = cli.trainer.predict(cli.model, datamodule=cli.datamodule)
    write_predictions(batches, cli.model, cli.datamodule, cli.output)


def inspect(args: list[str]) -> None:
    """Print an image model's parameters, FLOPs and latency. With --output, draw its attention over test images."""
    from lightning_imbalance.reports.attention_maps import draw_attention_maps
    from lightning_imbalance.reports.model_cost import model_cost

    cli = CheckpointCLI("inspect", inspect.__doc__, args)
    if not isinstance(cli.model, lightning_imbalance.ImageClassifier):
        raise ConfigurationError("`inspect` is for image models.")
    model = cli.model.eval().to(cli.trainer.strategy.root_device)
    print(json.dumps(model_cost(model, model.blank_images(64)), indent=2))
    if cli.output is not None:
        cli.datamodule.trainer = cli.trainer
        cli.trainer.strategy.connect(model)
        images, labels = cli.datamodule.examples_of_each_class("test")
        titles = [model.class_names[label] for label in labels]
        draw_attention_maps(images, model.attention_maps(images.to(model.device)), titles, cli.output)
        rank_zero_info(f"Attention maps: {cli.output}")


def _score(cli: "CheckpointCLI", method: str) -> None:
    results = getattr(cli.trainer, method)(cli.model, datamodule=cli.datamodule)
    if cli.output is not None and cli.trainer.is_global_zero:
        cli.output.write_text(json.dumps(results[0], indent=2) + "\n", "utf-8")


class CheckpointCLI(RecipeCLI):
    """Takes the model, and the data's settings, from the checkpoint. Flags and configs may change the latter."""

    def __init__(self, command: str, description: str | None, args: list[str]) -> None:
        self._command = command
        self._checkpoint: dict[str, Any] = {}
        args, _ = recipes.expand(args)
        if (path := _value_of("--ckpt_path", args)) is not None:
            self._checkpoint = read_checkpoint(path)
        self._task = self._checkpoint.get(CHECKPOINT_KEY, {}).get("task")
        if self._task in DATA_CLASSES:
            if any(arg.startswith("--model") for arg in args):
                raise ConfigurationError("The model comes from the checkpoint, so --model flags cannot change it.")
            args = [f"--config={json.dumps({'data': self._saved_data()})}", *args]
        super().__init__(command, description, args)

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--output", type=Path | None, help="The file to write.")
        parser.add_argument("--overwrite", action="store_true", help="Replace --output if it exists.")

    @override
    def instantiate_classes(self) -> None:
        if not self._checkpoint:
            raise ConfigurationError("Give the checkpoint with --ckpt_path, such as a run folder's best.ckpt.")
        self.output: Path | None = self.config["output"]
        if self.output is not None:
            if self.output.exists() and not self.config["overwrite"]:
                raise ConfigurationError(f"{self.output} exists. Choose another --output, or pass --overwrite.")
            self.output.parent.mkdir(parents=True, exist_ok=True)
        config = self.config.clone()
        config["trainer"].update(Namespace(callbacks=None, logger=False, enable_checkpointing=False))
        if self._command in ("predict", "inspect"):
            config["trainer"].update(Namespace(devices=1, num_nodes=1, strategy="auto"))
            if self.output is None or not sys.stdout.isatty():  # the bar would land among the results
                config["trainer.enable_progress_bar"] = False
        settings = config.pop("model") if self._task in DATA_CLASSES else config.get("model")
        self.config_init = self.build(config)
        self.datamodule = self.config_init.get("data")
        self.model = self.config_init.get("model") or self._rebuilt_model(settings)
        self.model.on_load_checkpoint(self._checkpoint)
        self.model.load_state_dict(self._checkpoint["state_dict"])
        self.make_trainer()

    @override
    def class_names_of(self, data: Any) -> list[str]:
        return self._checkpoint.get("hyper_parameters", {}).get("class_names", [])

    def _saved_data(self) -> dict[str, Any]:
        saved = self._checkpoint.get("datamodule_hyper_parameters", {})
        if self._command == "predict":
            saved = {name: saved[name] for name in _KEPT_FOR_PREDICT if name in saved}
        return {"class_path": f"lightning_imbalance.{DATA_CLASSES[self._task]}", "init_args": saved}

    def _rebuilt_model(self, settings: Namespace | None) -> Any:
        if self._task not in DATA_CLASSES:
            raise ConfigurationError("The checkpoint is not of one of our modules. Give its --config too.")
        arguments = dict(self._checkpoint["hyper_parameters"])
        # A checkpoint never names code to import, so a backbone of the user's own has to come from their config.
        if settings is not None and isinstance(backbone := settings.get("init_args.backbone"), Namespace):
            arguments["backbone"] = instantiate_class((), backbone.as_dict())
        return getattr(lightning_imbalance, self._task)(**arguments)


def _value_of(flag: str, args: list[str]) -> str | None:
    for arg, following in zip(args, [*args[1:], None], strict=False):
        if arg.partition("=")[0] == flag:
            return arg.partition("=")[2] or following
    return None
