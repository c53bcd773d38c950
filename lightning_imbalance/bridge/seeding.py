"""Seeds that depend only on the position in a run, so that a resumed run repeats an unbroken one."""

import hashlib
import random
from collections.abc import Callable

import numpy as np
import torch
from lightning.pytorch import Trainer

from lightning_imbalance.bridge.fit_loop import gather_objects
from lightning_imbalance.errors import DataError


def derive_seed(*parts: int | str) -> int:
    """Mix ``parts`` into a 32-bit seed."""
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=4).digest())


def seeded_generator(*parts: int | str) -> torch.Generator:
    """Make a private generator from ``parts``."""
    return torch.Generator().manual_seed(derive_seed(*parts))


def agree_on_seeds(trainer: Trainer, generator: torch.Generator | None, data_digest: str) -> list[int]:
    """Draw a seed on every rank, and check on the way that all have the same data.

    A seed from each rank's own generator keeps ranks that shared a random stream together, and the others apart.
    """
    own = int(torch.randint(2**31, (), generator=generator, device="cpu"))
    seeds, digests = zip(*gather_objects(trainer, (own, data_digest)), strict=True)
    if len(set(digests)) > 1:
        raise DataError(
            "The ranks have different training rows or labels. Give every rank the whole training set, split "
            "with the same seed; the callback shards it."
        )
    return list(seeds)


def seed_globals(seed: int, device: torch.device | None = None) -> None:
    """Seed Python, NumPy and PyTorch. The caller must put the user's generators back afterwards."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type in ("cuda", "mps"):
        torch.get_device_module(device).manual_seed(seed)


class SeededRows(list[int]):
    """A batch's rows, which seed the worker that unpickles them.

    A worker takes a batch's rows from its queue just before it loads them. Seeding at that moment makes augmentation
    independent of the worker, without wrapping the user's data set.
    """

    def __init__(self, rows: list[int], seed: int) -> None:
        super().__init__(rows)
        self.seed = seed

    def __reduce__(self) -> tuple[Callable[[list[int], int], list[int]], tuple[list[int], int]]:
        return _seed_worker, (list(self), self.seed)


def _seed_worker(rows: list[int], seed: int) -> list[int]:
    seed_globals(seed)
    return rows
