"""What all callbacks of this package have in common."""

from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback

from lightning_imbalance.errors import ConfigurationError

if TYPE_CHECKING:  # the two Callback classes are twins, but their annotations name different Trainers

    class TwinCallback: ...
else:
    from pytorch_lightning import Callback as TwinCallback

STATE_FORMAT = 2


class PortableCallback(Callback, TwinCallback):
    """A callback that the Trainers of both ``lightning.pytorch`` and ``pytorch_lightning`` accept."""


def versioned(**state: Any) -> dict[str, Any]:
    """Stamp a callback's state with its format."""
    return {"format": STATE_FORMAT, **state}


def unversioned(state: dict[str, Any]) -> dict[str, Any]:
    """Check the stamp of :func:`versioned` and take it off."""
    if state.get("format") not in range(1, STATE_FORMAT + 1):
        raise ConfigurationError(
            f"The checkpoint's callback state has format {state.get('format')}, but this version of "
            f"lightning-imbalance reads up to format {STATE_FORMAT}. Upgrade lightning-imbalance."
        )
    return {key: value for key, value in state.items() if key != "format"}
