"""Text classification."""

from collections.abc import Mapping
from typing import Any, get_args, override

import torch
from torch import Tensor

from lightning_imbalance.errors import check_choice
from lightning_imbalance.modules.base import TaskModule
from lightning_imbalance.modules.classifier import Classifier
from lightning_imbalance.nn.text_encoder import Pooling, TextEncoder


class ReadsText(TaskModule):
    """What a module with a :class:`TextEncoder` owes its data and its checkpoints."""

    encoder: TextEncoder

    @property
    def tokenizer(self) -> Any:
        """The encoder's tokenizer, which our DataModules use."""
        return self.encoder.tokenizer

    @override
    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return self.encoder.prepare(batch) if isinstance(batch, Mapping) else batch

    @override
    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "preprocessing": {"max_length": self.tokenizer.model_max_length}}

    @override
    def rebuild_arguments(self) -> dict[str, Any]:
        return {"encoder": str(self.hparams["encoder"]), "encoder_files": self.encoder.files()}


class TextClassifier(Classifier, ReadsText):
    """Classifies texts with any Hugging Face encoder. Batches hold ``input_ids``, ``attention_mask`` and ``labels``.

    Args:
        class_names: The name of each class. See :class:`Classifier` and :class:`TaskModule` for further arguments.
        encoder: A model on the Hugging Face Hub, or a folder.
        layers: Keep only the encoder's first layers.
        max_length: Longer texts are cut to this many tokens.
        pooling: A text's vector is the ``mean`` or ``max`` of its tokens' vectors, the first token's (``cls``), the
            ``last`` token's, or a Longformer's ``global`` first token. ``own`` takes what the encoder was trained
            with, if it says, and otherwise the mean.
        packing: Put several texts in a row of the batch in place of padding. The results are the same.
        encoder_files: Set by a checkpoint, so that loading one downloads nothing.
    """

    def __init__(
        self,
        class_names: list[str],
        encoder: str = "sentence-transformers/all-MiniLM-L6-v2",
        layers: int | None = None,
        max_length: int = 256,
        pooling: Pooling = "own",
        packing: bool = True,
        encoder_files: dict[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(class_names, **kwargs)
        check_choice("pooling", pooling, get_args(Pooling))
        self.encoder = TextEncoder(encoder, layers, max_length, packing, encoder_files, pooling)
        self.hparams["pooling"] = self.encoder.pooling
        self.add_head(self.encoder.width)
        self.choose_trained_weights(is_pretrained=encoder_files is None)

    @override
    def contents_of(self, batch: Mapping[str, Tensor]) -> list[bytes]:
        tokens = (
            torch.stack([batch[name] for name in ("input_ids", "token_type_ids") if name in batch], dim=2).cpu().numpy()
        )
        return [
            own[real].tobytes() for own, real in zip(tokens, batch["attention_mask"].bool().cpu().numpy(), strict=True)
        ]

    @override
    def inputs_at(self, batch: Mapping[str, Tensor], places: Tensor) -> Any:
        names = ("input_ids", "attention_mask", "token_type_ids")
        return self.encoder.prepare({name: batch[name][places] for name in names if name in batch})

    @override
    def encode(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self.encoder.vector(batch)

    @override
    def blank_batch(self) -> Mapping[str, Tensor]:
        return self.encoder.blank_batch()

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        saved = checkpoint.get("hyper_parameters", {}).get("pooling", self.encoder.pooling)
        self.hparams["pooling"] = self.encoder.pooling = saved  # the head was trained on that

    @override
    def rebuild_arguments(self) -> dict[str, Any]:
        return {"encoder": self.encoder.address} if self.leaves_backbone_out else super().rebuild_arguments()
