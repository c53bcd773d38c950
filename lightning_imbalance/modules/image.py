"""Image classification."""

from collections.abc import Mapping
from typing import Any, Literal, override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_imbalance.core.modes import evaluating
from lightning_imbalance.data.readers.image_files import FULL_WHITE
from lightning_imbalance.errors import ConfigurationError, check_choice
from lightning_imbalance.metrics import Scores
from lightning_imbalance.metrics.pre_classifier import add_pre_classifier_scores
from lightning_imbalance.modules.classifier import Classifier
from lightning_imbalance.nn.attention import CBAM, FrequencyAwareAttention
from lightning_imbalance.nn.image_encoder import ImageEncoder, Pooling
from lightning_imbalance.nn.image_transform import Flip, ImageTransform, Interpolation


class ImageClassifier(Classifier):
    """Classifies images with any timm backbone, or with a module of your own.

    A batch is a dict of ``images`` and ``labels``, or a pair. uint8 images are resized, augmented and normalised on
    the device; float images are taken to be ready.

    Args:
        class_names: The name of each class. See :class:`Classifier` and :class:`TaskModule` for further arguments.
        backbone: A timm model's name; "small", for a three-layer network without pretraining; or a module that maps
            images to a feature map, to tokens or to a vector. Give such a module again to ``load_from_checkpoint``.
        pretrained: Load the timm model's weights.
        image_size: The side of the backbone's input. By default, the one that it was trained with.
        mean: Of each input channel. By default as the backbone was trained, or ImageNet's if it does not say.
        std: Likewise.
        flip: The axes along which training images are mirrored at random.
        crop: The least share of its area that a training image keeps.
        attention: ``fsa`` for frequency-aware spatial attention, or ``cbam``.
        attention_options: Further arguments of :class:`FrequencyAwareAttention` or :class:`CBAM`.
        pre_classifier_weight: That of the loss that trains FSA's pre-classifier.
        pooling: A timm model's ``own``, such as a ViT's class token; the mean of a ViT's ``patches``, which
            attention always uses; or ``both`` side by side, for a backbone that has a class token.
        backbone_source: Set by a checkpoint, so that loading one downloads nothing.
        white_level: The value that becomes 255 in image files of more than 8 bits. By default, the training data's
            brightest.
        interpolation: How images are resized. By default as the backbone was trained, or bilinear if it does not say.
    """

    encoder: ImageEncoder

    def __init__(
        self,
        class_names: list[str],
        backbone: str | nn.Module | None = "resnet18.tv_in1k",
        pretrained: bool = True,
        image_size: int | None = None,
        mean: list[float] | None = None,
        std: list[float] | None = None,
        flip: Flip = "horizontal",
        crop: float = 0.7,
        attention: Literal["fsa", "cbam"] | None = None,
        attention_options: dict[str, Any] | None = None,
        pre_classifier_weight: float = 0.3,
        pooling: Pooling = "own",
        backbone_source: dict[str, Any] | None = None,
        white_level: int | None = None,
        interpolation: Interpolation | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(class_names, **kwargs)
        check_choice("attention", attention, (None, "fsa", "cbam"))
        if backbone is None:
            raise ConfigurationError("The checkpoint's backbone is your own: give it as `backbone=`, or its --config.")
        self.hparams["backbone"] = backbone if isinstance(backbone, str) else None
        check_choice("pooling", pooling, ("own", "patches", "both"))
        if attention is not None and self.tuning != "full":
            raise ConfigurationError("Attention needs a feature map, so it cannot join a frozen backbone or adapters.")
        if attention == "fsa" and self.multi_label:
            raise ConfigurationError("Frequency-aware attention needs one class for each image. Try `cbam`.")
        pooling = pooling if attention is None else "patches"
        self.encoder = ImageEncoder(backbone, image_size, pretrained, mean, std, pooling, backbone_source)
        self.image_size = self.encoder.image_size
        interpolation = interpolation or self.encoder.interpolation
        self.transform = ImageTransform(self.image_size, self.encoder.mean, self.encoder.std, flip, crop, interpolation)
        self.add_head(self.encoder.width)  # before the attention, so that a seed gives every method the same head
        self.attention = None if attention is None else self._make_attention(attention, attention_options or {})
        self.needs_class_counts |= attention == "fsa"
        self.choose_trained_weights(pretrained and isinstance(backbone, str) and backbone != "small")

    @property
    def white_level(self) -> int | None:
        """The value that becomes 255 in image files of more than 8 bits."""
        return self.hparams["white_level"]

    @override
    def on_fit_start(self) -> None:
        super().on_fit_start()
        self.hparams["white_level"] = self.white_level or getattr(self.trainer.datamodule, "white_level", None)  # type: ignore[attr-defined]

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.hparams["white_level"] = checkpoint.get("hyper_parameters", {}).get("white_level", FULL_WHITE)

    @override
    def encode(self, batch: Any) -> Tensor:
        if self.attention is None:
            return self.encoder.vector(self.transform(_images_of(batch)))
        return self.encoder.pool(self.attention(self._features(batch)).features)

    @override
    def contents_of(self, batch: Any) -> list[bytes]:
        images = _images_of(batch).cpu()
        kind = f"{images.dtype} {images.shape[1:]}".encode()
        return [kind + image.tobytes() for image in images.contiguous().view(torch.uint8).numpy()]

    @override
    def inputs_at(self, batch: Any, places: Tensor) -> Any:
        return _images_of(batch)[places]

    @override
    def blank_batch(self) -> Tensor:
        return self.blank_images(1)

    @override
    def open_format_1(self) -> None:
        self.hparams["pooling"] = "patches"
        self.hparams["interpolation"] = self.transform.interpolation = "bilinear"
        self.encoder.pool_as_version_0_1()

    @override
    def loss_and_logits(self, batch: Any, labels: Tensor) -> tuple[Tensor, Tensor]:
        if not isinstance(self.attention, FrequencyAwareAttention):
            return super().loss_and_logits(batch, labels)
        features = self._features(batch)
        attended = self.attention(features, labels)
        loss = self.loss(self.head(self.encoder.pool(attended.features)), labels)
        loss = loss + self.hparams["pre_classifier_weight"] * F.cross_entropy(attended.pre_logits.float(), labels)
        with evaluating(self.encoder):  # a callback must not see logits that were told the label
            return loss, self.head(self.encoder.pool(self.attention(features).features))

    @override
    def evaluate_batch(self, batch: Any) -> dict[str, Tensor]:
        if not isinstance(self.attention, FrequencyAwareAttention):
            return super().evaluate_batch(batch)
        attended = self.attention(self._features(batch))
        outputs = self.evaluate_logits(self.head(self.encoder.pool(attended.features)), batch)
        return {**outputs, "pre_probabilities": self.attention.class_probabilities(attended.pre_logits)}

    @override
    def score_outputs(self, outputs: dict[str, Tensor], stage: str) -> Scores:
        scores = super().score_outputs(outputs, stage)
        if isinstance(self.attention, FrequencyAwareAttention):
            weights = self.attention.class_weights().detach().cpu()
            add_pre_classifier_scores(scores, outputs["pre_probabilities"], outputs["labels"], weights)
        return scores

    @override
    def describe(self) -> dict[str, Any]:
        steps = {
            "resize": f"{self.transform.interpolation}, to a square",
            "size": self.image_size,
            "mean": self.encoder.mean,
            "std": self.encoder.std,
            "white_level": self.white_level,
        }
        return {**super().describe(), "preprocessing": steps}

    def attention_maps(self, images: Tensor) -> Tensor:
        """Give the spatial attention over each image, ``(batch, height, width)`` at the feature map's size."""
        if self.attention is None:
            raise ConfigurationError("This model has no attention. Train it with the recipe fsa, wsfsa or cbam.")
        with evaluating(self):
            return self.attention(self._features(images)).attention[:, 0].float()

    def blank_images(self, count: int) -> Tensor:
        """Give a batch of black images of the model's size, to measure its cost with."""
        return torch.zeros(count, 3, self.image_size, self.image_size, dtype=torch.uint8, device=self.device)

    @override
    def rebuild_arguments(self) -> dict[str, Any]:
        return {"pretrained": self.leaves_backbone_out, "backbone_source": self.encoder.source}

    def _features(self, batch: Any) -> Tensor:
        return self.encoder(self.transform(_images_of(batch)))

    def _make_attention(self, kind: str, options: dict[str, Any]) -> CBAM | FrequencyAwareAttention:
        if (channels := self.encoder.channels) is None:
            raise ConfigurationError("Attention needs a feature map or tokens, but the backbone gives a vector.")
        try:
            if kind == "cbam":
                return CBAM(channels, **options)
            return FrequencyAwareAttention(channels, len(self.class_names), **options)
        except TypeError as error:
            raise ConfigurationError(f"`attention_options` do not fit {kind!r}: {error}") from None


def _images_of(batch: Any) -> Tensor:
    return batch if isinstance(batch, Tensor) else batch["images" if isinstance(batch, Mapping) else 0]
