"""Tensors that are saved with a model's weights, and yet are not weights."""

from collections.abc import Callable
from typing import Any, Self, override

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class HoldsStatistics(nn.Module):
    """A module with counts or fitted values. They follow its device, and are in its ``state_dict``.

    Unlike buffers they stay in float32, where float16 would overflow, and weight averaging leaves them alone.
    """

    _statistics: tuple[str, ...] = ()
    _saved_statistics: tuple[str, ...] = ()

    def register_statistic(self, name: str, value: Tensor, persistent: bool = True) -> None:
        """Add one, as ``register_buffer`` would."""
        setattr(self, name, value.float())
        self._statistics += (name,)
        self._saved_statistics += (name,) * persistent

    @override
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name in self._statistics:
            setattr(self, name, getattr(self, name).to(fn(getattr(self, name)).device))
        return super()._apply(fn, recurse)

    @override
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: getattr(self, name) for name in self._saved_statistics})

    @override
    def _load_from_state_dict(  # type: ignore[override]
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *errors: Any
    ) -> None:
        for name in self._saved_statistics:
            if prefix + name in state:
                getattr(self, name).copy_(state.pop(prefix + name))  # load_state_dict works on a copy of the dict
            else:
                missing.append(prefix + name)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *errors)  # type: ignore[call-arg]


class PriorAware(HoldsStatistics):
    """A loss or layer that depends on the sizes of the classes. Our callbacks tell each one within a module."""

    def set_class_counts(self, counts: Tensor, drawn: Tensor | None = None) -> None:
        """Take the examples in each class, and the draws that each can expect in an epoch if those differ."""

    def learnt_prior(self, drawn: Tensor) -> Tensor:
        """Give the class shares, up to a factor, that a model comes to assume when trained with this on these draws."""
        return drawn


def prior_aware_layers(root: nn.Module) -> list[PriorAware]:
    """List those within a module."""
    return [layer for layer in root.modules() if isinstance(layer, PriorAware)]


def saved_statistics(root: nn.Module) -> dict[str, Tensor]:
    """Give the entries of a module's ``state_dict`` that are statistics."""
    holders = [(path, layer) for path, layer in root.named_modules() if isinstance(layer, HoldsStatistics)]
    return {f"{path}.{name}".lstrip("."): getattr(own, name) for path, own in holders for name in own._saved_statistics}


def padded_counts(counts: Any, num_classes: int) -> Tensor:
    """Give a count for each class of a model, whose highest classes may be absent from the data."""
    counts = torch.as_tensor(counts).float()
    return F.pad(counts, (0, num_classes - counts.shape[-1]))
