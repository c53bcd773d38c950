"""Seeds that depend only on the position in a run, so that a resumed run repeats an unbroken one."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: int | str) -> int:
    """Mix ``parts`` into a 32-bit seed."""
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=4).digest())


def seeded_generator(*parts: int | str) -> torch.Generator:
    """Make a private generator from ``parts``."""
    return torch.Generator().manual_seed(derive_seed(*parts))


@contextmanager
def generators_restored() -> Iterator[None]:
    """Put the global generators of Python, NumPy and PyTorch's CPU back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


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
