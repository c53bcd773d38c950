"""Rounds of active learning that run on a classifier's features."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_imbalance.active.light_head import PENALTIES, LightHead, cross_validated, macro_f1
from lightning_imbalance.active.on_features import FeatureStrategy, PoolView
from lightning_imbalance.active.pool import EXAMPLE, ROUND, Pool
from lightning_imbalance.active.query import Query, shuffled_pool
from lightning_imbalance.callbacks.run import Run
from lightning_imbalance.core.seeding import seeded_generator
from lightning_imbalance.data.base import SplitDataModule
from lightning_imbalance.errors import ConfigurationError, some_of
from lightning_imbalance.functional.active import unit_vectors
from lightning_imbalance.integration.scoring import batches_on_device, trial
from lightning_imbalance.metrics import ClassificationScores, LabelSetScores

Hints = Mapping[str, list[str]]
_HINTED_EXAMPLES = 3  # a class with this many labels needs no hint


class FeatureRounds:
    """Encodes the pool once, and then ranks it and reports on it with a light head.

    Args:
        run: Whose module gives the features.
        loaders: Gives the validation and test data that each round is scored on.
        hints: For some classes, inputs like theirs.
    """

    def __init__(self, run: Run, loaders: Callable[[], Mapping[str, DataLoader]], hints: Hints) -> None:
        if unknown := [name for name in hints if name not in run.class_names]:
            raise ConfigurationError(f"`hints` has {some_of(unknown)}, but the classes are {some_of(run.class_names)}.")
        self._run, self._loaders, self._hints, self._width = run, loaders, hints, len(run.class_names)
        self._head: LightHead | None = None
        by_length = run.plan.available.sizes.argsort(descending=True, stable=True)
        batches = Query(run.trainer, run.plan, run.score, 0).each_batch(by_length, lambda _, own: own.embedding)
        features = torch.cat(batches).float()[by_length.argsort()]  # type: ignore[arg-type]
        self._centre = features.mean(0)
        self._length = (features - self._centre).norm(dim=1).mean().clamp(min=1e-12)
        self._features = self._centred(features)
        self._directions = unit_vectors(self._features)

    def rank(self, pool: Pool, strategy: FeatureStrategy, number: int) -> Tensor:
        """Give the examples to ask about in this round."""
        seed, counts = self._run.plan.seed, self._counts(pool)
        candidates = shuffled_pool(pool, seed, number)
        count = min(pool.allowance(number), len(candidates))
        hinted = self._hinted(candidates, counts)[: (count + 1) // 2]
        if len(hinted) == count:
            return hinted
        rest, asked = candidates[~torch.isin(candidates, hinted)], torch.cat([pool.picks[:, EXAMPLE], hinted])
        features, generator = self._features[rest], seeded_generator(seed, "select", number)
        view = PoolView(features, self._directions[rest], self._directions[asked], self._head, counts, generator)
        return torch.cat([hinted, rest[strategy.select(view, count - len(hinted))]])

    def suggestions(self, examples: Tensor) -> list[tuple[Any, float]] | None:
        """Give the head's decision for each example, and its confidence in that."""
        if (head := self._head) is None:
            return None
        probabilities = head.probabilities(self._features[examples])
        confidence = probabilities.maximum(1 - probabilities).amin(1) if head.multi_label else probabilities.amax(1)
        return list(zip(head.decide(self._features[examples]).tolist(), confidence.tolist(), strict=True))

    def learn(self, pool: Pool) -> dict[str, float]:
        """Fit the head to the labels so far, and give the round's scores."""
        features, labels, rounds = self._labelled(pool)
        earlier, older = self._head, rounds < rounds.max()
        if earlier is None and older.any():
            earlier = LightHead.fit(features[older], labels[older], self._width)
        head = self._head = LightHead.fit(features, labels, self._width)
        report = {"cv/macro_f1": cross_validated(features, labels, self._width)}
        if earlier is not None:
            before, now = (own.decide(self._features) for own in (earlier, head))
            report["agreement"] = macro_f1(before, now, self._width)
        for split, (own, truth) in self._held_out.items():
            metric = (LabelSetScores if head.multi_label else ClassificationScores)(
                self._run.class_names, sync_on_compute=False
            )
            metric.update(head.logits(own), truth)
            report |= {f"{split}/{name}": value for name, value in metric.scores().overall.items()}
        return report

    def final_head(self, pool: Pool) -> dict[str, Tensor]:
        """Give the ``weight`` and ``bias`` for the module's features, with the penalty that cross-validates best."""
        features, labels, _ = self._labelled(pool)
        penalty = max(PENALTIES, key=lambda own: cross_validated(features, labels, self._width, own))
        head = LightHead.fit(features, labels, self._width, penalty)
        weight = head.weight / self._length
        return {"weight": weight, "bias": head.bias - weight @ self._centre}

    def _labelled(self, pool: Pool) -> tuple[Tensor, Tensor, Tensor]:
        examples = pool.answered[:, EXAMPLE]
        return self._features[examples], self._run.plan.available.select(examples).as_served, pool.answered[:, ROUND]

    def _counts(self, pool: Pool) -> Tensor:
        counts = torch.zeros(self._width)
        if len(pool.answered):
            found = pool.labelled().class_counts
            counts[: len(found)] = found
        return counts

    def _hinted(self, candidates: Tensor, counts: Tensor) -> Tensor:
        """Give the examples nearest to the hints of the classes that have few labels, taking the classes in turn."""
        lacking = [name for name in self._hints if counts[self._run.class_names.index(name)] < _HINTED_EXAMPLES]
        lacking.sort(key=lambda name: float(counts[self._run.class_names.index(name)]))
        if not lacking:
            return candidates[:0]
        cosines = self._directions @ torch.stack([self._hint_directions[name] for name in lacking]).T
        nearest = cosines[candidates].topk(min(_HINTED_EXAMPLES, len(candidates)), dim=0).indices
        return candidates[list(dict.fromkeys(nearest.flatten().tolist()))]

    @cached_property
    def _hint_directions(self) -> dict[str, Tensor]:
        data = self._run.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, SplitDataModule):
            raise ConfigurationError("`hints` need one of this package's DataModules, to read them.")
        inputs = [own or [name.replace("_", " ")] for name, own in self._hints.items()]
        dataset = data.make_dataset(data.input_rows([item for own in inputs for item in own]), "predict")
        loader = DataLoader(dataset, data.batch_size, collate_fn=getattr(dataset, "collate", None))
        batches = ({**batch, "labels": batch["index"]} for batch in loader)
        features, places = self._encode(batches, len(loader))
        parts = unit_vectors(features[places.argsort()]).split(list(map(len, inputs)))
        return {name: own.mean(0) for name, own in zip(self._hints, parts, strict=True)}

    @cached_property
    def _held_out(self) -> dict[str, tuple[Tensor, Tensor]]:
        return {split: self._encode(loader, len(loader)) for split, loader in self._loaders().items()}

    def _encode(self, batches: Iterable[Any], total: int) -> tuple[Tensor, Tensor]:
        trainer, module = self._run.trainer, self._run.module
        with trial(trainer):
            pairs = [
                (module.embed(batch).float().cpu(), module.labels_of(batch).cpu())  # type: ignore[operator]
                for batch in batches_on_device(trainer, batches, total)
            ]
        features, labels = map(torch.cat, zip(*pairs, strict=True))
        return self._centred(features), labels

    def _centred(self, features: Tensor) -> Tensor:
        return (features - self._centre) / self._length
