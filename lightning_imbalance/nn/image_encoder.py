"""An image backbone, in two halves so that attention can go between them."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_imbalance.core.modes import evaluating
from lightning_imbalance.errors import ConfigurationError
from lightning_imbalance.extras import require
from lightning_imbalance.nn.attention import as_grid
from lightning_imbalance.nn.image_transform import Interpolation
from lightning_imbalance.nn.unused import freeze_unused

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "input_size": (3, 224, 224)}

Pooling = Literal["own", "patches", "both"]


class ImageEncoder(nn.Module):
    """Gives a backbone's last feature map, and pools it.

    Args:
        backbone: A timm model's name; "small", for a three-layer network without pretraining; or a module that maps
            images to a feature map, to tokens or to a vector.
        image_size: The side of its input. By default, the one that it was trained with.
        pretrained: Load the timm model's weights.
        mean: Of each input channel. By default as the backbone was trained, or ImageNet's if it does not say.
        std: Likewise.
        pooling: A timm model's ``own``, such as a ViT's class token; the mean of a ViT's ``patches``; or ``both``.
        source: What :attr:`source` was, so that a backbone from a hub or a folder is rebuilt without them.

    Attributes:
        channels: Those of the feature map, or ``None`` if the backbone gives only a vector.
        width: That of the pooled vector.
        interpolation: How its training images were resized.
        source: The architecture and settings of a backbone from a hub or a folder.
    """

    def __init__(
        self,
        backbone: str | nn.Module,
        image_size: int | None = None,
        pretrained: bool = True,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        pooling: Pooling = "own",
        source: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.pooling, self.source = pooling, source
        if backbone == "small":
            backbone = _small_network()
        elif isinstance(backbone, str):
            backbone, self.source = _timm_model(backbone, image_size, pretrained, source)
        self.backbone: Any = backbone
        trained_with = {**_IMAGENET, **getattr(backbone, "pretrained_cfg", {})}
        self.mean, self.std = tuple(mean or trained_with["mean"]), tuple(std or trained_with["std"])
        self.interpolation: Interpolation = "bicubic" if trained_with.get("interpolation") == "bicubic" else "bilinear"
        self.image_size: int = image_size or trained_with["input_size"][-1]
        self._is_timm = hasattr(backbone, "forward_features") and hasattr(backbone, "forward_head")
        self._channels_come_last = getattr(backbone, "output_fmt", None) == "NHWC"
        self._measure()
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        """Give the ``(batch, channels, height, width)`` map, which for a ViT is its grid of patches."""
        features = self._features(images)
        if self._channels_come_last:
            return features.permute(0, 3, 1, 2)
        if features.ndim == 3:
            return as_grid(features[:, getattr(self.backbone, "num_prefix_tokens", 0) :])
        return features

    def vector(self, images: Tensor) -> Tensor:
        """Give each image's pooled features."""
        if not self._is_timm or self.pooling == "patches":
            return self.pool(self(images))
        features, prefix = self._features(images), getattr(self.backbone, "num_prefix_tokens", 0)
        if self.pooling == "both" and self._has_tokens and prefix:
            return torch.cat([self._own_pooling(features), features[:, prefix:].mean(1)], dim=1)
        return self._own_pooling(features)

    def pool_as_version_0_1(self) -> None:
        """Average a ViT's patches, and train the parameters that an optimiser's saved state expects."""
        self.pooling = "patches"
        if self._is_timm and self._has_tokens:
            for parameter in self._unused:
                parameter.requires_grad_(True)
            classifiers = self.backbone.get_classifier()
            for module in (
                *(classifiers if isinstance(classifiers, tuple) else [classifiers]),
                getattr(self.backbone, "attn_pool", None),
            ):
                if isinstance(module, nn.Module):
                    module.requires_grad_(False)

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
        return self._own_pooling(layout)

    def _own_pooling(self, features: Tensor) -> Tensor:
        pooled = self.backbone.forward_head(features, pre_logits=True)
        return pooled if pooled.ndim == 2 else pooled.mean((2, 3))  # some heads pool only when they have classes

    def _features(self, images: Tensor) -> Tensor:
        return self.backbone.forward_features(images) if self._is_timm else self.backbone(images)

    def _measure(self) -> None:
        blank = next(self.parameters(), torch.empty(0)).new_zeros(1, len(self.mean), self.image_size, self.image_size)
        try:
            with evaluating(self):
                self._has_tokens = self._features(blank).ndim == 3
                features = self(blank)
                self.channels: int | None = features.shape[1] if features.ndim == 4 else None
                self.width: int = self.vector(blank).shape[1]
            # A module of the user's may take other paths in training.
            self._unused = freeze_unused(self, lambda: self.vector(blank)) if self._is_timm else []
        except (RuntimeError, AssertionError, AttributeError) as error:
            raise ConfigurationError(
                f"The backbone must turn {len(self.mean)}-channel images of {self.image_size} px into one tensor: "
                f"{error}. Check `image_size`, `mean` and `std`."
            ) from error


def _timm_model(
    name: str, size: int | None, pretrained: bool, source: dict[str, Any] | None
) -> tuple[nn.Module, dict[str, Any] | None]:
    timm = require("timm", "vision")
    try:
        place, _, address = name.partition(":")
        if address and source is None:
            read = (
                timm.models._hub.load_model_config_from_path
                if place == "local-dir"
                else timm.models.load_model_config_from_hf
            )
            config, architecture, arguments = read(address)
            source = {"model_name": architecture, "pretrained_cfg": config, **(arguments or {})}
        known = timm.models.get_pretrained_cfg(name) if source is None else None
        is_fixed = source["pretrained_cfg"].get("fixed_input_size") if source else known and known.fixed_input_size
        settings = {
            **(source or {"model_name": name}),
            "num_classes": 0,
            **({"img_size": size} if size and is_fixed else {}),
        }
        return timm.create_model(pretrained=pretrained, **settings), source
    except Exception as error:  # timm, the hub and the network each have their own types
        raise ConfigurationError(f"Could not load the backbone {name!r}: {error}") from error


def _small_network() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after, stride in ((3, 16, 1), (16, 32, 2), (32, 64, 2)):
        layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers)
