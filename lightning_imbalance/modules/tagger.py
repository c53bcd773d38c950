"""Sequence labelling."""

from collections.abc import Mapping
from typing import Any, Literal, override

from torch import Tensor, nn
from torch.nn import functional as F

from lightning_imbalance.core.protocols import BatchScores
from lightning_imbalance.data.words import WordRule
from lightning_imbalance.errors import ConfigurationError, check_choice
from lightning_imbalance.functional.tags import span_types
from lightning_imbalance.metrics import Scores, SpanScores
from lightning_imbalance.modules.text import ReadsText
from lightning_imbalance.nn.crf import CRF
from lightning_imbalance.nn.heads import IndependentTags
from lightning_imbalance.nn.text_encoder import TextEncoder
from lightning_imbalance.nn.tuned_crf import TunedCRF

_MASKED_SHARE = 0.15


class SequenceTagger(ReadsText):
    """Gives every word a tag, with any Hugging Face encoder. Its batches are those of :class:`TaggingDataModule`.

    Args:
        class_names: The BIO or BIOES tags. See :class:`TaskModule` for the optimiser's arguments.
        encoder: A model on the Hugging Face Hub, or a folder.
        layers: Keep only the encoder's first layers.
        max_length: A sentence of more tokens is read in overlapping windows.
        head: A ``crf`` over the tags; a ``tuned-crf``, which decodes for span F1; or a ``softmax`` for each word alone.
        constrained: Let the CRF give only well-formed tag sequences.
        word_rule: How ``predict`` splits raw text. By default it is taken from the training data: ``characters`` if
            that has one in each word, and otherwise ``words``. Chinese is split into characters either way.
        packing: Put several sentences in a row of the batch in place of padding. The results are the same.
        encoder_files: Set by a checkpoint, so that loading one downloads nothing.
    """

    def __init__(
        self,
        class_names: list[str],
        encoder: str = "sentence-transformers/all-MiniLM-L6-v2",
        layers: int | None = None,
        max_length: int = 256,
        head: Literal["crf", "tuned-crf", "softmax"] = "crf",
        constrained: bool = True,
        word_rule: WordRule | None = None,
        packing: bool = True,
        encoder_files: dict[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(class_names, **kwargs)
        check_choice("head", head, ("crf", "tuned-crf", "softmax"))
        if head == "tuned-crf" and not constrained:
            raise ConfigurationError("A tuned CRF gives well-formed spans, so it has to be `constrained`.")
        check_choice("word_rule", word_rule, (None, "words", "characters"))
        span_types(self.class_names)  # refuses names that are not tags
        self.encoder = TextEncoder(encoder, layers, max_length, packing, encoder_files)
        self.head = nn.Linear(self.encoder.width, len(class_names))
        self.decoder: CRF | IndependentTags = IndependentTags()
        if head == "tuned-crf":
            self.decoder = TunedCRF(class_names)
        elif head == "crf":
            self.decoder = CRF(len(class_names), class_names if constrained else None)

    @property
    def word_rule(self) -> WordRule:
        """How raw text is split into words."""
        return self.hparams["word_rule"] or "words"

    @override
    def on_fit_start(self) -> None:
        if self.hparams["word_rule"] is None:
            self.hparams["word_rule"] = getattr(self.trainer.datamodule, "word_rule", None)  # type: ignore[attr-defined]

    @override
    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Give the ``(sentences, words, tags)`` emissions."""
        return self.score_batch(batch).logits

    @override
    def score_batch(self, batch: Mapping[str, Tensor]) -> BatchScores:
        hidden = self.encoder(batch)
        emissions = F.embedding(batch["word_index"], self.head(hidden).flatten(0, 1)).float()
        first_windows = batch["word_index"][:, 0] // hidden.shape[1]
        return BatchScores(emissions, hidden[first_windows, 0], batch["mask"], self.decoder)

    @override
    def training_step(self, batch: Mapping[str, Tensor], batch_idx: int) -> dict[str, Tensor]:
        if getattr(self.trainer.train_dataloader, "is_model_labelled", False):
            batch = self.encoder.with_masked_tokens(batch, _MASKED_SHARE)  # or it would only copy its teacher
        emissions = self(batch)
        loss = self.decoder.nll(emissions, batch["labels"], batch["mask"]).mean()
        self.log("train/loss", loss, batch_size=len(emissions))
        return {"loss": loss, "logits": emissions.detach()}

    @override
    def evaluate_batch(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        emissions, labels, mask = self(batch), batch["labels"], batch["mask"]
        outputs = {"labels": labels, "loss": self.decoder.nll(emissions, labels, mask)}
        if isinstance(self.decoder, TunedCRF) and self.may_tune:
            candidates, probabilities = self.decoder.candidates(emissions, mask)
            return {**outputs, "candidates": candidates, "probabilities": probabilities}
        return {**outputs, "tags": self.decoder.decode(emissions, mask)}

    @override
    def score_outputs(self, outputs: dict[str, Tensor], stage: str) -> Scores:
        if isinstance(self.decoder, TunedCRF) and self.may_tune:
            outputs["tags"] = self.decoder.tune(outputs["candidates"], outputs["probabilities"], outputs["labels"])
        metric = SpanScores(self.class_names, sync_on_compute=False)
        for tags, labels in zip(outputs["tags"].split(1024), outputs["labels"].split(1024), strict=True):
            metric.update(tags, labels)
        scores = metric.scores()
        scores.per_example["tags"] = outputs["tags"]
        return scores

    @override
    def predict_step(self, batch: Mapping[str, Tensor], batch_idx: int = 0) -> dict[str, Tensor]:
        """Give the ``tags``, with -100 as padding, and each sentence's ``index`` in the input if the batch has it."""
        index = {"index": batch["index"]} if "index" in batch else {}
        with self.full_precision():
            return {"tags": self.decoder.decode(self(batch), batch["mask"]), **index}
