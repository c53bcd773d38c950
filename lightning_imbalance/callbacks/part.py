"""The two kinds of callback that a user adds: a part, and a whole method made of parts."""

from collections.abc import Sequence
from typing import Any, ClassVar, override

from lightning.pytorch import LightningModule, Trainer

from lightning_imbalance.callbacks.base import PortableCallback, unversioned, versioned
from lightning_imbalance.callbacks.coordinator import Coordinator
from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.errors import ConfigurationError


class Method(PortableCallback):
    """Several parts under one name. Their state is nested under this callback's key."""

    def __init__(self, *parts: "Part") -> None:
        self._parts = parts

    @property
    def plan_parts(self) -> Sequence["Part"]:
        """The parts that this callback brings."""
        return self._parts

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            Coordinator.install(trainer)

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        """Refuse Fabric, which calls this hook and none of those that the method needs."""
        raise ConfigurationError(f"{type(self).__name__} needs a Trainer. Under Fabric it would do nothing.")

    @override
    def state_dict(self) -> dict[str, Any]:
        return versioned(**{part.role: part.state_dict() for part in self._parts})

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        states = unversioned(state_dict)
        for part in self._parts:
            part.load_state_dict(states[part.role])


class Part(Method):
    """One job in a run. The four methods below are called in the order of the roles, however the callbacks are listed.

    Attributes:
        role: The job. A Trainer has at most one part for each.
        saved: The attributes that go into a checkpoint. They must be tensors or plain Python values.
        takes_streams: Whether it can do without row ids.
    """

    role: ClassVar[str]
    saved: ClassVar[tuple[str, ...]] = ()
    takes_streams: ClassVar[bool] = False

    def __init__(self) -> None:
        self.reset()

    @property
    @override
    def plan_parts(self) -> Sequence["Part"]:
        return [self]

    def reset(self) -> None:
        """Forget everything learnt, for a new run or a new round."""

    def connect(self, run: Run) -> None:
        """Find the other parts that this one needs, and say what it needs of the run."""

    def start(self, run: Run) -> None:
        """Act before the first batch of a fit or a round, when the data and the module are known."""

    def close_epoch(self, run: Run) -> dict[str, float]:
        """Take in the epoch that has ended, and give the values to log."""
        return {}

    @override
    def state_dict(self) -> dict[str, Any]:
        return versioned(**{name: getattr(self, name) for name in self.saved})

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(unversioned(state_dict))
