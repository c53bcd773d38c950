"""Finds the parts among a Trainer's callbacks."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_imbalance.callbacks.base import PortableCallback
from lightning_imbalance.errors import ConfigurationError

# The order in which an epoch is closed, and each job in words.
ROLES = {
    "history": "keep the prediction history",
    "warmup": "decide when warm-up ends",
    "pressure": "set the selection pressure",
    "sampler": "set the sampling weights",
    "head": "start the head",
    "blend": "blend the head",
    "decision": "tune the decision",
    "rows": "choose the labelled rows",
}


def method_names(trainer: Trainer) -> list[str]:
    """Name the parts and whole methods that the user has added."""
    return sorted(type(callback).__name__ for callback in _with_parts(trainer))


def parts_by_role(trainer: Trainer) -> dict[str, Any]:
    """Give the part that has each role, in order, or refuse two for one."""
    parts = {}
    for role in reversed(ROLES):  # two whole methods clash in every role, and the last says most
        owners = [(owner, part) for owner in _with_parts(trainer) for part in owner.parts if part.role == role]
        if len(owners) > 1:
            names = " and ".join(type(owner).__name__ for owner, _ in owners)
            raise ConfigurationError(f"{names} both {ROLES[role]}. Keep one of them.")
        if owners:
            parts[role] = owners[0][1]
    return dict(reversed(parts.items()))


def _with_parts(trainer: Trainer) -> list[Any]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [callback for callback in callbacks if isinstance(callback, PortableCallback) and hasattr(callback, "parts")]
