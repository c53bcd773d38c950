"""Imports of optional dependencies."""

from importlib import import_module
from types import ModuleType

from lightning_imbalance.errors import MissingExtraError


def require(module: str, extra: str) -> ModuleType:
    """Import ``module``, or say how to install the extra that brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs the package '{error.name}'. In your clone of lightning-imbalance, run: "
            f'pip install ".[{extra}]"'
        ) from error
