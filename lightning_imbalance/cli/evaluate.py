"""The subcommands that use a checkpoint: ``validate``, ``test``, ``predict``, ``export`` and ``inspect``."""

import io
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, override

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser, instantiate_class
from lightning.pytorch.utilities import rank_zero_info

import lightning_imbalance
from lightning_imbalance.atomic import drafted, write_whole
from lightning_imbalance.cli import recipes
from lightning_imbalance.cli.base import RecipeCLI
from lightning_imbalance.cli.run_split import use_split_of
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.metrics.scores import absence_notes
from lightning_imbalance.modules.base import TaskModule
from lightning_imbalance.serving import storage
from lightning_imbalance.serving.labelled_file import write_predictions
from lightning_imbalance.serving.predictor import Predictor

# The training data's settings that also hold for a new file, unless they name a column by its position.
_KEPT_FOR_PREDICT = ("text_column", "path_column", "id_column", "image_size", "batch_size", "tokenizer")
_SPLIT_FLAGS = {"validate": "--data.val_path", "test": "--data.test_path"}
_SOURCES = (
    "path",
    "val_path",
    "test_path",
    "dataset",
    "imbalance_factor",
    "labels_folder",
    "classes",
    "multi_label",
    "group_column",
    "groups_path",
    "sheet",
)


def validate(args: list[str]) -> None:
    """Score a checkpoint on the validation split of the data that it was trained on, or on --data.val_path."""
    _score(CheckpointCLI("validate", validate.__doc__, args), "validate")


def test(args: list[str]) -> None:
    """Score a checkpoint on the test split of the data that it was trained on, or on --data.test_path."""
    _score(CheckpointCLI("test", test.__doc__, args), "test")


def predict(args: list[str]) -> None:
    """Label the file or folder --data.path. Classes come as CSV, or JSON Lines if --output ends in .jsonl."""
    cli = CheckpointCLI("predict", predict.__doc__, args)
    if not isinstance(cli.model, TaskModule):
        raise ConfigurationError("`predict` is for this package's modules. For your own, use `Trainer.predict`.")
    predictor, data, output = Predictor(cli.model.to(cli.trainer.strategy.root_device)), cli.datamodule, cli.output
    state = next((own for own in cli.checkpoint.values() if isinstance(own, dict) and "split_format" in own), {})
    trained_on: Any = tuple(state.get("columns") or ([], []))
    data.columns = replace(data.columns, trained_on=trained_on, keeps_others=cli.config["keep_columns"])
    as_json = cli.model.task == "SequenceTagger" or (output is not None and output.suffix == ".jsonl")
    if output is None:
        if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
            sys.stdout.reconfigure(encoding="utf-8", newline="")  # a file, whatever the console's code page
        write_predictions(predictor, data, sys.stdout, as_json, cli.config["prior"])
        return
    with drafted(output) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        write_predictions(predictor, data, file, as_json, cli.config["prior"])


def export(args: list[str]) -> None:
    """Write the checkpoint into the new folder --output: safetensors weights, preprocessing, calibration and rule."""
    cli = CheckpointCLI("export", export.__doc__, args)
    if cli.output is None or not isinstance(cli.model, TaskModule):
        raise ConfigurationError("`export` needs --output, and a checkpoint of one of this package's modules.")
    storage.export(cli.model, cli.output)
    rank_zero_info(f"Exported. Load it with lightning_imbalance.load({str(cli.output)!r}).")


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
        use_split_of(cli.checkpoint, cli.config["ckpt_path"], cli.datamodule)
        cli.datamodule.serve(model)
        images, labels = cli.datamodule.examples_of_each_class("test")
        titles = [model.class_names[label] for label in labels]
        draw_attention_maps(images, model.attention_maps(images.to(model.device)), titles, cli.output)
        rank_zero_info(f"Attention maps: {cli.output}")


def _score(cli: "CheckpointCLI", method: str) -> None:
    use_split_of(cli.checkpoint, cli.config["ckpt_path"], cli.datamodule)
    results = getattr(cli.trainer, method)(cli.model, datamodule=cli.datamodule)
    for stage, scores in getattr(cli.model, "scores", {}).items():
        for note in absence_notes({stage: scores.absent_classes}):
            rank_zero_info(note)
    if cli.output is not None and cli.trainer.is_global_zero:
        write_whole(cli.output, json.dumps(results[0], indent=2) + "\n")


class CheckpointCLI(RecipeCLI):
    """Takes the model, and the data's settings, from the checkpoint. Flags and configs may change the latter."""

    def __init__(self, command: str, description: str | None, args: list[str]) -> None:
        self._command = command
        self.checkpoint: dict[str, Any] = {}
        args, _ = recipes.expand(args)
        if (path := _value_of("--ckpt_path", args)) is not None:
            self.checkpoint = storage.read_checkpoint(path)
        self._task = storage.task_of(self.checkpoint)
        if self._task is not None:
            if any(arg.startswith("--model") for arg in args):
                raise ConfigurationError("The model comes from the checkpoint, so --model flags cannot change it.")
            args = [f"--config={json.dumps({'data': self._saved_data(args)})}", *args]
        super().__init__(command, description, args)

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--output", type=Path | None, help="The file to write.")
        if self._command == "predict":
            parser.add_argument(
                "--prior", type=dict[str, float] | None, help="Each class's share where the model is used."
            )
            parser.add_argument("--keep_columns", action="store_true", help="Copy the input's other columns too.")
        parser.add_argument("--overwrite", action="store_true", help="Replace --output if it exists.")

    @override
    def instantiate_classes(self) -> None:
        if not self.checkpoint:
            raise ConfigurationError("Give the checkpoint with --ckpt_path, such as a run folder's best.ckpt.")
        self.output: Path | None = self.config["output"]
        if self.output is not None:
            if self.output.is_file() and not self.config["overwrite"]:
                raise ConfigurationError(f"{self.output} exists. Choose another --output, or pass --overwrite.")
            self.output.parent.mkdir(parents=True, exist_ok=True)
        config = self.config.clone()
        config["trainer"].update(Namespace(callbacks=None, logger=False, enable_checkpointing=False))
        if self._command not in ("validate", "test"):
            config["trainer"].update(Namespace(devices=1, num_nodes=1, strategy="auto"))
        settings = config.get("model") if self._task is None else config.pop("model")
        self.config_init = self.build(config)
        self.datamodule, self.model = self.config_init.get("data"), self.config_init.get("model")
        if self.model is None:
            self.model = storage.restore_module(self.checkpoint, **_own_backbone(settings))
        else:
            self.model.on_load_checkpoint(self.checkpoint)
            self.model.load_state_dict(self.checkpoint["state_dict"])
        self.make_trainer()

    @override
    def class_names_of(self, data: Any) -> list[str]:
        return self.checkpoint.get("hyper_parameters", {}).get("class_names", [])

    def _saved_data(self, args: list[str]) -> dict[str, Any]:
        saved = self.checkpoint.get("datamodule_hyper_parameters", {})
        if self._command in _SPLIT_FLAGS and _value_of(_SPLIT_FLAGS[self._command], args):  # then no other is needed
            saved = {name: value for name, value in saved.items() if name not in _SOURCES}
        elif self._command == "predict":
            saved = {name: saved[name] for name in _KEPT_FOR_PREDICT if name in saved}
            saved = {name: value for name, value in saved.items() if not (isinstance(value, str) and value.isdigit())}
        kind = storage.DATA_CLASSES[str(self._task)].replace("Data", "PoolData" if "labels_folder" in saved else "Data")
        saved = {name: value for name, value in saved.items() if value is not None or "fraction" not in name}
        return {"class_path": f"lightning_imbalance.{kind}", "init_args": saved}


def _own_backbone(settings: Namespace | None) -> dict[str, Any]:
    """A checkpoint never names code to import, so a backbone of the user's own has to come from their config."""
    backbone = None if settings is None else settings.get("init_args.backbone")
    return {"backbone": instantiate_class((), backbone.as_dict())} if isinstance(backbone, Namespace) else {}


def _value_of(flag: str, args: list[str]) -> str | None:
    for arg, following in zip(args, [*args[1:], None], strict=False):
        if arg.partition("=")[0] == flag:
            return arg.partition("=")[2] or following
    return None
