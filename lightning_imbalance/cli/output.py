"""Keeps the command's output to what it read, one progress bar, and the results."""

import io
import logging
import re
import sys
import warnings
from typing import Any, override

from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning_utilities.core import rank_zero

_ADVICE = (
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*exists and is not empty",
    r"Found \d+ module\(s\) in eval mode",
    "You have overridden `on_before_batch_transfer`",
    ".*Be aware that when using `ckpt_path`",
    r".*Using `DistributedSampler` with the dataloaders\. During",
    r".*isinstance\(treespec, LeafSpec\)",
    "Precision .* is not supported by the model summary",
)
_BANNERS = re.compile(
    r"(.{0,3}Tip:|[GTH]PU available|Seed set to|Using \w+ Automatic Mixed|`Trainer\.fit` stopped: `max_|LOCAL_RANK: "
    r"|Restoring states from|Restored all states|Loaded model weights|You are using a CUDA device|Loading `train_d)"
)


class OneBar(TQDMProgressBar):
    """Leaves only training's bar on the screen. Validation's scores appear in it."""

    def __init__(self) -> None:
        super().__init__(refresh_rate=1 if sys.stdout.isatty() else 100)  # a log keeps every refresh

    @override
    def init_validation_tqdm(self) -> Tqdm:
        return Tqdm(desc="Validating", leave=False, disable=self.is_disabled or None, file=sys.stdout)

    init_sanity_tqdm = init_validation_tqdm

    @override
    def init_test_tqdm(self) -> Tqdm:
        return Tqdm(desc="Testing", leave=False, disable=self.is_disabled or None, file=sys.stdout)

    @override
    def get_metrics(self, *args: Any) -> dict[str, Any]:
        return {name: value for name, value in super().get_metrics(*args).items() if name != "v_num"}


def quieten() -> None:
    """Drop the libraries' banners, and advice that does not apply to the recipes."""
    for advice in _ADVICE:
        warnings.filterwarnings("ignore", advice)
    others = ("lightning.fabric.utilities.seed", "lightning.pytorch.accelerators.cuda")
    for logger in (rank_zero.log, *map(logging.getLogger, others)):
        logger.addFilter(_is_no_banner)  # type: ignore[attr-defined]
    if isinstance(stdout := sys.stdout, io.TextIOWrapper) and stdout.errors in ("strict", "surrogateescape"):
        stdout.reconfigure(errors="backslashreplace")  # a Windows code page lacks most characters


def _is_no_banner(record: logging.LogRecord) -> bool:
    return not _BANNERS.match(record.getMessage())
