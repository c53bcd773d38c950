"""The LightningCLI that all subcommands build on."""

from typing import Any, override

from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_imbalance.cli.hardware import has_native_bfloat16
from lightning_imbalance.cli.output import OneBar, quieten
from lightning_imbalance.data.label_sets import LabelNames
from lightning_imbalance.errors import ConfigurationError, ImbalanceError
from lightning_imbalance.modules.classifier import Classifier


class RecipeCLI(LightningCLI):
    """Parses one subcommand's arguments and builds the model, the data and the Trainer. The caller runs them."""

    def __init__(self, command: str, description: str | None, args: list[str]) -> None:
        quieten()
        self._class_names: list[str] = []
        super().__init__(
            args=args,
            run=False,
            save_config_callback=None,
            seed_everything_default=40,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_kwargs={
                "prog": f"lightning-imbalance {command}",
                "description": description,
                "exit_on_error": False,
            },
        )

    @override
    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        parser.add_lightning_class_args(self._model_class, "model", subclass_mode=True, required=False)
        parser.add_lightning_class_args(self._datamodule_class, "data", subclass_mode=True, required=False)

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help="The checkpoint to resume from, or to use.")
        parser.add_argument(
            "--monitor", type=str, default="val/macro_f1", help="The validation score that picks the best checkpoint."
        )
        parser.add_argument(
            "--patience", type=int | None, help="Stop after this many validations without a better score."
        )
        parser.link_arguments("data", "model.init_args.class_names", self.class_names_of, apply_on="instantiate")
        parser.set_defaults(
            {"trainer.default_root_dir": "runs", "trainer.log_every_n_steps": 10, "trainer.enable_model_summary": False}
        )

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)

    def class_names_of(self, data: Any) -> list[str]:
        """Give the model its classes. For our DataModules, this is when the data is read."""
        self._class_names = getattr(data, "class_names", [])
        return self._class_names

    def build(self, config: Any) -> Any:
        """Instantiate a config, letting our own errors out of the one that the parser wraps them in."""
        try:
            return self.parser.instantiate(config, instantiators=[(self._make_classifier, Classifier, True)])
        except (TypeError, ValueError) as error:
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, ImbalanceError):
                cause = cause.__cause__ or cause.__context__
            raise cause or error from None

    def _make_classifier(self, kind: Any, *args: Any, **kwargs: Any) -> Any:
        """The parser hands on the class names as a plain list, without the mark of multi-label data."""
        is_marked = isinstance(self._class_names, LabelNames) and "class_names" in kwargs
        return kind(*args, **kwargs | ({"class_names": self._class_names} if is_marked else {}))

    def make_trainer(self, **overrides: Any) -> None:
        """Build the Trainer, in bfloat16 where the hardware has it natively and no precision was chosen."""
        settings = self.config_init["trainer"]
        if settings["precision"] is None and has_native_bfloat16(settings["accelerator"]):
            overrides["precision"] = "bf16-mixed"
        callbacks = overrides.get("callbacks") or []
        if settings["enable_progress_bar"] is not False and not any(isinstance(own, ProgressBar) for own in callbacks):
            overrides["callbacks"] = [*callbacks, OneBar()]
        try:
            self.trainer = self.instantiate_trainer(**overrides)
        except Exception as error:  # Lightning refuses a bad setting with any of several types
            raise ConfigurationError(f"The Trainer's settings do not work: {error}") from error
