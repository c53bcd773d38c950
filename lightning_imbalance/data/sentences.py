"""Sentences as an encoder's input: one vector for every word, however long the sentence."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from lightning_imbalance.core.protocols import UNLABELLED
from lightning_imbalance.data.tokens import encode, padded_tokens
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.functional.ragged import concatenated_ranges, length_mask, starts_of

_MAX_PIECES = 32  # of one word. Only the first is read; the others are context.


class Sentences(Dataset):
    """Tokenised sentences. A batch has a row of ``input_ids`` for each window, and one of the rest for each sentence.

    ``word_index`` leads from each word to its first piece in the flattened windows, and ``mask`` marks real words.
    Without ``tags``, a batch has each sentence's ``index`` in place of ``labels``.

    Args:
        sentences: The words of each.
        tags: The tag ids of all sentences, end to end.
        tag_names: The name of each id.
        tokenizer: Its ``model_max_length`` is the size of a window.
        order: Each sentence's place in the input.
    """

    def __init__(
        self,
        sentences: Sequence[Sequence[str]],
        tags: Tensor | None,
        tag_names: list[str],
        tokenizer: Any,
        order: Sequence[int] | np.ndarray,
    ) -> None:
        self.tags = tags
        self.tag_names = tag_names
        self.lengths = torch.tensor([len(words) for words in sentences])
        self.order = order
        self._pad_id = tokenizer.pad_token_id or 0
        self._prefix, self._suffix = _special_tokens(tokenizer)
        self._room = tokenizer.model_max_length - len(self._prefix) - len(self._suffix)
        if self._room < 4:
            raise ConfigurationError(f"`max_length` is {tokenizer.model_max_length}, which leaves no room for words.")
        self.pieces, counts = _word_pieces(list(chain.from_iterable(sentences)), tokenizer, self._room)
        self._first_word = np.concatenate([[0], self.lengths.cumsum(0).numpy()])
        self._first_piece = np.concatenate([[0], counts.cumsum(0).numpy()])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        first, last = self._first_word[index : index + 2]
        bounds = self._first_piece[first : last + 1]
        windows, places = [], []
        for start, end, own in windows_over(bounds, self._room):
            windows.append(torch.cat([self._prefix, self.pieces[bounds[start] : bounds[end]], self._suffix]))
            places.append(bounds[own] - bounds[start] + len(self._prefix))
        extra = {"index": self.order[index]} if self.tags is None else {"labels": self.tags[first:last]}
        return {"windows": windows, "places": places, **extra}

    def collate(self, items: list[dict[str, Any]]) -> dict[str, Tensor]:
        """Pad items into a batch."""
        batch = padded_tokens([window for item in items for window in item["windows"]], self._pad_id)
        places = [place for item in items for place in item["places"]]
        width = batch["input_ids"].shape[1]
        flat = np.concatenate([place + row * width for row, place in enumerate(places)])
        lengths = torch.tensor([sum(map(len, item["places"])) for item in items])
        mask = batch["mask"] = length_mask(lengths, max(int(lengths.max()), 1))
        batch["word_index"] = torch.zeros_like(mask, dtype=torch.long).masked_scatter_(mask, torch.from_numpy(flat))
        if self.tags is None:
            return {**batch, "index": torch.tensor([item["index"] for item in items])}
        return {**batch, "labels": pad_sequence([item["labels"] for item in items], True, UNLABELLED)}


def windows_over(bounds: np.ndarray, room: int) -> Iterator[tuple[int, int, slice]]:
    """Cover words with overlapping windows of at most ``room`` pieces. ``bounds`` are the words' first pieces.

    Each word is read from one window, in which it has context on both sides.

    Yields:
        A window's first word, the word after its last, and the words that are read from it.

    Example:
        >>> [(start, end, own.start, own.stop) for start, end, own in windows_over(np.arange(13), room=8)]
        [(0, 8, 0, 7), (6, 12, 7, 12)]
    """
    words = len(bounds) - 1
    start = read = 0
    while (end := int(bounds.searchsorted(bounds[start] + room, "right")) - 1) < words:
        following = max(end - (end - start) // 4, start + 1)
        middle = (following + end + 1) // 2
        yield start, end, slice(read, max(middle, read))
        start, read = following, max(middle, read)
    yield start, words, slice(read, words)


def _special_tokens(tokenizer: Any) -> tuple[Tensor, Tensor]:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, special = torch.tensor(encoded["input_ids"], dtype=torch.int32), encoded["special_tokens_mask"]
    return ids[: special.index(0)], ids[len(ids) - special[::-1].index(0) :]


def _word_pieces(words: list[str], tokenizer: Any, room: int) -> tuple[Tensor, Tensor]:
    """Tokenise each distinct word once. A word that the tokenizer drops becomes the unknown token."""
    codes, distinct = pd.factorize(
        np.array([*words, "a"], dtype=object)
    )  # the extra word keeps the list from being empty
    # The space is how byte-level tokenizers know that a word begins.
    spaced = [f" {word}" for word in distinct]
    limit = min(_MAX_PIECES, room // 2)
    ids, counts = encode(tokenizer, spaced, limit, add_special_tokens=False, split_special_tokens=True)
    stand_in = next(id_ for id_ in (tokenizer.unk_token_id, tokenizer.pad_token_id, 0) if id_ is not None)
    starts = starts_of(counts).where(counts > 0, len(ids))
    ids, chosen = torch.cat([ids, ids.new_tensor([stand_in])]), torch.from_numpy(codes[:-1])
    counts = counts.clamp(min=1)[chosen]
    return ids[concatenated_ranges(starts[chosen], counts)], counts
