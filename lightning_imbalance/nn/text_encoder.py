"""A Hugging Face encoder with its tokenizer."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.extras import require
from lightning_imbalance.functional.packing import pack
from lightning_imbalance.nn.unused import freeze_unused

# The architectures for which a test shows that packing leaves the outputs as they are.
PACKABLE = ("bert", "distilbert", "electra", "roberta", "xlm-roberta")

Pooling = Literal["own", "mean", "max", "cls", "last", "global"]


class TextEncoder(nn.Module):
    """Gives a vector for every token of a padded batch.

    Args:
        name: A model on the Hugging Face Hub, or a folder.
        layers: Keep only the first layers.
        max_length: The most tokens in one pass, if that is fewer than the encoder allows.
        packing: Pack batches, where the architecture is known to allow it.
        files: What :meth:`files` gave. The encoder is then built from it, with untrained weights and no download.
        pooling: How :meth:`vector` joins a text's tokens.

    Attributes:
        address: The name, or the folder's whole path.
        idle: The parameters that play no part in the output, other than a pooler's.
    """

    def __init__(
        self,
        name: str,
        layers: int | None = None,
        max_length: int | None = None,
        packing: bool = True,
        files: Mapping[str, str] | None = None,
        pooling: Pooling = "mean",
    ) -> None:
        super().__init__()
        transformers = require("transformers", "text")
        self.model, self.tokenizer = (
            _load(transformers, name, layers) if files is None else _rebuild(transformers, files)
        )
        self.config = self.model.config
        if self.config.is_encoder_decoder:
            self.model = self.model.get_encoder()
        if getattr(self.model, "pooler", None) is not None:
            self.model.pooler.requires_grad_(False)  # it gets no gradient, which DDP would take for a fault
        # RoBERTa and its kin number their positions from just after the padding id.
        padding = getattr(getattr(self.model, "embeddings", None), "padding_idx", None)
        self._first_position = 0 if padding is None else padding + 1
        positions = getattr(self.config, "max_position_embeddings", None)
        limits = self.tokenizer.model_max_length, max_length, positions and positions - self._first_position
        self.tokenizer.model_max_length = min(100_000, *(limit for limit in limits if limit and limit > 0))
        self.packing = packing and self.config.model_type in PACKABLE and not getattr(self.config, "is_decoder", False)
        self.width: int = self.config.hidden_size
        self._files = None if files is None else dict(files)
        self.address = str(Path(name).absolute() if Path(name).is_dir() else name)
        self.pooling = _own_pooling(transformers, name, self.config) if pooling == "own" else pooling
        if self.pooling == "global" and self.config.model_type != "longformer":
            raise ConfigurationError("Only a Longformer has global attention. Choose another `pooling`.")
        self.idle = freeze_unused(self, lambda: self(self.blank_batch()))
        self.train()  # from_pretrained leaves dropout off

    def files(self) -> dict[str, str]:
        """Give the configuration and the tokenizer as text, for a checkpoint."""
        if self._files is None:
            with tempfile.TemporaryDirectory() as folder:
                self.config.save_pretrained(folder)
                self.tokenizer.save_pretrained(folder)
                # Latin-1 maps every byte to a character, so binary vocabularies survive too.
                paths = filter(Path.is_file, Path(folder).iterdir())
                self._files = {path.name: path.read_bytes().decode("latin-1") for path in paths}
        return self._files

    def blank_batch(self) -> dict[str, Tensor]:
        """Give a batch of one short text."""
        ids = torch.tensor([self.tokenizer("the text")["input_ids"]], device=self.model.device)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def vector(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Give each text's pooled vector."""
        hidden, real = self(batch), batch["attention_mask"][..., None]
        if self.pooling == "mean":
            return (hidden * real).sum(1) / real.sum(1).clamp(min=1)
        if self.pooling == "max":
            return hidden.masked_fill(real == 0, -1e4).amax(1)
        if self.pooling == "last":
            return hidden.take_along_dim(real.cumsum(1).argmax(1, keepdim=True), dim=1)[:, 0]
        return hidden[:, 0]

    def prepare(self, batch: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Add a packed copy to a batch. Do this before it moves to a GPU, where it would have to wait."""
        if not self.packing or batch["input_ids"].device.type != "cpu":
            return batch
        if "token_type_ids" in batch and batch["token_type_ids"].any():
            return batch
        return {**batch, **pack(batch["input_ids"], batch["attention_mask"])}

    def with_masked_tokens(self, batch: Mapping[str, Tensor], share: float) -> Mapping[str, Tensor]:
        """Hide a random share of a batch's ordinary tokens, if the tokenizer has a mask token."""
        if (mask_id := self.tokenizer.mask_token_id) is None:
            return batch
        name = "packed_ids" if "packed_ids" in batch else "input_ids"
        ids = batch[name]
        is_special = (
            ids[..., None] == torch.tensor(self.tokenizer.all_special_ids).to(ids.device, non_blocking=True)
        ).any(-1)
        return {**batch, name: ids.where(is_special | (torch.rand(ids.shape, device=ids.device) >= share), mask_id)}

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Give ``(texts, tokens, width)`` vectors. Those at padding mean nothing."""
        if "packed_ids" not in batch:
            inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "token_type_ids") if name in batch}
            if self.pooling == "global":
                inputs["global_attention_mask"] = torch.zeros_like(inputs["attention_mask"])
                inputs["global_attention_mask"][:, 0] = 1
            elif self.packing and not inputs["input_ids"].is_cpu:  # transformers would wait to look for padding
                inputs["attention_mask"] = self._bias(inputs["attention_mask"][:, None, None] == 0)
            return self.model(**inputs).last_hidden_state
        texts = batch["packed_texts"]
        mask = self._bias(texts[:, None, :, None] != texts[:, None, None, :])
        positions = batch["packed_positions"] + self._first_position
        hidden = self.model(batch["packed_ids"], attention_mask=mask, position_ids=positions).last_hidden_state
        return nn.functional.embedding(batch["packed_index"], hidden.flatten(0, 1))

    def _bias(self, is_hidden: Tensor) -> Tensor:
        return torch.zeros_like(is_hidden, dtype=self.model.dtype).masked_fill_(is_hidden, -torch.inf)


def _load(transformers: Any, name: str, layers: int | None) -> tuple[Any, Any]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it lists every weight of the heads and layers that we leave out
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if layers is not None:
            _cut(config, layers)
        model, report = transformers.AutoModel.from_pretrained(
            name, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"Could not load the encoder {name!r}: {error}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(("pooler", "decoder"))):
        raise ConfigurationError(
            f"The encoder {name!r} has no weights for {len(missing)} tensors, such as {missing[0]}."
        )
    return model, tokenizer


def _cut(config: Any, layers: int) -> None:
    if not 1 <= layers <= config.num_hidden_layers:
        raise ConfigurationError(f"`layers` must be between 1 and {config.num_hidden_layers}, not {layers}.")
    config.num_hidden_layers = layers
    for name in ("layer_types", "attention_window"):
        if isinstance(values := getattr(config, name, None), list):
            setattr(config, name, values[:layers])


def _own_pooling(transformers: Any, name: str, config: Any) -> Pooling:
    """Read what a sentence-transformers model says, in that library's older form or its newer one."""
    try:
        said = json.loads(Path(transformers.utils.cached_file(name, "1_Pooling/config.json")).read_bytes())
    except OSError:
        return "global" if config.model_type == "longformer" else "mean"
    modes = str(said.get("pooling_mode") or [key for key, value in said.items() if value is True])
    return next((mode for mode in ("mean", "cls", "last", "max") if mode in modes), "mean")  # type: ignore[return-value]


def _rebuild(transformers: Any, files: Mapping[str, str]) -> tuple[Any, Any]:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, Path(name).name).write_bytes(content.encode("latin-1"))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return transformers.AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False), tokenizer
