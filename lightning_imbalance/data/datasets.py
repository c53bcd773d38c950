"""The data sets of texts and images. Loader workers import this module, so it loads no Lightning."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_imbalance.data.readers.image_files import FULL_WHITE, decode_image, in_eight_bits
from lightning_imbalance.data.tokens import padded_tokens
from lightning_imbalance.functional.ragged import starts_of


def start_worker(number: int) -> None:
    """Do nothing. These data sets need no seed, and Lightning's own function would make each worker import it."""


class Images(Dataset):
    """One split's images: arrays, or files that are decoded when asked for."""

    def __init__(
        self, sources: list[Any], labels: Tensor | None, classes: list[str], size: int = 0, white: int = FULL_WHITE
    ) -> None:
        self.labels = labels
        self.multi_label = labels is not None and labels.ndim == 2
        self.classes = classes
        self._sources = sources
        self._size, self._white = size, white

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, index: int) -> dict[str, Any]:
        source = self._sources[index]
        pixels = (
            in_eight_bits(source, self._white)
            if isinstance(source, np.ndarray)
            else decode_image(source, self._size, self._white)
        )
        extra = {"index": index} if self.labels is None else {"labels": _served(self.labels[index])}
        return {"images": torch.from_numpy(pixels).permute(2, 0, 1), **extra}


class TokenisedTexts(Dataset):
    """One split's token ids. An item without a label has instead its ``index`` in the input."""

    def __init__(
        self, ids: Tensor, lengths: Tensor, labels: Tensor | None, order: Tensor, classes: list[str], pad_id: int
    ) -> None:
        self.classes = classes
        self.labels = None if labels is None else labels[order]
        self.multi_label = labels is not None and labels.ndim == 2
        self.token_counts = lengths[order]
        self._ids = ids
        self._bounds = np.stack([starts_of(lengths)[order], lengths.cumsum(0)[order]], axis=1)
        self.order = order.numpy()
        self._pad_id = pad_id

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        start, end = self._bounds[index]
        extra = (
            {"index": torch.tensor(self.order[index])}
            if self.labels is None
            else {"labels": _served(self.labels[index])}
        )
        return {"input_ids": self._ids[start:end], **extra}

    def collate(self, items: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """Pad items into a batch."""
        extra = "index" if self.labels is None else "labels"
        tokens = padded_tokens([item["input_ids"] for item in items], self._pad_id)
        return {**tokens, extra: torch.stack([item[extra] for item in items])}


def _served(label: Tensor) -> Tensor:
    return label.float() if label.ndim else label  # as a binary cross-entropy takes a row of zeros and ones
