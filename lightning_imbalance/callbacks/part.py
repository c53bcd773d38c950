"""The two kinds of callback that a user adds: a part, and a whole method made of parts."""

from typing import Any, ClassVar, override

from lightning.pytorch import LightningModule, Trainer

from lightning_imbalance.bridge.labels import Labels
from lightning_imbalance.bridge.logits import LogitsExtractor
from lightning_imbalance.callbacks.base import PortableCallback, unversioned, versioned
from lightning_imbalance.callbacks.coordinator import Coordinator
from lightning_imbalance.errors import ConfigurationError


class Part(PortableCallback):
    """One job in a sampling plan. The :class:`Coordinator` calls the parts in order, through the methods below.

    Attributes:
        role: The job. A Trainer has at most one part for each.
        saved: The attributes that go into a checkpoint. They must be tensors or plain Python values.
        labels: The user's labels for the training data set, if given.
        logits: The user's way to the logits, if given.
    """

    role: ClassVar[str]
    saved: ClassVar[tuple[str, ...]] = ()
    labels: Labels | None = None
    logits: str | LogitsExtractor | None = None

    @property
    def parts(self) -> list["Part"]:
        """This part alone."""
        return [self]

    def reset(self) -> None:
        """Forget everything learnt, for a new run or a new round."""

    def connect(self, run: Coordinator) -> None:
        """Find the other parts that this one needs, and say what it needs of the run."""

    def on_data(self, run: Coordinator) -> None:
        """React to a new plan, before its first draw."""

    def on_start(self, run: Coordinator) -> None:
        """Check the Trainer and the module, before the first batch."""

    def on_epoch_start(self, run: Coordinator) -> None:
        """Act before an epoch's draw."""

    def on_batch_start(self, run: Coordinator, batch: Any) -> None:
        """Act before a training step."""

    def on_batch_end(self, run: Coordinator) -> None:
        """Act after a training step."""

    def on_validation(self, run: Coordinator) -> None:
        """Note a validation's results, those of the sanity check included."""

    def close_epoch(self, run: Coordinator) -> dict[str, float]:
        """Take in the epoch that has ended, and give the values to log."""
        return {}

    def on_end(self, run: Coordinator) -> None:
        """Act when training is over."""

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            Coordinator.install(trainer)

    @override
    def state_dict(self) -> dict[str, Any]:
        return versioned(**{name: getattr(self, name) for name in self.saved})

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(unversioned(state_dict))


class Method(PortableCallback):
    """Several parts under one name. Their state is nested under this callback's key."""

    def __init__(self, *parts: Part) -> None:
        self.parts = list(parts)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.parts[0].setup(trainer, pl_module, stage)

    @override
    def state_dict(self) -> dict[str, Any]:
        return versioned(**{part.role: part.state_dict() for part in self.parts})

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        states = unversioned(state_dict)
        for part in self.parts:
            if part.role not in states:
                raise ConfigurationError(f"The checkpoint's {type(self).__name__} had other arguments. Give the same.")
            part.load_state_dict(states[part.role])
