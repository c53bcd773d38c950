"""The training loader that the user names among several."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from lightning.pytorch.utilities import CombinedLoader

from lightning_imbalance.core.seeding import generators_restored
from lightning_imbalance.errors import ConfigurationError, some_of


class NamedLoader:
    """Finds one loader in a list, a dict or a ``CombinedLoader``, and its part of a batch. ``name`` is its key.

    Attributes:
        loader: That loader.
    """

    def __init__(self, given: Any, name: str | int | None) -> None:
        self._given, self._members = given, getattr(given, "iterables", given)
        self._name = None
        if not isinstance(self._members, Mapping | list | tuple):
            self.loader = given
            return
        keys = list(self._members) if isinstance(self._members, Mapping) else list(range(len(self._members)))
        if name not in keys:
            raise ConfigurationError(
                f"Several training loaders were given: {some_of(keys)}. Name the one to rebalance with `loader=`."
            )
        self._name, self.loader = name, self._members[name]  # type: ignore[index]

    def replaced_by(self, loader: Any) -> Any:
        """Give the loaders as they came, with another in this one's place."""
        members = self._with(self._members, loader)
        return members if self._members is self._given else type(self._given)(members, self._given._mode)

    def part_of(self, batch: Any) -> Any:
        """Take this loader's part from a training batch."""
        return batch if self._name is None else batch[self._name]

    def whole_batch(self, part: Any) -> Any:
        """Put the other loaders' first batches around one of this loader's."""
        return part if self._name is None else self._with(self._first_batches, part)

    @cached_property
    def _first_batches(self) -> Any:
        with generators_restored():
            return next(iter(CombinedLoader(self._with(self._members, range(1)))))[0]

    def _with(self, members: Any, own: Any) -> Any:
        if self._name is None:
            return own
        if isinstance(members, Mapping):
            return {**members, self._name: own}
        return [own if place == self._name else other for place, other in enumerate(members)]
