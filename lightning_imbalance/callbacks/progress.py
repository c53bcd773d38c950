"""Where a planned run stands, and whether it may be taken up again."""

from dataclasses import dataclass, field
from typing import Any

from lightning_imbalance.core.plan import Sharding
from lightning_imbalance.errors import DataError


@dataclass
class Progress:
    """The coordinator's saved state, in plain values.

    Attributes:
        seeds: One for each rank, drawn from its own generator. Rank 0's seeds the plan.
        epoch: The epochs closed so far.
        round: The active-learning round, counted from 0.
        round_start: The value of ``epoch`` when the active-learning round began.
        epochs_before: The epochs that the Trainer ran before the plan began.
        batches: The batches done in the open epoch.
        weighted_batches: The batches of this round that were not plainly shuffled.
        labels_digest: Identifies the training rows and their labels.
        content_digest: Identifies a few of the items, if they are not random.
        layout: The batch size and the number of ranks.
        adapter: What an inspection found out about a user's module.
        weights_are_final: Whether an active round has ended with its best weights, which hold their decision.
        predictions: The open epoch's predictions.
        validated: The metrics of the open epoch's latest validation, which Lightning does not save.
        stream_counts: The labels that a stream has brought so far.
    """

    seeds: list[int] = field(default_factory=list)
    epoch: int = 0
    round: int = 0
    round_start: int = 0
    epochs_before: int = 0
    batches: int = 0
    weighted_batches: int = 0
    labels_digest: str | None = None
    content_digest: str | None = None
    layout: list[int] = field(default_factory=list)
    adapter: dict[str, Any] | None = None
    weights_are_final: bool = False
    predictions: dict[str, Any] | None = None
    validated: dict[str, float] = field(default_factory=dict)
    stream_counts: Any = None

    @classmethod
    def of(cls, saved: dict[str, Any]) -> "Progress":
        """Read a saved one. Format 1 had another name for the predictions, and a finding that is now made anew."""
        return cls(**{"predictions" if key == "sightings" else key: saved[key] for key in saved if key != "origin"})

    def seed(self, rank: int = 0) -> int:
        """Give a rank's seed for this round. A round's training does not depend on how long earlier ones took."""
        return self.seeds[rank % len(self.seeds)] + self.round

    def close_epoch(self) -> None:
        """Move on to the next epoch."""
        self.epoch += 1
        self.batches, self.predictions, self.validated = 0, None, {}

    def has_other_data(self, labels_digest: str, content_digest: str | None) -> bool:
        """Tell whether the run so far was on different data."""
        contents = {self.content_digest, content_digest} - {None}
        return self.labels_digest not in (None, labels_digest) or len(contents) > 1

    def check_resumable(self, labels_digest: str, content_digest: str | None, sharding: Sharding) -> None:
        """Refuse to go on with other data, or in mid-epoch with batches that are cut differently."""
        if self.has_other_data(labels_digest, content_digest):
            raise DataError(
                "The checkpoint was trained on different data (other rows, labels or order), so its sampling "
                "state does not apply. Resume with the same data and split, or load only the weights."
            )
        if self.batches and self.layout != [sharding.batch_size, sharding.world_size]:
            raise DataError(
                f"The checkpoint was saved in mid-epoch with batch size {self.layout[0]} on {self.layout[1]} "
                "device(s). Resume with the same, or from a checkpoint saved at an epoch's end."
            )
