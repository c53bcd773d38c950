"""Tokenised texts, stored end to end and padded only when batched."""

__lazy_modules__ = ["lightning.pytorch.utilities"]  # not for loader workers

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import regex
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_imbalance.errors import ConfigurationError, DataError
from lightning_imbalance.extras import require
from lightning_imbalance.functional.ragged import length_mask

# The tokenizer's own objects take over 100 bytes a character, even for the part of a text that it cuts off.
_CHUNK_CHARACTERS = 1_000_000
_CHARACTERS_PER_TOKEN = 100  # far more than any language has


def tokenizer_for(name: str | None, module: Any) -> Any:
    """Load the named tokenizer, or take the module's."""
    if name is not None:
        transformers = require("transformers", "text")
        try:
            return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise ConfigurationError(f"Could not load the tokenizer {name!r}: {error}") from error
    if getattr(module, "tokenizer", None) is None:
        raise ConfigurationError("The module has no `tokenizer` attribute. Give the DataModule `tokenizer=<name>`.")
    return module.tokenizer


def encode(tokenizer: Any, texts: Sequence[str], limit: int, **options: Any) -> tuple[Tensor, Tensor]:
    """Tokenise texts, each up to ``limit`` tokens, giving all ids end to end and the length of each text."""
    most = limit * _CHARACTERS_PER_TOKEN
    kept = slice(-most, None) if tokenizer.truncation_side == "left" else slice(most)
    texts = [text[kept] for text in texts]
    chunk_of_each = np.cumsum([len(text) + 10 for text in texts]) // _CHUNK_CHARACTERS
    options |= {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
    ids = []
    lengths: list[int] = []
    for start, end in pairwise([*np.unique(chunk_of_each, return_index=True)[1], len(texts)]):
        encoded = tokenizer(texts[start:end], truncation=True, max_length=limit, **options)
        ids.append(np.fromiter(chain.from_iterable(encoded["input_ids"]), np.int32))
        lengths += map(len, encoded["input_ids"])
    return torch.from_numpy(np.concatenate(ids)), torch.tensor(lengths)


def padded_tokens(sequences: list[Tensor], pad_id: int) -> dict[str, Tensor]:
    """Pad on the right, into the inputs of a Hugging Face encoder."""
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    input_ids = pad_sequence(sequences, batch_first=True, padding_value=pad_id).long()
    return {"input_ids": input_ids, "attention_mask": length_mask(lengths).long()}


def check_vocabulary(tokenizer: Any, ids: Tensor, sample: str, limit: float, split: str) -> None:
    """Stop training if too many tokens are unknown to the tokenizer. For other splits, only say so."""
    if tokenizer.unk_token_id is None:
        return
    counts = torch.bincount(ids, minlength=len(tokenizer))
    unknown = int(counts[tokenizer.unk_token_id])
    counts[tokenizer.all_special_ids] = 0
    share = unknown / max(unknown + int(counts.sum()), 1)
    if share <= limit:
        return
    problem = f"{share:.0%} of the {split} tokens are unknown to the tokenizer, so the model cannot read them."
    if split != "train":
        rank_zero_info(problem)
        return
    chinese = len(regex.findall(r"\p{Han}", sample)) > 0.3 * len(sample) and not regex.search(r"\p{Hiragana}", sample)
    better = "google-bert/bert-base-chinese" if chinese else "FacebookAI/xlm-roberta-base"
    raise DataError(f"{problem} Use an encoder made for this language, such as --model.encoder {better}.")
