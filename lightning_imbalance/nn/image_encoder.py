"""An image backbone, in two halves so that attention can go between them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_imbalance.core.modes import evaluating
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.extras import require
from lightning_imbalance.nn.attention import as_grid

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "input_size": (3, 224, 224)}


class ImageEncoder(nn.Module):
    """Gives a backbone's last feature map, and pools it.

    Args:
        backbone: A timm model's name; "small", for a three-layer network without pretraining; or a module that maps
            images to a feature map, to tokens or to a vector.
        image_size: The side of its input. By default, the one that it was trained with.
        pretrained: Load the timm model's weights.
        mean: Of each input channel. By default as the backbone was trained, or ImageNet's if it does not say.
        std: Likewise.

    Attributes:
        channels: Those of the feature map, or ``None`` if the backbone gives only a vector.
        width: That of the pooled vector.
    """

    def __init__(
        self,
        backbone: str | nn.Module,
        image_size: int | None = None,
        pretrained: bool = True,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(backbone, str):
            backbone = _small_network() if backbone == "small" else _timm_model(backbone, image_size, pretrained)
        self.backbone: Any = backbone
        trained_with = {**_IMAGENET, **getattr(backbone, "pretrained_cfg", {})}
        self.mean, self.std = tuple(mean or trained_with["mean"]), tuple(std or trained_with["std"])
        self.image_size: int = image_size or trained_with["input_size"][-1]
        self._is_timm = hasattr(backbone, "forward_features") and hasattr(backbone, "forward_head")
        self._channels_come_last = getattr(backbone, "output_fmt", None) == "NHWC"
        self._measure()
        self._freeze_unused_classifier()
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        """Give the ``(batch, channels, height, width)`` map, which for a ViT is its grid of patches."""
        features = self._features(images)
        if self._channels_come_last:
            return features.permute(0, 3, 1, 2)
        if features.ndim == 3:
            return as_grid(features[:, getattr(self.backbone, "num_prefix_tokens", 0) :])
        return features

    def pool(self, features: Tensor) -> Tensor:
        """Average over positions, with whatever layers a timm model has after its pooling."""
        if features.ndim == 2:
            return features
        if not self._is_timm:
            return features.mean((2, 3))
        if self._has_tokens:  # the class token would not feel the attention
            norm = getattr(self.backbone, "fc_norm", None)
            return features.mean((2, 3)) if norm is None else norm(features.mean((2, 3)))
        layout = features.permute(0, 2, 3, 1) if self._channels_come_last else features
        return self.backbone.forward_head(layout, pre_logits=True)

    def _features(self, images: Tensor) -> Tensor:
        return self.backbone.forward_features(images) if self._is_timm else self.backbone(images)

    def _measure(self) -> None:
        blank = next(self.parameters(), torch.empty(0)).new_zeros(1, len(self.mean), self.image_size, self.image_size)
        try:
            with evaluating(self):
                self._has_tokens = self._features(blank).ndim == 3
                features = self(blank)
                self.channels: int | None = features.shape[1] if features.ndim == 4 else None
                self.width: int = self.pool(features).shape[1]
        except (RuntimeError, AssertionError, AttributeError) as error:
            raise ConfigurationError(
                f"The backbone must turn {len(self.mean)}-channel images of {self.image_size} px into one tensor: "
                f"{error}. Check `image_size`, `mean` and `std`."
            ) from error

    def _freeze_unused_classifier(self) -> None:
        """DDP would take a parameter that gets no gradient for a fault."""
        if self._is_timm:
            classifiers = self.backbone.get_classifier()
            unused = [*(classifiers if isinstance(classifiers, tuple) else [classifiers])]
            for module in unused + ([getattr(self.backbone, "attn_pool", None)] if self._has_tokens else []):
                if isinstance(module, nn.Module):
                    module.requires_grad_(False)


def _timm_model(name: str, image_size: int | None, pretrained: bool) -> nn.Module:
    timm = require("timm", "vision")
    try:
        known = timm.models.get_pretrained_cfg(name) if ":" not in name else None
        resized = {"img_size": image_size} if image_size and known is not None and known.fixed_input_size else {}
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **resized)
    except Exception as error:  # timm, the hub and the network each have their own types
        raise ConfigurationError(f"Could not load the backbone {name!r}: {error}") from error


def _small_network() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after, stride in ((3, 16, 1), (16, 32, 2), (32, 64, 2)):
        layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers)
