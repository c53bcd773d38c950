"""Errors that a user can put right. The command line prints them without a traceback."""

from collections.abc import Iterable


class ImbalanceError(ValueError):
    """Base of every error that this package raises on purpose."""


class DataError(ImbalanceError):
    """A file or data set cannot be used as it is."""


class UnlabelledError(DataError):
    """A file has no labels."""


class ConfigurationError(ImbalanceError):
    """The arguments, callbacks, loader or module do not fit together."""


class MissingExtraError(ImbalanceError, ImportError):
    """An optional dependency is not installed."""


def some_of(items: Iterable[object], limit: int = 8) -> str:
    """List the first few items for a message.

    Example:
        >>> some_of("abcd", limit=2)
        "'a', 'b' and 2 more"
    """
    listed = list(items)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(repr(item) for item in listed[:limit]) + rest


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Refuse an argument that is not one of its choices."""
    if value not in (allowed := list(choices)):
        raise ConfigurationError(f"`{name}` must be one of {some_of(allowed, len(allowed))}, not {value!r}.")
