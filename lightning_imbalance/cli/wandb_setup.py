"""Points a config's WandbLogger at the run's folder, and makes sure that it will not hang."""

import sys
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.extras import require


def prepare_wandb(loggers: Any, folder: Path, group: str | None) -> None:
    """Fill in the arguments of any WandbLogger among a config's loggers."""
    for logger in loggers if isinstance(loggers, list) else [loggers]:
        if isinstance(logger, Namespace) and logger["class_path"].endswith("WandbLogger"):
            arguments = logger["init_args"]
            _check_login(arguments["offline"], (logger.get("dict_kwargs") or {}).get("mode"))
            arguments["save_dir"] = str(folder.absolute()) if arguments["save_dir"] == "." else arguments["save_dir"]
            arguments["name"] = arguments["name"] or (f"{folder.parent.name}-{folder.name}" if group else folder.name)
            if group is not None:
                logger["dict_kwargs"] = {
                    "group": group,
                    "job_type": folder.parent.name,
                    **(logger.get("dict_kwargs") or {}),
                }


def _check_login(offline: bool, mode: str | None) -> None:
    wandb = require("wandb", "wandb")
    online = not offline and (mode or wandb.setup().settings.mode) not in ("offline", "dryrun", "disabled")
    # With nobody at the terminal, W&B's prompt for a key would wait for ever.
    if online and not sys.stdin.isatty():
        try:
            has_key = wandb.login(timeout=1, verify=False)
        except wandb.errors.Error:
            has_key = False
        if not has_key:
            raise ConfigurationError(
                "Weights & Biases has no API key. Run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline."
            )
