"""What of a classifier's backbone trains: all of it, adapters, or nothing."""

import copy
import math
from collections.abc import Mapping
from typing import Any, Literal, Self, override

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.nn import functional as F

from lightning_imbalance.core.modes import evaluating
from lightning_imbalance.data.files import cache_folder
from lightning_imbalance.errors import ConfigurationError, check_choice
from lightning_imbalance.modules.base import TaskModule
from lightning_imbalance.nn import adapters
from lightning_imbalance.nn.feature_cache import FeatureCache, RecentFeatures, checksum, model_digest
from lightning_imbalance.nn.unused import freeze_unused

Tuning = Literal["full", "frozen", "lora"]
_CHECKSUM = "backbone_checksum"


class BackboneModule(TaskModule):
    """A module whose backbone gives one vector for each input.

    Unless all of it trains, a pretrained backbone is left out of ``state_dict`` and of checkpoints. Loading one gets
    the backbone from where it came, and checks that it is the same. An export holds all weights.

    Args:
        class_names: The name of each class, in the order of their ids.
        tuning: ``full`` trains every weight. ``frozen`` trains only the head, on features that are encoded once,
            without augmentation, and kept on disk for later epochs and runs. ``lora`` trains adapters and the head.
        lora_rank: That of each adapter.
        lora_depth: The share of the layers that get one, counted from the output. Less is faster.
        frozen_share: With ``lora``, the share of the epochs at the start that train as ``frozen`` does. Each of the
            two stages has a learning-rate schedule of its own, and in the second the head's rate is a third.
        cache_gigabytes: The most that the features on disk take, over all models.

    Attributes:
        is_adapted: Whether adapters have been trained.
    """

    def __init__(
        self,
        class_names: list[str],
        tuning: Tuning = "full",
        lora_rank: int = 8,
        lora_depth: float = 1.0,
        frozen_share: float = 0.0,
        cache_gigabytes: float = 4.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(class_names, **kwargs)
        check_choice("tuning", tuning, ("full", "frozen", "lora"))
        if not 0 <= frozen_share < 1:
            raise ConfigurationError(f"`frozen_share` must be 0 or more, and below 1, not {frozen_share}.")
        self.tuning, self.is_adapted = tuning, False
        self._cache: FeatureCache | None = None
        self._validated = RecentFeatures()
        self._pretrained_checksum: Tensor | None = None

    # What a task supplies

    def encode(self, batch: Any) -> Tensor:
        """Run the encoder on a batch's inputs, and pool its output."""
        raise NotImplementedError

    def contents_of(self, batch: Any) -> list[bytes]:
        """Give each of a batch's inputs as bytes, without padding."""
        raise NotImplementedError

    def inputs_at(self, batch: Any, places: Tensor) -> Any:
        """Give some of a batch's inputs, as :meth:`encode` takes them."""
        raise NotImplementedError

    def blank_batch(self) -> Any:
        """Give any input that :meth:`encode` takes."""
        raise NotImplementedError

    # Training

    def choose_trained_weights(self, is_pretrained: bool) -> None:
        """Freeze the backbone and add adapters, as ``tuning`` says. ``is_pretrained`` if its name gives its weights."""
        if self.tuning == "full":
            return
        self._architecture = str(self.encoder)
        self._pretrained_checksum = checksum(self._backbone_weights()) if is_pretrained else None
        if self.tuning == "frozen":
            self.encoder.requires_grad_(False)
        else:
            adapters.add_adapters(self.encoder, self.hparams["lora_rank"], self.hparams["lora_depth"])
            with evaluating(self):  # some attention layers read their weights directly, past the adapter
                freeze_unused(self.encoder, lambda: self.encode(self.blank_batch()))
        self.train()

    def embed(self, batch: Any) -> Tensor:
        """Give each example's features, without reading its label."""
        if self.tuning == "full" and self._is_validated_twice:
            with self.full_precision():
                found = self._validated.features(self.contents_of(batch), lambda places: self.encode(batch)[places])
            return found.to(self.device)
        if self.tuning == "full":
            return self.encode(batch)
        inputs = batch[0] if isinstance(batch, tuple | list) else batch
        features = inputs["features"] if isinstance(inputs, Mapping) and "features" in inputs else self.encode(batch)
        return F.layer_norm(features, features.shape[1:])  # so that one learning rate suits every backbone

    def idle_adapters(self) -> Tensor | float:
        """Give a zero to add to the loss while adapters wait, because DDP wants a gradient for each."""
        if self.tuning != "lora" or self.trainer.world_size == 1 or self._trains_adapters:
            return 0.0
        return 0 * torch.stack([own.sum() for own in self.encoder.parameters() if own.requires_grad]).sum()

    @override
    def head_only_steps(self, steps: int) -> int:
        if self.tuning != "lora" or not (steps and self.hparams["frozen_share"]):
            return 0
        epoch = math.ceil(min(self.trainer.num_training_batches / self.trainer.accumulate_grad_batches, steps))
        return epoch * max(round(self.hparams["frozen_share"] * steps / epoch), 1)

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.encoder.modules() if self.tuning != "full" else ():
            if self.tuning == "frozen" or hasattr(layer, "running_mean"):  # its statistics are pretrained weights too
                layer.training = False
        return self

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.is_adapted |= self._trains_adapters

    @property
    def _trains_adapters(self) -> bool:
        return self.tuning == "lora" and self.steps_done >= self._head_only_steps

    # Features that need not be encoded again

    @override
    def setup(self, stage: str) -> None:
        self._cache = None  # the weights may be others now

    @override
    def on_validation_start(self) -> None:
        self._validated.clear()

    on_validation_end = on_validation_start

    @override
    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if (store := self._feature_store()) is None:
            return super().on_before_batch_transfer(batch, dataloader_idx)

        def encode(places: Tensor) -> Tensor:
            with evaluating(self), self.full_precision():  # as `predict` will
                return self.encode(move_data_to_device(self.inputs_at(batch, places), self.device))

        features = store.features(self.contents_of(batch), encode).to(self.dtype)
        if isinstance(batch, Mapping):
            return {"features": features, "labels": self.labels_of(batch)}
        return [{"features": features}, batch[1]]

    @property
    def _is_validated_twice(self) -> bool:
        """Whether a callback is tuning the decision, for which it reads the validation data first."""
        is_tuned = getattr(getattr(self, "rule", None), "objective", None) is not None
        return is_tuned and self._trainer is not None and self._trainer.validating

    def _feature_store(self) -> FeatureCache | RecentFeatures | None:
        trainer = self._trainer
        if self.tuning == "full" or trainer is None or trainer.state.status != "running" or trainer.predicting:
            return None
        if self.is_adapted or (self.training and self._trains_adapters):
            return self._validated if trainer.validating else None  # a callback may read the validation data too
        if self._cache is None:
            steps = {key: own for key, own in self.describe()["preprocessing"].items() if key != "white_level"}
            settings = steps, self.hparams["pooling"], getattr(self.encoder, "config", None)
            digest = model_digest(self._backbone_weights(), (self._architecture, settings))
            self._cache = FeatureCache(cache_folder() / "features.sqlite", digest, self.hparams["cache_gigabytes"])
        return self._cache

    # Checkpoints and exports

    @property
    def leaves_backbone_out(self) -> bool:
        """Whether the backbone still has the pretrained weights, which need no saving."""
        known = self._pretrained_checksum
        return known is not None and torch.equal(known, checksum(self._backbone_weights()))

    @override
    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> Any:
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        if self.leaves_backbone_out:
            for name in self._backbone_weights():
                del state[f"{prefix}encoder.{name}"]
            state[prefix + _CHECKSUM] = self._pretrained_checksum
        return state

    @override
    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        if (saved := state.pop(prefix + _CHECKSUM, None)) is None:
            self._cache = None
        elif torch.equal(saved.cpu(), checksum(weights := self._backbone_weights())):
            state.update({f"{prefix}encoder.{name}": value for name, value in weights.items()})
        else:
            raise ConfigurationError(
                "The checkpoint holds only what was trained, and this backbone's weights are not those that it was "
                "trained with. Load it with that same backbone, in the same precision. An export needs no backbone."
            )
        self.is_adapted = adapters.changes_output(state)
        super()._load_from_state_dict(state, prefix, *args)

    @override
    def for_export(self) -> Self:
        if self.tuning == "full":
            return self
        plain = copy.deepcopy(self)
        if self.tuning == "lora":
            adapters.merge_adapters(plain.encoder)
        plain.tuning = plain.hparams["tuning"] = "frozen"
        plain._pretrained_checksum = None
        return plain

    def _backbone_weights(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.encoder.state_dict().items() if not adapters.is_adapter(name)}
