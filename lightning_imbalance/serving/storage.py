"""Reads checkpoints, and writes and reads exports."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

import lightning_imbalance
from lightning_imbalance.atomic import drafted
from lightning_imbalance.data.files import check_unused
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.modules.base import CHECKPOINT_KEY, TaskModule

EXPORT_FORMAT = 2
DATA_CLASSES = {
    "TextClassifier": "TextDataModule",
    "ImageClassifier": "ImageDataModule",
    "SequenceTagger": "TaggingDataModule",
}
_DESCRIPTION, _WEIGHTS, _ENCODER = "model.json", "model.safetensors", "encoder"


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Open a checkpoint, or an export in the same form, without running any code from it."""
    if (Path(path) / _DESCRIPTION).is_file():
        return _read_export(Path(path))
    if not Path(path).is_file():
        raise ConfigurationError(f"{path} is neither a checkpoint, such as a run's best.ckpt, nor an exported folder.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # a damaged file fails in many ways
        reason = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise ConfigurationError(f"{path} is not a checkpoint that can be loaded safely: {reason}") from None
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise ConfigurationError(f"{path} is not a Lightning checkpoint.")
    return checkpoint


def task_of(checkpoint: dict[str, Any]) -> str | None:
    """Name the module of ours that a checkpoint holds, if it holds one."""
    task = checkpoint.get(CHECKPOINT_KEY, {}).get("task")
    return task if task in DATA_CLASSES else None


def restore_module(checkpoint: dict[str, Any], **arguments: Any) -> TaskModule:
    """Rebuild one of our modules. Only a backbone that the checkpoint leaves out may need a download."""
    if (task := task_of(checkpoint)) is None:
        raise ConfigurationError("The checkpoint is not of one of this package's modules.")
    TaskModule.format_of(checkpoint)
    model = getattr(lightning_imbalance, task)(**{**checkpoint["hyper_parameters"], **arguments})
    model.on_load_checkpoint(checkpoint)
    model.load_state_dict(checkpoint["state_dict"])
    return model


def export(model: TaskModule, folder: str | Path) -> None:
    """Write a module into a new folder, from which :func:`load` serves it. The folder appears whole or not at all."""
    folder = Path(folder)
    check_unused(folder)
    model = model.for_export()
    arguments = {**model.hparams, **model.rebuild_arguments()}
    files = arguments.pop("encoder_files", {})
    description = {"format": EXPORT_FORMAT, "task": model.task, "arguments": arguments, **model.describe()}
    with drafted(folder) as draft:
        draft.mkdir()
        (draft / _DESCRIPTION).write_text(json.dumps(description, indent=2, ensure_ascii=False) + "\n", "utf-8")
        # Copies, because safetensors refuses tied weights and any other layout in memory.
        weights = {
            name: value.clone(memory_format=torch.contiguous_format) for name, value in model.state_dict().items()
        }
        (draft / _WEIGHTS).write_bytes(save(weights))  # save_file would turn a full disk into an error of its own
        for name, content in files.items():
            (draft / _ENCODER).mkdir(exist_ok=True)
            (draft / _ENCODER / Path(name).name).write_bytes(content.encode("latin-1"))


def _read_export(folder: Path) -> dict[str, Any]:
    try:
        description = json.loads((folder / _DESCRIPTION).read_bytes())
        if description["format"] > EXPORT_FORMAT:
            raise ConfigurationError(f"{folder} is from a later version of lightning-imbalance. Upgrade it.")
        arguments, task, weights = description["arguments"], description["task"], load_file(folder / _WEIGHTS)
    except (json.JSONDecodeError, KeyError, TypeError, OSError, SafetensorError) as error:
        raise ConfigurationError(f"{folder} is not a whole export: {error!r}") from None
    if (folder / _ENCODER).is_dir():
        arguments["encoder_files"] = {
            file.name: file.read_bytes().decode("latin-1") for file in (folder / _ENCODER).iterdir()
        }
    return {
        CHECKPOINT_KEY: {"task": task, "format": description["format"]},
        "hyper_parameters": arguments,
        "state_dict": weights,
    }
